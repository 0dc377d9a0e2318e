"""The updates on which task=plan estimates memory and time.

A whole step can be too large to plan once for each layout. And for an algorithm that samples, a
step is not one update of plain samples: it has minibatches, whose completions share their prompts.
Pairs are planned whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add, sub
from typing import Any

from nemo_like.config import Config
from nemo_like.config.algorithm import Needs
from nemo_like.estimate.memory import PlannedUpdate
from nemo_like.estimate.planner_setup import keeps_groups_together, shares_prefixes
from nemo_like.estimate.steps import DrawnStep, PairLengths
from nemo_like.planning.bundles import Bundle, Bundler
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths, Plan

_MANY_SAMPLES = 512
_FEWEST_RANKS = 2
_AMPLE_MICROBATCHES = 32  # For each PP rank. The bubble is then 3% of the time.
_MICROBATCHES_FOR_MEMORY = 3  # For each PP rank. A pipeline holds at most two at once.
_COMPLETION_LENGTHS_TRIED = 4
_SEARCH_BUDGET = 0.05  # It is small because there are many layouts.
_SEARCHED_IN_FULL = 1024  # In samples x stages. A larger step gets no more search than this.


@dataclass(frozen=True)
class PlannedBatch:
    """Samples that are bundled and planned as a run would do it."""

    planner: Planner
    bundler: Bundler
    bundles: list[Bundle]  # The plan's items.
    plan: Plan

    @property
    def as_update(self) -> PlannedUpdate:
        return PlannedUpdate(_items_of(self.bundler, self.bundles), self.plan, self.bundler.lengths)

    @property
    def tokens_per_rank(self) -> float:
        return sum(self.bundler.lengths) / self.planner.dp


def plan_batch(
    config: Config, planner: Planner, samples: DrawnStep, quick: bool = False
) -> PlannedBatch:
    """A large batch is planned on fewer ranks. `quick` skips the search."""
    planner, samples = _stand_in(config.algorithm.needs, planner, samples)
    bundler, bundles = _bundle(config, planner, samples)
    size = len(bundles) * planner.pipeline.pp
    budget = min(planner.budget, _SEARCH_BUDGET, _SEARCH_BUDGET * _SEARCHED_IN_FULL / size)
    planner = replace(planner, packing=bundler.packing_of_bundles, budget=budget)
    plan = planner.plan(*_items_of(bundler, bundles), quick=quick)
    return PlannedBatch(planner, bundler, bundles, plan)


def first_minibatch(needs: Needs, step: DrawnStep) -> DrawnStep:
    rows = math.ceil(len(step.lengths) / (needs.samples_per_row * needs.minibatches))
    return _select(step, range(rows * needs.samples_per_row))


def as_items(config: Config, planner: Planner, step: DrawnStep) -> tuple[Planner, BatchLengths]:
    """The step as plan.json shows it: as its samples, or with one item for each pair."""
    if not isinstance(step, PairLengths):
        return planner, step
    bundler, pairs = _bundle(config, planner, step)
    return replace(planner, packing=bundler.packing_of_bundles), _items_of(bundler, pairs)


def _bundle(config: Config, planner: Planner, step: DrawnStep) -> tuple[Bundler, list[Bundle]]:
    """A pair is one bundle. A prompt's completions are one, or several if they must be split."""
    sampling = config.algorithm.needs.sampling
    size, prefixes = 1, [0] * len(step.lengths)
    if isinstance(step, PairLengths):
        size, prefixes = 2, [prefix * shares_prefixes(config) for prefix in step.prefixes]
    elif sampling and keeps_groups_together(config):
        size, prefixes = sampling.group_size, list(map(sub, step.lengths, step.targets))
    groups = [tuple(range(start, start + size)) for start in range(0, len(step.lengths), size)]
    unsplittable = set(groups) if isinstance(step, PairLengths) else set()
    bundler = Bundler(
        step.lengths, step.targets, prefixes, planner.packing, planner.cost, unsplittable
    )
    return bundler, bundler.bundle(groups, planner.dp, planner.pipeline.pp)


def _items_of(bundler: Bundler, bundles: list[Bundle]) -> BatchLengths:
    return BatchLengths(
        list(map(bundler.tokens, bundles)),
        list(map(bundler.target_count, bundles)),
        list(map(bundler.cost, bundles)),
    )


def _stand_in(needs: Needs, planner: Planner, step: DrawnStep) -> tuple[Planner, DrawnStep]:
    """For a large step: some of its DP ranks, with rows of every length.

    They get their share of the rows, but no more than it takes to make a pipeline's bubble small.
    """
    ranks = max(_FEWEST_RANKS, planner.dp * _MANY_SAMPLES // len(step.lengths))
    ranks = min(ranks, planner.dp)
    ample_tokens = _AMPLE_MICROBATCHES * planner.pipeline.pp * planner.packing.max_tokens
    ample_share = max(ranks * ample_tokens / sum(step.lengths), _MANY_SAMPLES / len(step.lengths))
    samples_per_row = needs.samples_per_row
    row_starts = range(0, len(step.lengths), samples_per_row)
    kept_rows = math.ceil(min(len(row_starts) * ranks / planner.dp, len(row_starts) * ample_share))
    if ranks == planner.dp and kept_rows == len(row_starts):
        return planner, step
    longest_first = sorted(row_starts, key=step.lengths.__getitem__, reverse=True)
    kept: list[int] = []
    for number in range(kept_rows):
        start = longest_first[number * len(row_starts) // kept_rows]
        kept += range(start, start + samples_per_row)
    return replace(planner, dp=ranks), _select(step, kept)


def _select(step: DrawnStep, samples: Sequence[int]) -> DrawnStep:
    columns: list[Any] = [column and [column[index] for index in samples] for column in step]
    return type(step)(*columns)


def sampled_updates(config: Config, planner: Planner, step: DrawnStep) -> list[PlannedUpdate]:
    """The step's heaviest minibatch, with its prompts shared as they are in training.

    Shorter completions are tried too, because they may fill a microbatch more tightly.
    """
    needs = config.algorithm.needs
    assert needs.sampling
    planner, step = _stand_in(needs, planner, step)
    group_size = needs.sampling.group_size
    groups = math.ceil(len(step.lengths) / (group_size * needs.minibatches))
    longest_first = sorted(zip(step.lengths, step.targets, strict=True), reverse=True)
    heaviest = longest_first[: groups * group_size]
    prompts = [length - room for length, room in heaviest]
    microbatches = _MICROBATCHES_FOR_MEMORY * planner.pipeline.pp * planner.dp
    ample_tokens = microbatches * planner.packing.max_tokens
    if needs.teacher and config.device == "cpu":  # It holds the teacher's states of a whole batch.
        ample_tokens = sum(step.lengths)
    updates = []
    for halvings in range(_COMPLETION_LENGTHS_TRIED):
        new_tokens = [max(1, room // 2**halvings) for _, room in heaviest]
        # A group computes its prompt at least once, and all its completions.
        kept = tokens = 0
        while kept < len(heaviest) and tokens < ample_tokens:
            tokens += prompts[kept] + group_size * new_tokens[kept]
            kept += group_size
        samples = BatchLengths(list(map(add, prompts, new_tokens))[:kept], new_tokens[:kept])
        updates.append(plan_batch(config, planner, samples, quick=True).as_update)
    return updates
