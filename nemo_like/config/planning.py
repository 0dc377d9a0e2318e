"""The `partition` and `plan` keys: how samples are planned onto ranks, in a run or beforehand."""

from dataclasses import dataclass

from nemo_like.config.fields import setting

_OF_THE_GPU = "that of `plan.gpu`"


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
    """The job and the GPUs to simulate. See docs/planning.md#taskplan and docs/cost.md."""

    lengths: str | None = setting(
        None,
        "A file to plan from in place of `data.train`. Each line holds a sample's length, and "
        "optionally its count of trained tokens.",
    )
    steps: int = setting(32, "The most steps that are simulated.", low=1)
    completion_tokens: int | None = setting(
        None,
        "The mean length that you expect of a completion, as `rollout/length_mean` logs it. It "
        "changes the times, and not the memory.",
        low=1,
        automatic="every completion is as long as it may be",
    )
    completion_spread: float = setting(
        0.7,
        "How much completions' lengths differ around `plan.completion_tokens`: the standard "
        "deviation of their logarithms.",
        low=0,
        high=3,
    )
    gpu: str | None = setting(
        None,
        "The name of the GPU, such as `h100` or `a100-40gb` (docs/cost.md#gpus).",
        automatic="`h100`",
    )
    gpus: int | None = setting(
        None,
        "The job's GPUs, with those of the servers that it starts. If set, the possible layouts "
        "are ranked, and so are the ways to divide the GPUs between training and servers.",
        low=1,
    )
    node_gpus: int = setting(8, "The number of GPUs in a node.", low=1)
    memory_gb: float | None = setting(
        None, "The memory of each GPU, in GiB.", low=0.001, automatic=_OF_THE_GPU
    )
    matmul_tflops: float | None = setting(
        None,
        "The TFLOP/s that a GPU reaches in large matmuls. Like the rates below, it is what you "
        "would measure, and not the peak.",
        low=1e-6,
        automatic=_OF_THE_GPU,
    )
    attention_tflops: float | None = setting(
        None,
        "The TFLOP/s that it reaches in causal attention, forward and backward.",
        low=1e-6,
        automatic="in proportion to `plan.matmul_tflops`, as on `plan.gpu`",
    )
    memory_gb_per_s: float | None = setting(
        None, "The GB/s at which it reads and writes its memory.", low=1e-6, automatic=_OF_THE_GPU
    )
    link_gb_per_s: float | None = setting(
        None, "The GB/s that it sends to its node's other GPUs.", low=1e-6, automatic=_OF_THE_GPU
    )
    network_gb_per_s: float = setting(
        40.0, "The GB/s that each GPU sends to other nodes.", low=1e-6
    )
    latency_us: float = setting(
        15.0, "The microseconds that the smallest exchange between GPUs takes.", low=0
    )
    layer_us: float = setting(
        70.0,
        "The microseconds that a GPU spends on the small kernels of one layer's forward pass, "
        "however few its tokens.",
        low=0,
    )
    launch_us: float = setting(
        400.0,
        "The microseconds that the host takes to launch one layer's forward pass, without CUDA "
        "graphs.",
        low=0,
    )
