"""The plan of one step.

Invariants: every sample is in exactly one microbatch; no microbatch holds more than `max_tokens`,
padding included; every rank has at least one microbatch, which may be empty, at least pp of them if
the pipeline is interleaved, and as many as every other rank if they are in lockstep; and the plan
depends only on the arguments, so every rank computes the same one without talking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from nemo_like.planning import partitions
from nemo_like.planning.ahead import Ahead
from nemo_like.planning.balanced import balanced, first_draft
from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing
from nemo_like.planning.pipeline import Pipeline
from nemo_like.planning.workload import Plan, Workload

_FEW = 8  # This many samples are not worth a helper process.


@dataclass(frozen=True)
class Planner:
    partition: str
    packing: Packing
    cost: CostModel
    dp: int
    pipeline: Pipeline = field(default_factory=Pipeline)
    lockstep: bool = False  # Expert parallelism makes DP ranks meet in every microbatch.
    budget: float = 1.0
    _ahead: Ahead = field(default_factory=Ahead, init=False, repr=False, compare=False)

    def plan(
        self,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None = None,
        *,
        quick: bool = False,
    ) -> Plan:
        """`costs` replace `cost.sample` for each item. `quick` skips the search."""
        if not quick and (ready := self._ahead.take(_key(lengths, targets, costs))):
            return ready
        work = self.workload(lengths, targets, costs)
        if max(work.slots, default=0) > self.packing.max_tokens:
            raise ValueError(f"{max(work.slots)} tokens exceed {self.packing.max_tokens}")
        if self.partition != "balanced":
            return work.filled(self._by_count(self.partition, lengths))
        if quick or not self.budget:
            return work.filled(first_draft(work, self.dp))
        rivals = [self._by_count(name, lengths) for name in partitions.BY_COUNT]
        return work.filled(balanced(work, self.dp, self.budget, rivals))

    def prepare(self, lengths: Sequence[int], targets: Sequence[int]) -> None:
        """Start on a plan that `plan` will be asked for later, and return at once."""
        if len(lengths) > _FEW and self.dp * self.pipeline.pp > 1:
            self._ahead.submit(_key(lengths, targets, None), partial(self.plan, lengths, targets))

    def close(self) -> None:
        """End the process that `prepare` started. It also ends with this one."""
        self._ahead.close()

    def workload(
        self, lengths: Sequence[int], targets: Sequence[int], costs: Sequence[float] | None = None
    ) -> Workload:
        layout = self.packing, self.pipeline, self.lockstep
        return Workload(lengths, targets, costs, self.cost, *layout)

    def metrics(
        self,
        plan: Plan,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """docs/planning.md defines them."""
        work = self.workload(lengths, targets, costs)
        microbatches = [members for rank in plan for members in rank]
        times = [work.rank_time(rank) for rank in plan]
        busy = sum(sum(work.durations(members)) for members in microbatches) / self.pipeline.pp
        ideal = work.ideal_time(sum(work.costs), self.dp)
        return {
            "plan/imbalance": _ratio(max(times) * self.dp, sum(times)),
            "plan/packing_efficiency": _ratio(sum(lengths), sum(map(work.tokens, microbatches))),
            "plan/bubble": max(0.0, 1 - _ratio(busy, sum(times))),
            "plan/time_over_ideal": _ratio(work.step_time(plan), ideal),
            "plan/microbatches": max(map(len, plan)),
        }

    def _by_count(self, partition: str, lengths: Sequence[int]) -> Plan:
        shares = partitions.BY_COUNT[partition](lengths, self.dp)
        return [self.packing.split(share, lengths) for share in shares]


def _key(lengths: Sequence[int], targets: Sequence[int], costs: Sequence[float] | None) -> object:
    return list(lengths), list(targets), None if costs is None else list(costs)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 1.0
