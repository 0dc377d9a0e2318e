"""Completions that share a prompt, planned as one item so that the prompt is computed once."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up

Bundle = tuple[int, ...]  # Sample indices. A bundle of one is a plain sample.


@dataclass(frozen=True)
class Bundler:
    """The sequences hold one value for each sample."""

    lengths: Sequence[int]
    targets: Sequence[int]
    prefixes: Sequence[int]
    packing: Packing
    cost_model: CostModel

    def segments(self, bundle: Bundle) -> list[int]:
        """The lengths of the prompt and of each completion; or of the one whole sample."""
        if len(bundle) == 1:
            return [self.lengths[bundle[0]]]
        prefix = self.prefixes[bundle[0]]
        return [prefix, *(self.lengths[index] - prefix for index in bundle)]

    def tokens(self, bundle: Bundle) -> int:
        if len(bundle) == 1:
            return self.lengths[bundle[0]]
        return sum(round_up(length, self.packing.multiple) for length in self.segments(bundle))

    def cost(self, bundle: Bundle) -> float:
        whole = sum(self.cost_model.sample(self.lengths[i], self.targets[i]) for i in bundle)
        return whole - (len(bundle) - 1) * self.cost_model.sample(self.prefixes[bundle[0]], 0)

    def bundle(self, groups: Sequence[Bundle], dp: int, pp: int) -> list[Bundle]:
        """Split the groups that do not fit a microbatch, then any whose halves run sooner."""
        best = bundles = [part for group in groups for part in self._fitting(group)]
        cost = cache(self.cost)
        best_time = _rough_time(list(map(cost, best)), dp, pp)
        for _ in range(min(2 * (dp * pp - 1), 64)):
            largest = max((b for b in bundles if len(b) > 1), key=cost, default=None)
            if largest is None:
                break
            bundles = [*(b for b in bundles if b != largest), largest[::2], largest[1::2]]
            if (time := _rough_time(list(map(cost, bundles)), dp, pp)) < best_time:
                best, best_time = bundles, time
        return best

    def _fitting(self, group: Bundle) -> list[Bundle]:
        for count in range(1, len(group)):
            parts = [group[start::count] for start in range(count)]
            if max(map(self.tokens, parts)) <= self.packing.max_tokens:
                return parts
        return [(index,) for index in group]


def _rough_time(costs: Sequence[float], dp: int, pp: int) -> float:
    """Of a step: the busiest rank's work, and a pipeline bubble of the largest item."""
    loads = [0.0] * dp
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads) + (pp - 1) * max(costs, default=0.0)
