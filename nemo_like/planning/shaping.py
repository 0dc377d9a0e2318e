"""Cutting one DP rank's samples into microbatches that keep its pipeline full.

A pipeline stalls while its first microbatch goes in, while its last comes out, and around any that
is much larger than its neighbours. So sizes should form a hill: small, rising to the longest
sample, and falling again.
"""

import heapq
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nemo_like.planning.workload import Microbatches, Workload

Item = TypeVar("Item")


@dataclass(frozen=True)
class Hill:
    height: float = 0.55  # The mean microbatch, in units of the costliest sample.
    peak: float = 0.45  # Where the top is, from 0 to 1.
    rise: float = 0.9  # Exponents of the two slopes.
    fall: float = 1.8

    def varied(self, rng: random.Random) -> "Hill":
        def vary(value: float, spread: float) -> float:
            return value * (1 + spread * (2 * rng.random() - 1))

        peak = min(0.9, vary(self.peak, 0.25))
        return Hill(vary(self.height, 0.2), peak, vary(self.rise, 0.3), vary(self.fall, 0.3))

    def profile(self, count: int) -> list[float]:
        places = ((index + 0.5) / count for index in range(count))
        return [
            (place / self.peak) ** self.rise
            if place < self.peak
            else 1 - ((place - self.peak) / (1 - self.peak)) ** self.fall
            for place in places
        ]


def shape(work: Workload, share: Sequence[int], hill: Hill, ranks: int = 1) -> Microbatches:
    """With several `ranks`, there are that many microbatches of each size."""
    if work.pipeline.pp == 1 or not share:
        return cut_padded(work, share) if work.packing.padded else _fewest(work, share)
    size = hill.height * max(map(work.costs.__getitem__, share))
    # Smaller microbatches shrink the bubble and add overhead. This size balances the two.
    total = work.total(share) / ranks
    even = (total * work.model.per_microbatch / (work.pipeline.pp - 1)) ** 0.5
    size = max(size, hill.height * even, work.model.floor, 1e-9)
    if work.packing.padded:
        return as_hill(cut_padded(work, share, 2 * size), work.total)
    needed = -(-work.tokens(share) // (ranks * work.packing.max_tokens))
    count = max(round(total / size), needed, work.pipeline.min_microbatches)
    return fill(work, share, hill.profile(min(count, len(share))) * ranks)


def _fewest(work: Workload, share: Sequence[int]) -> Microbatches:
    return work.packing.split(share, work.lengths)


def fill(work: Workload, share: Sequence[int], profile: Sequence[float]) -> Microbatches:
    """Packs with costs in these proportions: each sample goes to the one that lacks the most."""
    scale = work.total(share) / sum(profile)
    surplus = [(-weight * scale, place) for place, weight in enumerate(profile)]
    heapq.heapify(surplus)
    packs: Microbatches = [[] for _ in profile]
    room = [work.packing.max_tokens] * len(profile)
    left_over = []
    for index in work.by_cost(share):
        too_full = []
        while surplus and room[surplus[0][1]] < work.slots[index]:
            too_full.append(heapq.heappop(surplus))
        if surplus:
            amount, place = surplus[0]
            heapq.heapreplace(surplus, (amount + work.costs[index], place))
            packs[place].append(index)
            room[place] -= work.slots[index]
        else:
            left_over.append(index)
        for entry in too_full:
            heapq.heappush(surplus, entry)
    top = profile.index(max(profile))
    packs[top:top] = _fewest(work, left_over)
    return [pack for pack in packs if pack]


def cut_padded(work: Workload, share: Sequence[int], limit: float = float("inf")) -> Microbatches:
    """Runs of like length. A run ends once its padding would cost more than a new microbatch."""
    runs: Microbatches = []
    wasted = cost = 0.0
    for index in sorted(share, key=work.slots.__getitem__, reverse=True):
        if runs:
            wasted += work.model.per_token * (work.slots[runs[-1][0]] - work.slots[index])
            cost += work.costs[index]
            cheap = wasted <= work.model.per_microbatch and cost <= limit
            if cheap and work.fits([*runs[-1], index]):
                runs[-1].append(index)
                continue
        runs.append([index])
        wasted, cost = 0.0, work.costs[index]
    return runs


def as_hill(items: Sequence[Item], size: Callable[[Item], float]) -> list[Item]:
    rising = sorted(items, key=size)
    return rising[::2] + rising[1::2][::-1]
