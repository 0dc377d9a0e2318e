"""Bundles: several samples that the planner treats as one item, and puts in one microbatch.

Samples are bundled for two reasons. Those that share a prefix then compute it only once, and such
a bundle is split wherever that makes the step faster. Those that a loss must see together form an
unsplittable bundle.
"""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up

Bundle = tuple[int, ...]  # Sample indices. A bundle of one is a plain sample.

_MOST_SPLITS = 64


@dataclass(frozen=True)
class Bundler:
    # These three hold one value for each sample.
    lengths: Sequence[int]
    targets: Sequence[int]
    prefixes: list[int]  # The tokens that it shares with the others of its bundle.

    packing: Packing
    cost_model: CostModel
    unsplittable: Collection[Bundle] = ()

    def segments(self, bundle: Bundle) -> list[int]:
        """The lengths of the prefix and of each sample's rest; or of the one whole sample."""
        if len(bundle) == 1:
            return [self.lengths[bundle[0]]]
        prefix = self.prefixes[bundle[0]]
        return [prefix, *(self.lengths[index] - prefix for index in bundle)]

    def tokens(self, bundle: Bundle) -> int:
        """The length that the planner is told."""
        multiple = self.packing.multiple
        if self.packing.padded and self._most_rows > 1:
            return self._most_rows * round_up(max(self.segments(bundle)), multiple)
        if len(bundle) == 1:
            return self.lengths[bundle[0]]
        return sum(round_up(length, multiple) for length in self.segments(bundle))

    @cached_property
    def _most_rows(self) -> int:
        return max(map(len, self.unsplittable), default=1)

    @property
    def packing_of_bundles(self) -> Packing:
        """The planner takes each item for one padded row, though a bundle fills several."""
        if self.packing.rows is None:
            return self.packing
        return replace(self.packing, rows=max(1, self.packing.rows // self._most_rows))

    def target_count(self, bundle: Bundle) -> int:
        return sum(self.targets[index] for index in bundle)

    def cost(self, bundle: Bundle) -> float:
        sample_cost = self.cost_model.sample
        unshared = sum(sample_cost(self.lengths[index], self.targets[index]) for index in bundle)
        return unshared - (len(bundle) - 1) * sample_cost(self.prefixes[bundle[0]], 0)

    def bundle(self, groups: Sequence[Bundle], dp: int, pp: int) -> list[Bundle]:
        """Split the groups that do not fit a microbatch, and then any whose halves run sooner."""
        bundles: list[Bundle] = []
        for group in groups:
            bundles += self._fitting_parts(group)
        if not any(map(self._can_split, bundles)):
            return bundles
        cost = cache(self.cost)
        best = bundles
        best_time = _rough_time(list(map(cost, best)), dp, pp)
        for _ in range(min(2 * (dp * pp - 1), _MOST_SPLITS)):
            largest = max(filter(self._can_split, bundles), key=cost, default=None)
            if largest is None:
                break
            others = [bundle for bundle in bundles if bundle != largest]
            bundles = [*others, largest[::2], largest[1::2]]
            time = _rough_time(list(map(cost, bundles)), dp, pp)
            if time < best_time:
                best, best_time = bundles, time
        return best

    def _can_split(self, bundle: Bundle) -> bool:
        return len(bundle) > 1 and bundle not in self.unsplittable

    def _fitting_parts(self, group: Bundle) -> list[Bundle]:
        if group in self.unsplittable:
            # A short prefix, once padded, can take more room than it saves.
            if self.tokens(group) > self.packing.max_tokens:
                for index in group:
                    self.prefixes[index] = 0
            return [group]
        for count in range(1, len(group)):
            parts = [group[start::count] for start in range(count)]
            if max(map(self.tokens, parts)) <= self.packing.max_tokens:
                return parts
        return [(index,) for index in group]


def _rough_time(costs: Sequence[float], dp: int, pp: int) -> float:
    """The time of a step: the busiest rank's work, and a pipeline bubble of the largest item."""
    loads = [0.0] * dp
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads) + (pp - 1) * max(costs, default=0.0)
