"""Cuts one DP rank's samples into microbatches whose sizes and order keep its pipeline full.

Stages idle while the first microbatch goes in, while the last comes out, and around any microbatch
that is much larger than its neighbours. So sizes should start small, rise to the longest sample,
and fall again. A `SizeProfile` describes such a curve, and `shape_microbatches` packs samples to
follow it.
"""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nemo_like.planning.workload import Microbatches, Workload

Item = TypeVar("Item")


@dataclass(frozen=True)
class SizeProfile:
    """How the cost of a rank's microbatches rises and falls over a step."""

    mean_size: float = 0.55  # The mean microbatch's cost over that of the costliest sample.
    peak_position: float = 0.45  # Where the largest is, from 0 (first) to 1 (last).
    rise_exponent: float = 0.9
    fall_exponent: float = 1.8

    def perturbed(self, rng: random.Random) -> "SizeProfile":
        """A random profile near this one."""

        def perturb(value: float, spread: float) -> float:
            return value * (1 + spread * (2 * rng.random() - 1))

        return SizeProfile(
            peak_position=min(0.9, perturb(self.peak_position, 0.25)),
            mean_size=perturb(self.mean_size, 0.2),
            rise_exponent=perturb(self.rise_exponent, 0.3),
            fall_exponent=perturb(self.fall_exponent, 0.3),
        )

    def weights(self, count: int) -> list[float]:
        """The relative costs of `count` microbatches in running order, each between 0 and 1."""
        peak = self.peak_position
        weights = []
        for number in range(count):
            position = (number + 0.5) / count
            if position < peak:
                weights.append((position / peak) ** self.rise_exponent)
            else:
                weights.append(1 - ((position - peak) / (1 - peak)) ** self.fall_exponent)
        return weights


def shape_microbatches(
    work: Workload, samples: Sequence[int], profile: SizeProfile, ranks: int = 1
) -> Microbatches:
    """The microbatches for `samples`. With several `ranks`, there are that many of each size."""
    if work.pipeline.pp == 1 or not samples:
        # Without a pipeline there is no bubble, and only overhead and padding are left to save.
        if work.packing.padded:
            return _group_similar_lengths(work, samples)
        return work.packing.split(samples, work.lengths)

    rank_cost = work.total_cost(samples) / ranks
    mean_cost = _mean_microbatch_cost(work, samples, rank_cost, profile)
    if work.packing.padded:
        microbatches = _group_similar_lengths(work, samples, max_cost=2 * mean_cost)
        return largest_in_middle(microbatches, work.total_cost)

    fewest = fewest_microbatches(work, samples, ranks)
    count = max(round(rank_cost / mean_cost), fewest, work.pipeline.min_microbatches)
    count = min(count, len(samples))
    return pack_in_proportion(work, samples, profile.weights(count) * ranks)


def _mean_microbatch_cost(
    work: Workload, samples: Sequence[int], rank_cost: float, profile: SizeProfile
) -> float:
    """What an average microbatch should cost. It is never zero."""
    # A sample cannot be split, so the largest microbatch costs at least this much.
    costliest = max(map(work.costs.__getitem__, samples))
    # Microbatches of cost c leave a bubble of (pp - 1) * c, and their overheads add up to
    # per_microbatch * rank_cost / c. This c gives the smallest sum of the two.
    best_even_cost = (rank_cost * work.cost_model.per_microbatch / (work.pipeline.pp - 1)) ** 0.5
    return max(profile.mean_size * max(costliest, best_even_cost), work.cost_model.floor, 1e-9)


def fewest_microbatches(work: Workload, samples: Sequence[int], ranks: int) -> int:
    """How many microbatches each of `ranks` needs at least, to hold `samples` between them."""
    tokens = sum(map(work.padded_lengths.__getitem__, samples))
    return math.ceil(tokens / (ranks * work.packing.max_tokens))


def pack_in_proportion(
    work: Workload, samples: Sequence[int], weights: Sequence[float]
) -> Microbatches:
    """Packs microbatches whose costs are about in proportion to `weights`.

    Each sample, costliest first, goes to the microbatch with room that is furthest below its goal.
    """
    cost_per_weight = work.total_cost(samples) / sum(weights)
    # An entry is a microbatch's cost so far minus its goal, and its position.
    heap = [(-weight * cost_per_weight, position) for position, weight in enumerate(weights)]
    heapq.heapify(heap)
    microbatches: Microbatches = [[] for _ in weights]
    free_tokens = [work.packing.max_tokens] * len(weights)
    left_over = []
    for index in work.costliest_first(samples):
        length = work.padded_lengths[index]
        too_full = []  # They are set aside for this sample only, since a shorter one may fit.
        while heap:
            excess, position = heap[0]
            if free_tokens[position] >= length:
                heapq.heapreplace(heap, (excess + work.costs[index], position))
                microbatches[position].append(index)
                free_tokens[position] -= length
                break
            too_full.append(heapq.heappop(heap))
        else:
            left_over.append(index)
        for entry in too_full:
            heapq.heappush(heap, entry)

    # Samples that fitted nowhere get extra microbatches at the peak, where they stall the least.
    peak = weights.index(max(weights))
    microbatches[peak:peak] = work.packing.split(left_over, work.lengths)
    return [microbatch for microbatch in microbatches if microbatch]


def _group_similar_lengths(
    work: Workload, samples: Sequence[int], max_cost: float = math.inf
) -> Microbatches:
    """Makes padded microbatches. Each ends when its padding would cost more than a new one."""
    microbatches: Microbatches = []
    padding_cost = cost = 0.0  # Of the last microbatch.
    for index in sorted(samples, key=work.padded_lengths.__getitem__, reverse=True):
        if microbatches:
            last = microbatches[-1]
            padding = work.padded_lengths[last[0]] - work.padded_lengths[index]
            padding_cost += work.cost_model.per_token * padding
            cost += work.costs[index]
            worth_joining = padding_cost <= work.cost_model.per_microbatch and cost <= max_cost
            if worth_joining and work.fits([*last, index]):
                last.append(index)
                continue
        microbatches.append([index])
        padding_cost = 0.0
        cost = work.costs[index]
    return microbatches


def largest_in_middle(items: Sequence[Item], size: Callable[[Item], float]) -> list[Item]:
    """Orders items so that their sizes rise and then fall, such as 1, 3, 5, 4, 2."""
    ascending = sorted(items, key=size)
    rising = ascending[::2]
    falling = reversed(ascending[1::2])
    return [*rising, *falling]
