"""The updates on which task=plan estimates memory and compares layouts.

A whole step can be too large to plan once for each layout. And for an algorithm that samples, a
step is not one update of plain samples: it has minibatches, whose completions share their prompts.
Pairs are planned whole.
"""

import math
from dataclasses import replace
from typing import Any

from nemo_like.config import Config
from nemo_like.config.algorithm import Needs
from nemo_like.estimate.memory import PlannedUpdate
from nemo_like.estimate.planner_setup import keeps_groups_together, shares_prefixes
from nemo_like.estimate.steps import DrawnStep, PairLengths
from nemo_like.planning.bundles import Bundle, Bundler
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths

_MANY_SAMPLES = 512
_FEWEST_RANKS = 2
_COMPLETION_LENGTHS_TRIED = 4


def as_items(config: Config, planner: Planner, step: DrawnStep) -> tuple[Planner, BatchLengths]:
    """The step as a run gives it to the planner: as its samples, or with one item for each pair."""
    if not isinstance(step, PairLengths):
        return planner, step
    pairs: list[Bundle] = [(start, start + 1) for start in range(0, len(step.lengths), 2)]
    prefixes = [prefix * shares_prefixes(config) for prefix in step.prefixes]
    bundler = Bundler(
        step.lengths, step.targets, prefixes, planner.packing, planner.cost, set(pairs)
    )
    pairs = bundler.bundle(pairs, planner.dp, planner.pipeline.pp)
    return replace(planner, packing=bundler.packing_of_bundles), _items_of(bundler, pairs)


def _items_of(bundler: Bundler, bundles: list[Bundle]) -> BatchLengths:
    return BatchLengths(
        list(map(bundler.tokens, bundles)),
        list(map(bundler.target_count, bundles)),
        list(map(bundler.cost, bundles)),
    )


def on_fewer_ranks(needs: Needs, planner: Planner, step: DrawnStep) -> tuple[Planner, DrawnStep]:
    """A large step's stand-in: some of its DP ranks, with their share of rows of every length."""
    ranks = max(_FEWEST_RANKS, planner.dp * _MANY_SAMPLES // len(step.lengths))
    if ranks >= planner.dp:
        return planner, step
    samples_per_row = needs.samples_per_row
    row_starts = range(0, len(step.lengths), samples_per_row)
    longest_first = sorted(row_starts, key=step.lengths.__getitem__, reverse=True)
    kept_rows = math.ceil(len(row_starts) * ranks / planner.dp)
    kept: list[int] = []
    for number in range(kept_rows):
        start = longest_first[number * len(row_starts) // kept_rows]
        kept += range(start, start + samples_per_row)
    columns: list[Any] = [column and [column[index] for index in kept] for column in step]
    return replace(planner, dp=ranks), type(step)(*columns)


def sampled_updates(config: Config, planner: Planner, step: DrawnStep) -> list[PlannedUpdate]:
    """The step's heaviest minibatch, with its prompts shared as they are in training.

    Shorter completions are tried too, because they may fill a microbatch more tightly.
    """
    needs = config.algorithm.needs
    assert needs.sampling
    planner, step = on_fewer_ranks(needs, planner, step)
    group_size = needs.sampling.group_size
    groups = math.ceil(len(step.lengths) / (group_size * needs.minibatches))
    longest_first = sorted(zip(step.lengths, step.targets, strict=True), reverse=True)
    heaviest = longest_first[: groups * group_size]
    prompts = [length - room for length, room in heaviest]
    bundle_size = group_size if keeps_groups_together(config) else 1
    updates = []
    for halvings in range(_COMPLETION_LENGTHS_TRIED):
        new_tokens = [max(1, room // 2**halvings) for _, room in heaviest]
        updates.append(_plan_update(planner, prompts, new_tokens, bundle_size))
    return updates


def _plan_update(
    planner: Planner, prompts: list[int], new_tokens: list[int], bundle_size: int
) -> PlannedUpdate:
    """The lists have a length for each sample. Every `bundle_size` samples share a prompt."""
    lengths = [prompt + new for prompt, new in zip(prompts, new_tokens, strict=True)]
    bundler = Bundler(lengths, new_tokens, prompts, planner.packing, planner.cost)
    groups: list[Bundle] = []
    for start in range(0, len(lengths), bundle_size):
        groups.append(tuple(range(start, start + bundle_size)))
    bundles = bundler.bundle(groups, planner.dp, planner.pipeline.pp)
    items = _items_of(bundler, bundles)
    return PlannedUpdate(items, planner.plan(*items, quick=True), lengths)
