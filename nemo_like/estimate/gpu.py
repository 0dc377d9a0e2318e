"""The GPUs that task=plan is told of: how many train, their memory, and how fast they work.

No kernel reaches a data sheet's peak. The shares below are those that one H100 reached, and other
GPUs are taken to reach the same. docs/cost.md says where each comes from.
"""

import math
from dataclasses import dataclass

from nemo_like.config import Config
from nemo_like.config.planning import PlanConfig
from nemo_like.errors import UserError
from nemo_like.estimate.facts import Machine
from nemo_like.planning.gpus import GPUS, Gpu, find_gpu
from nemo_like.runtime.hardware import has_bf16

_ASSUMED_GPU = "H100"
_MATMUL_SHARE = 0.66
_MEMORY_SHARE = 0.85
_LINK_SHARE = 0.7  # No job has run on several GPUs, so this one is a guess.


@dataclass(frozen=True)
class Rates:
    """What one GPU achieves. The first five are in FLOPs or bytes a second."""

    matmul: float
    attention: float
    memory: float
    link: float
    network: float
    latency_s: float
    layer_s: float
    launch_s: float
    node_ranks: int | None  # The ranks on each node, or None if one node has them all.

    def between(self, span: int) -> float:
        """The bytes a second in the slowest of the groups of this many neighbouring ranks."""
        return self.around_ring(span, stride=span)  # Through one port.

    def around_ring(self, span: int, stride: int) -> float:
        """The same for a reduction among every `stride`-th of those ranks.

        Its data leaves each node once, through the ports of all its ranks on that node.
        """
        if self.node_ranks is None or self.node_ranks % span == 0:
            return self.link
        ports = max(1, math.gcd(self.node_ranks, span) // stride)
        return min(self.link, ports * self.network)


def named_gpu(plan: PlanConfig) -> Gpu:
    gpu = find_gpu(_ASSUMED_GPU if plan.gpu is None else plan.gpu)
    if gpu is None:
        names = ", ".join(sorted(known.name.lower().replace(" ", "-") for known in GPUS))
        raise UserError(
            f"plan.gpu={plan.gpu} is unknown. Use one of: {names}. For another GPU, remove "
            "plan.gpu, and give its plan.memory_gb, plan.matmul_tflops and plan.memory_gb_per_s "
            "(docs/cost.md#gpus)."
        )
    return gpu


def rates_of(config: Config) -> Rates:
    """For a resolved config. The user's own rates win over those of the named GPU."""
    plan = config.plan
    gpu = named_gpu(plan)
    peak_tflops = gpu.fp32_tflops if config.precision == "fp32" else gpu.bf16_tflops
    matmul_tflops = plan.matmul_tflops or _MATMUL_SHARE * peak_tflops
    attention_tflops = plan.attention_tflops or matmul_tflops * gpu.attention_share / _MATMUL_SHARE
    return Rates(
        matmul=1e12 * matmul_tflops,
        attention=1e12 * attention_tflops,
        memory=1e9 * (plan.memory_gb_per_s or _MEMORY_SHARE * gpu.memory_gb_per_s),
        link=1e9 * (plan.link_gb_per_s or _LINK_SHARE * gpu.link_gb_per_s),
        network=1e9 * plan.network_gb_per_s,
        latency_s=1e-6 * plan.latency_us,
        layer_s=1e-6 * plan.layer_us,
        launch_s=1e-6 * plan.launch_us,
        node_ranks=_node_ranks(config) if node_count(config) > 1 else None,
    )


def gpu_memory_gb(plan: PlanConfig) -> float:
    gpu = named_gpu(plan)
    return plan.memory_gb or gpu.memory_gb


def target_machine(config: Config) -> Machine:
    """The GPUs that train. Only with device=cpu are sizes and memory those of this machine."""
    ranks, memory_gb = _training_gpus(config), gpu_memory_gb(config.plan)
    if config.device == "cpu":
        return Machine("cpu", ranks, has_bf16("cpu"), memory_gb=None)
    return Machine("cuda", ranks, has_bf16=True, memory_gb=memory_gb)


def _training_gpus(config: Config) -> int:
    """Those of plan.gpus that the job's own servers leave."""
    plan, rollout = config.plan, config.rollout
    on_a_node = min(plan.gpus or plan.node_gpus, plan.node_gpus)
    if rollout.gpus_per_node >= on_a_node:
        raise UserError(
            f"rollout.servers={rollout.servers} with rollout.tp={rollout.tp} leaves none of a "
            f"node's {on_a_node} GPU(s) to train. Lower them, or raise plan.gpus or plan.node_gpus."
        )
    if plan.gpus is None:
        return 1
    if rollout.starts_servers and plan.gpus % on_a_node:
        raise UserError(
            f"plan.gpus={plan.gpus} does not fill nodes of plan.node_gpus={plan.node_gpus}, and "
            "each node starts the same servers. Change one of the two."
        )
    return plan.gpus - plan.gpus // on_a_node * rollout.gpus_per_node


def training_ranks(config: Config) -> int:
    assert config.parallel.dp  # A resolved config has one.
    return config.parallel.dp * config.parallel.replica_size


def node_count(config: Config) -> int:
    """The nodes that a resolved config's ranks fill, beside its own servers."""
    return math.ceil(training_ranks(config) / _node_ranks(config))


def _node_ranks(config: Config) -> int:
    return config.plan.node_gpus - config.rollout.gpus_per_node
