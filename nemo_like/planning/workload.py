"""One step's samples, and what any arrangement of them would cost."""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up
from nemo_like.planning.pipeline import BACKWARD, Durations, Pipeline

Microbatches = list[list[int]]  # In running order, each with its sample indices.
Plan = list[Microbatches]  # By DP rank.


class Step(NamedTuple):
    lengths: list[int]
    targets: list[int]


class Workload:
    def __init__(
        self,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None,
        model: CostModel,
        packing: Packing,
        pipeline: Pipeline,
        lockstep: bool,
    ) -> None:
        self.lengths, self.model, self.packing = lengths, model, packing
        self.pipeline, self.lockstep = pipeline, lockstep
        self.costs = list(map(model.sample, lengths, targets) if costs is None else costs)
        self.slots = [round_up(length, packing.multiple) for length in lengths]
        self._heads = [
            min(cost, model.per_target * count)
            for cost, count in zip(self.costs, targets, strict=True)
        ]
        self._layers = [
            cost - head - model.per_token * length  # `durations` adds tokens and padding together.
            for cost, head, length in zip(self.costs, self._heads, lengths, strict=True)
        ]
        self.empty = self.durations([])

    def tokens(self, members: Sequence[int]) -> int:
        """The size of a microbatch, padding included."""
        slots = map(self.slots.__getitem__, members)
        return len(members) * max(slots, default=0) if self.packing.padded else sum(slots)

    def fits(self, members: Sequence[int]) -> bool:
        rows = self.packing.rows or len(members)
        return len(members) <= rows and self.tokens(members) <= self.packing.max_tokens

    def total(self, members: Sequence[int]) -> float:
        return sum(map(self.costs.__getitem__, members))

    def by_cost(self, members: Sequence[int]) -> list[int]:
        return sorted(members, key=self.costs.__getitem__, reverse=True)

    def durations(self, members: Sequence[int]) -> Durations:
        layers = self.model.per_microbatch + self.model.per_token * self.tokens(members)
        layers += sum(map(self._layers.__getitem__, members))
        head = sum(map(self._heads.__getitem__, members))
        return self.pipeline.durations(max(layers, self.model.floor), head)

    def run_time(self, durations: list[Durations]) -> float:
        missing = self.pipeline.min_microbatches - len(durations)
        return self.pipeline.time(durations + [self.empty] * missing)

    def rank_time(self, microbatches: Microbatches) -> float:
        return self.run_time(list(map(self.durations, microbatches)))

    def filled(self, plan: Plan) -> Plan:
        """With empty microbatches where the layout needs more."""
        count = max(self.pipeline.min_microbatches, *(len(rank) * self.lockstep for rank in plan))
        return [rank + [[] for _ in range(count - len(rank))] for rank in plan]

    def paced(self, plan: Plan) -> list[list[Durations]]:
        """Each rank's durations. In lockstep, every pass lasts as long as on the slowest rank."""
        ranks = [list(map(self.durations, rank)) for rank in self.filled(plan)]
        if not self.lockstep or len(ranks) == 1:
            return ranks
        return [[list(map(max, *turn)) for turn in zip(*ranks, strict=True)]] * len(ranks)

    def step_time(self, plan: Plan) -> float:
        return max(map(self.pipeline.time, self.paced(plan)))

    def ideal_time(self, cost: float, dp: int = 1) -> float:
        """Spread evenly over all devices, with no bubble, padding or overhead."""
        return (1 + BACKWARD) * cost / (dp * self.pipeline.pp)
