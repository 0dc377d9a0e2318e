"""The updates on which `task=plan` estimates memory and compares layouts."""

from dataclasses import replace

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.config import Config
from nemo_like.estimate.memory import Update
from nemo_like.estimate.planner_setup import keeps_groups_together
from nemo_like.planning.bundles import Bundle, Bundler
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths

_MANY_SAMPLES, _FEWEST_RANKS = 512, 2
_LENGTHS_TRIED = 4


def on_fewer_ranks(
    config: Config, planner: Planner, step: BatchLengths
) -> tuple[Planner, BatchLengths]:
    """A large step's stand-in: some of its DP ranks, with their share of rows of every length."""
    group = config.algorithm.group_size if isinstance(config.algorithm, GrpoConfig) else 1
    ranks = max(_FEWEST_RANKS, planner.dp * _MANY_SAMPLES // len(step.lengths))
    if ranks >= planner.dp:
        return planner, step
    rows = sorted(range(0, len(step.lengths), group), key=lambda first: -step.lengths[first])
    count, lengths, targets = -(-len(rows) * ranks // planner.dp), [], []
    for number in range(count):
        first = rows[number * len(rows) // count]
        lengths += step.lengths[first : first + group]
        targets += step.targets[first : first + group]
    return replace(planner, dp=ranks), BatchLengths(lengths, targets)


def grpo_updates(config: Config, planner: Planner, step: BatchLengths) -> list[Update]:
    """The step's heaviest minibatch, with its prompts shared as they are in training.

    Shorter completions are tried too, because they may fill a microbatch more tightly.
    """
    grpo, updates = config.algorithm, []
    assert isinstance(grpo, GrpoConfig)
    planner, step = on_fewer_ranks(config, planner, step)
    size, longest_first = grpo.group_size, sorted(step.lengths, reverse=True)
    count = -(-len(longest_first) // (size * grpo.minibatches)) * size
    prompts = [length - grpo.max_new_tokens for length in longest_first[:count]]
    for halvings in range(_LENGTHS_TRIED):
        new_tokens = max(1, grpo.max_new_tokens >> halvings)
        lengths, targets = [prompt + new_tokens for prompt in prompts], [new_tokens] * count
        bundler = Bundler(lengths, targets, prompts, planner.packing, planner.cost)
        bundles: list[Bundle] = [(index,) for index in range(count)]
        if keeps_groups_together(config):
            groups = [tuple(range(first, first + size)) for first in range(0, count, size)]
            bundles = bundler.bundle(groups, planner.dp, planner.pipeline.pp)
        items = BatchLengths(
            list(map(bundler.tokens, bundles)), [new_tokens * len(b) for b in bundles]
        )
        plan = planner.plan(*items, list(map(bundler.cost, bundles)), quick=True)
        updates.append(Update(items, plan, lengths))
    return updates
