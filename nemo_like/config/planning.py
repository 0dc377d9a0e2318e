"""The `partition` and `plan` keys: how samples are planned onto ranks, in a run or beforehand."""

from dataclasses import dataclass

from nemo_like.config.fields import setting


@dataclass(frozen=True)
class PartitionConfig:
    """How a step's samples are shared among DP ranks and microbatches. See docs/planning.md."""

    name: str = setting(
        "balanced",
        "The method that shares out the samples (docs/planning.md#partitions). The group "
        "`partition=` sets it.",
        choices=["balanced", "longest_first", "round_robin"],
    )
    lookahead: int = setting(
        1,
        "The number of steps in a window within which the longest samples are gathered into the "
        "same steps (docs/planning.md#lookahead). It is off at 1, which an algorithm that samples "
        "requires.",
        low=1,
    )
    budget: float | None = setting(
        None,
        "This scales the work that `balanced` spends on its search for a better plan. With 0 it "
        "keeps its first plan.",
        low=0,
        automatic="1, or 0.02 if the algorithm samples or trains on pairs",
    )
    overhead_tokens: int = setting(
        128,
        "The fixed cost of a microbatch that the planner assumes, in tokens. Raise it to get "
        "fewer and larger microbatches.",
        low=0,
    )
    floor_tokens: int | None = setting(
        None,
        "The least that the planner assumes a microbatch to cost, in tokens.",
        low=0,
        automatic="on a GPU, an estimate of the time to launch its layers; 0 on a CPU",
    )


@dataclass(frozen=True)
class PlanConfig:
    """The job and the GPUs that are simulated. See docs/planning.md#taskplan."""

    lengths: str | None = setting(
        None,
        "A file to plan from in place of `data.train`. Each line holds a sample's length, and "
        "optionally its count of trained tokens.",
    )
    steps: int = setting(32, "The most steps that are simulated.", low=1)
    gpus: int | None = setting(
        None,
        "If set, the possible layouts for this many GPUs are ranked. It needs `plan.memory_gb`.",
        low=1,
    )
    memory_gb: float | None = setting(
        None,
        "The memory of each GPU, in GiB. Set it together with `plan.gpus`.",
        low=0.001,
        automatic="80, and no layouts are ranked",
    )
