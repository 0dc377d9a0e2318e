"""The entry point of planning: a `Planner` knows a job's layout, and makes the plan of each step.

Whatever the partition, the engine can rely on these rules:

- Every sample is in exactly one microbatch.
- No microbatch holds more than `max_tokens`, padding included.
- Every rank has at least one microbatch, or at least pp if the pipeline is interleaved. Ranks in
  lockstep all have the same number. Empty microbatches make up any shortfall.
- The plan depends only on the arguments, so every rank computes the same one without talking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from nemo_like.planning import partitions
from nemo_like.planning.balanced import balanced_plan, initial_plan
from nemo_like.planning.cost import CostModel
from nemo_like.planning.helper_process import HelperProcess
from nemo_like.planning.packing import Packing
from nemo_like.planning.pipeline import SimulatedPipeline
from nemo_like.planning.workload import Plan, Workload

_FEW_SAMPLES = 8  # A step of up to this many is planned too quickly to be worth a helper process.


@dataclass(frozen=True)
class Planner:
    partition: str
    packing: Packing
    cost: CostModel
    dp: int
    pipeline: SimulatedPipeline = field(default_factory=SimulatedPipeline)
    lockstep: bool = False  # Expert parallelism makes DP ranks meet in every microbatch.
    budget: float = 1.0  # Scales the effort of the search. At 0 there is none.
    _helper: HelperProcess = field(
        default_factory=HelperProcess, init=False, repr=False, compare=False
    )

    def plan(
        self,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None = None,
        *,
        quick: bool = False,
    ) -> Plan:
        """The plan for samples with these numbers of tokens and of target tokens.

        `costs` replace those of the cost model, for items such as bundles that are not plain
        samples. `quick` skips the search.
        """
        if not quick:
            prepared = self._helper.take(_request_key(lengths, targets, costs))
            if prepared:
                return prepared

        work = self.workload(lengths, targets, costs)
        longest = max(work.padded_lengths, default=0)
        if longest > self.packing.max_tokens:
            raise ValueError(f"{longest} tokens exceed {self.packing.max_tokens}")

        if self.partition != "balanced":
            plan = self._plan_by_count(self.partition, lengths)
        elif quick or not self.budget:
            plan = initial_plan(work, self.dp)
        else:
            baselines = [self._plan_by_count(name, lengths) for name in partitions.BY_COUNT]
            plan = balanced_plan(work, self.dp, self.budget, baselines)
        return work.with_empty_microbatches(plan)

    def prepare(self, lengths: Sequence[int], targets: Sequence[int]) -> None:
        """Has the helper process start on a plan that `plan` will be asked for. Returns at once."""
        if len(lengths) > _FEW_SAMPLES and self.dp * self.pipeline.pp > 1:
            key = _request_key(lengths, targets, None)
            self._helper.submit(key, partial(self.plan, lengths, targets))

    def close(self) -> None:
        """Ends the helper process. It also ends by itself when this process does."""
        self._helper.close()

    def workload(
        self, lengths: Sequence[int], targets: Sequence[int], costs: Sequence[float] | None = None
    ) -> Workload:
        return Workload(
            lengths, targets, costs, self.cost, self.packing, self.pipeline, self.lockstep
        )

    def metrics(
        self,
        plan: Plan,
        lengths: Sequence[int],
        targets: Sequence[int],
        costs: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """How good a plan is in simulation. docs/planning.md defines each metric."""
        work = self.workload(lengths, targets, costs)
        microbatches = list(chain.from_iterable(plan))
        padded_tokens = sum(map(work.tokens, microbatches))
        rank_times = list(map(work.rank_time, plan))
        all_passes_time = sum(sum(work.durations(microbatch)) for microbatch in microbatches)
        busy_time = all_passes_time / self.pipeline.pp  # Of an average stage, over all DP ranks.
        ideal_time = work.ideal_time(sum(work.costs), self.dp)
        return {
            "plan/imbalance": _ratio(max(rank_times) * self.dp, sum(rank_times)),
            "plan/packing_efficiency": _ratio(sum(lengths), padded_tokens),
            "plan/bubble": max(0.0, 1 - _ratio(busy_time, sum(rank_times))),
            "plan/time_over_ideal": _ratio(work.step_time(plan), ideal_time),
            "plan/microbatches": max(map(len, plan)),
        }

    def _plan_by_count(self, partition: str, lengths: Sequence[int]) -> Plan:
        rank_samples = partitions.BY_COUNT[partition](lengths, self.dp)
        return [self.packing.split(samples, lengths) for samples in rank_samples]


def _request_key(
    lengths: Sequence[int], targets: Sequence[int], costs: Sequence[float] | None
) -> object:
    """Equal arguments give equal keys, whatever kind of sequence holds them."""
    return list(lengths), list(targets), None if costs is None else list(costs)


def _ratio(part: float, whole: float) -> float:
    """An empty step counts as perfect."""
    return part / whole if whole else 1.0
