"""One step's samples, and the simulated time of any arrangement of them.

A `Workload` prices each sample once. The rest of the planner then moves only sample indices around,
and asks it whether a microbatch fits and how long a rank or a step would take.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up
from nemo_like.planning.pipeline import BACKWARD_COST, Durations, SimulatedPipeline

Microbatches = list[list[int]]  # One rank's, in running order. Each lists its sample indices.
Plan = list[Microbatches]  # By DP rank.


class BatchLengths(NamedTuple):
    """All that the planner needs to know about a step: each sample's tokens and target tokens."""

    lengths: list[int]
    targets: list[int]
    costs: list[float] | None = None  # Only if the items are bundles; see `Planner.plan`.


class Workload:
    def __init__(
        self,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None,
        cost_model: CostModel,
        packing: Packing,
        pipeline: SimulatedPipeline,
        lockstep: bool,
    ) -> None:
        self.lengths = lengths
        self.cost_model = cost_model
        self.packing = packing
        self.pipeline = pipeline
        self.lockstep = lockstep
        self.padded_lengths = [round_up(length, packing.multiple) for length in lengths]
        if costs is None:
            costs = list(map(cost_model.sample, lengths, targets))
        self.costs = list(costs)

        # A cost has three parts: the LM head, attention and the linear layers. The linear layers
        # also run on padding, so `durations` prices them for a whole microbatch.
        self._head_costs = []
        self._attention_costs = []
        for cost, length, target_count in zip(costs, lengths, targets, strict=True):
            head_cost = min(cost, cost_model.per_target * target_count)
            self._head_costs.append(head_cost)
            self._attention_costs.append(cost - head_cost - cost_model.per_token * length)

        self.empty_durations = self.durations([])
        self.passes_per_microbatch = len(self.empty_durations)

    def tokens(self, microbatch: Sequence[int]) -> int:
        """The size of a microbatch, padding included."""
        padded_lengths = map(self.padded_lengths.__getitem__, microbatch)
        if self.packing.padded:
            return len(microbatch) * max(padded_lengths, default=0)
        return sum(padded_lengths)

    def fits(self, microbatch: Sequence[int]) -> bool:
        if self.packing.rows and len(microbatch) > self.packing.rows:
            return False
        return self.tokens(microbatch) <= self.packing.max_tokens

    def total_cost(self, samples: Sequence[int]) -> float:
        return sum(map(self.costs.__getitem__, samples))

    def costliest_first(self, samples: Sequence[int]) -> list[int]:
        return sorted(samples, key=self.costs.__getitem__, reverse=True)

    def durations(self, microbatch: Sequence[int]) -> Durations:
        cost_model = self.cost_model
        layers_cost = cost_model.per_microbatch + cost_model.per_token * self.tokens(microbatch)
        layers_cost += sum(map(self._attention_costs.__getitem__, microbatch))
        head_cost = sum(map(self._head_costs.__getitem__, microbatch))
        return self.pipeline.durations(max(layers_cost, cost_model.floor), head_cost)

    def simulate(self, durations: list[Durations]) -> float:
        """The time of a rank with these microbatches, and any empty ones that it needs."""
        missing = self.pipeline.min_microbatches - len(durations)
        return self.pipeline.time(durations + [self.empty_durations] * missing)

    def rank_time(self, microbatches: Microbatches) -> float:
        return self.simulate(list(map(self.durations, microbatches)))

    def with_empty_microbatches(self, plan: Plan) -> Plan:
        """Adds empty microbatches to the ranks that have fewer than the layout needs."""
        needed = self.pipeline.min_microbatches
        if self.lockstep:
            needed = max(needed, *map(len, plan))
        filled = []
        for microbatches in plan:
            empty: Microbatches = [[] for _ in range(needed - len(microbatches))]
            filled.append(microbatches + empty)
        return filled

    def durations_by_rank(self, plan: Plan) -> list[list[Durations]]:
        """In lockstep, every pass lasts as long on each rank as it does on the slowest."""
        by_rank = []
        for microbatches in self.with_empty_microbatches(plan):
            by_rank.append(list(map(self.durations, microbatches)))
        if not self.lockstep or len(by_rank) == 1:
            return by_rank
        slowest = []
        for simultaneous in zip(*by_rank, strict=True):
            slowest.append(list(map(max, *simultaneous)))
        return [slowest] * len(by_rank)

    def step_time(self, plan: Plan) -> float:
        """A step ends when its slowest rank does."""
        by_rank = self.durations_by_rank(plan)
        if self.lockstep:  # They are all the same.
            return self.pipeline.time(by_rank[0])
        return max(map(self.pipeline.time, by_rank))

    def ideal_time(self, cost: float, dp: int = 1) -> float:
        """The time of this cost spread evenly over all devices: no bubble, padding or overhead."""
        return (1 + BACKWARD_COST) * cost / (dp * self.pipeline.pp)
