"""What the times of task=plan take for granted, in sentences that name the keys to change."""

from nemo_like.config import Config
from nemo_like.config.planning import PlanConfig
from nemo_like.estimate.decoders import decoders_of
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import gpu_memory_gb, named_gpu, rates_of


def gpu_name(plan: PlanConfig) -> str:
    if plan.gpu is None and plan.matmul_tflops:
        return "your device"
    return named_gpu(plan).name


def assumptions(config: Config, facts: Facts) -> list[str]:
    plan, rates = config.plan, rates_of(config)
    sentences = []
    if plan.gpu is None:
        sentences.append(
            f"plan.gpu is not set, so every rate that you have not given is that of the "
            f"{named_gpu(plan).name}."
        )
    sentences += [
        f"Each GPU has {gpu_memory_gb(plan):g} GB of memory (plan.memory_gb).",
        f"In {config.precision}, each GPU reaches {rates.matmul / 1e12:.4g} TFLOP/s in matmuls and "
        f"{rates.attention / 1e12:.4g} in attention, and {rates.memory / 1e9:,.4g} GB/s in its "
        "memory (plan.matmul_tflops, plan.attention_tflops, plan.memory_gb_per_s).",
        f"A layer's forward pass takes {plan.layer_us:.4g} microseconds beside that, and at least "
        f"{plan.launch_us:.4g} without CUDA graphs (plan.layer_us, plan.launch_us).",
        f"A GPU sends {rates.link / 1e9:.4g} GB/s within a node of {plan.node_gpus}, and "
        f"{plan.network_gb_per_s:.4g} GB/s between nodes, and computes nothing meanwhile "
        "(plan.link_gb_per_s, plan.node_gpus, plan.network_gb_per_s).",
    ]
    if facts.model.experts:
        sentences.append("The routers load all experts evenly.")
    if config.algorithm.needs.sampling:
        sentences += _about_sampling(config, facts)
    sentences.append("Starting, validating and saving take no time.")
    return sentences


def _about_sampling(config: Config, facts: Facts) -> list[str]:
    plan = config.plan
    lengths = (
        "Every completion is as long as it may be, which is the worst case. Set "
        "plan.completion_tokens to the mean length that you expect."
    )
    if plan.completion_tokens:
        lengths = (
            f"Completions have {plan.completion_tokens:,} tokens on average, in a log-normal "
            f"distribution with a spread of {plan.completion_spread:g} (plan.completion_tokens, "
            "plan.completion_spread). The memory is that of the longest allowed."
        )
    sentences = [lengths, "Every completion is trained on. Rewards and tools take no time."]
    sampling = config.algorithm.needs.sampling
    if sampling and sampling.calls != 1:
        sentences.append(
            "A step samples once. This algorithm may sample again, as it does with "
            "algorithm.resample_rounds, and each round can take as long as the first."
        )
    if config.rollout.uses_servers or plan.gpus:
        sentences.append("A server's kernels are as fast as those of the built-in sampler.")
    if config.rollout.urls:
        tp = decoders_of(config, facts).parallel.tp
        sentences.append(f"Each server of rollout.urls has {tp} such GPU(s), on another node.")
    return sentences
