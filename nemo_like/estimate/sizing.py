"""Choosing the microbatch size and recomputation, so that users need not find them by trial.

The choice is the fastest one whose worst case is estimated to fit in the GPU's memory.
"""

from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.errors import UserError
from nemo_like.estimate.memory import (
    GB,
    PlannedUpdate,
    estimate_memory,
    planned_cache_bytes,
    state_gb,
)
from nemo_like.estimate.planner_setup import (
    keeps_groups_together,
    make_planner,
    shares_prefixes,
    with_planner_defaults,
)
from nemo_like.estimate.worst_case import AMPLE_TOKENS, WorstCase, largest_microbatches
from nemo_like.models.architecture import Architecture
from nemo_like.planning.packing import index_microbatches, round_up
from nemo_like.planning.workload import BatchLengths

_USUAL_ROW_TOKENS = 2048
_USABLE = 0.8  # The rest is for CUDA, NCCL, fragmentation and the error of the estimate.


def choose_sizes(
    config: Config,
    model: Architecture,
    worst_case: WorstCase,
    memory_gb: float | None,
    teacher: Architecture | None = None,
) -> Config:
    """The config with packing.max_tokens and trainer.recompute. `memory_gb` is None on a CPU.

    Recomputation costs a third more time, so every smaller microbatch is tried before it. If
    nothing is estimated to fit, the choice is the one that needs least.
    """
    sizes = _candidate_sizes(config, model, worst_case, memory_gb)
    recomputations = [False, True]
    if config.trainer.recompute is not None:
        recomputations = [config.trainer.recompute]
    if memory_gb and state_gb(config, model, teacher) > _USABLE * memory_gb:
        sizes, recomputations = sizes[-1:], recomputations[-1:]  # No size would fit.
    for recompute in recomputations:
        for size in sizes:
            candidate = with_settings(
                config, {"packing.max_tokens": size, "trainer.recompute": recompute}
            )
            if memory_gb is None:
                return candidate
            if _peak_gb(candidate, model, worst_case, teacher) <= _USABLE * memory_gb:
                return candidate
    return candidate


def _candidate_sizes(
    config: Config, model: Architecture, worst_case: WorstCase, memory_gb: float | None
) -> list[int]:
    """The values of packing.max_tokens to try, the largest first."""
    if config.packing.max_tokens:
        return [config.packing.max_tokens]
    least = least_max_tokens(config, worst_case.longest)
    if worst_case.largest_pair:
        least = _room_for_data(config, worst_case)
    usual = max(least, _room_for_short_rows(config, model))
    if not memory_gb or config.packing.rows:
        return [usual]
    sizes = {usual, least}
    next_power_of_two = 2 ** (worst_case.tokens_per_rank(config) - 1).bit_length()
    size = min(AMPLE_TOKENS * config.parallel.cp, next_power_of_two)
    while size > least:
        sizes.add(size)
        size //= 2
    return sorted(sizes, reverse=True)


def least_max_tokens(config: Config, longest: int) -> int:
    """The smallest default of packing.max_tokens: room for the longest samples that are allowed."""
    return _room_for(config, max(config.data.max_length or 0, longest))


def longest_sample(config: Config, model: Architecture) -> int:
    """The most tokens that a resolved config allows in one sample."""
    assert config.packing.max_tokens
    room = config.packing.max_tokens // _least_samples(config)
    room -= room % config.parallel.pad_multiple
    return min(room, config.data.max_length or model.context)


def _room_for(config: Config, length: int) -> int:
    """The tokens of the smallest microbatch that can be made of samples of this length."""
    return _least_samples(config) * round_up(length, config.parallel.pad_multiple)


def _room_for_data(config: Config, worst_case: WorstCase) -> int:
    """The tokens of the smallest microbatch that holds any row. A pair may hold its prompt once."""
    room = _room_for(config, worst_case.longest)
    if not (worst_case.largest_pair and shares_prefixes(config)):
        return room
    multiple = config.parallel.pad_multiple
    padded = worst_case.largest_pair + 3 * (multiple - 1)  # The prompt and each reply are padded.
    return min(room, padded - padded % multiple)


def _least_samples(config: Config) -> int:
    """The number of samples that a microbatch must be able to hold."""
    return max(config.packing.rows or 1, config.algorithm.needs.together)


def _room_for_short_rows(config: Config, model: Architecture) -> int:
    """Without data.max_length, data that has only short rows still gets sizeable microbatches."""
    if config.data.max_length is not None:
        return 0
    length = min(model.context, _USUAL_ROW_TOKENS + config.algorithm.needs.new_tokens)
    return (config.packing.rows or 1) * round_up(length, config.parallel.pad_multiple)


def _peak_gb(
    config: Config, model: Architecture, worst_case: WorstCase, teacher: Architecture | None
) -> float:
    planner = make_planner(with_planner_defaults(config, model), model)
    lengths, microbatches = index_microbatches(largest_microbatches(config, worst_case))
    samples = lengths
    if model.has_mixers:  # They run a shared prompt again for each of its samples.
        samples = lengths + _repeated_prompts(config, worst_case, sum(lengths))
    update = PlannedUpdate(BatchLengths(lengths, lengths), [microbatches], samples)
    stages = estimate_memory(config, model, planner, [update], worst_case.rollouts, teacher)
    return max(stage.total for stage in stages)


def _repeated_prompts(config: Config, worst_case: WorstCase, tokens: int) -> list[int]:
    """The most that sharing can save in this many tokens, which is when completions are short."""
    needs = config.algorithm.needs
    sharers = needs.together if config.packing.share_prompts else 1
    if needs.sampling and keeps_groups_together(config):
        sharers = needs.sampling.group_size
    prompts = []
    for prompt in worst_case.update_rows[:: config.parallel.dp]:
        if prompt <= tokens:
            prompts.append(prompt)
            tokens -= prompt
    return prompts * (sharers - 1)


def check_max_tokens(config: Config, worst_case: WorstCase) -> None:
    """Refuse a given packing.max_tokens that the longest samples would not fit in."""
    max_tokens = config.packing.max_tokens
    longest = worst_case.longest
    needed = _room_for_data(config, worst_case)
    if max_tokens is None or needed <= max_tokens:
        return
    samples = _least_samples(config)
    contents = f"a sample of {longest} tokens, the longest there can be"
    if needed < _room_for(config, longest):
        contents = f"the largest pair, of {worst_case.largest_pair} tokens with its prompt once"
    elif samples > 1 and config.packing.rows:
        contents = f"packing.rows={samples} samples of {longest} tokens, the longest there can be"
    elif samples > 1:
        contents = (
            f"{samples} samples of {longest} tokens, the longest there can be, and this algorithm "
            "needs that many in one microbatch"
        )
    cure = f"Use packing.max_tokens={needed} or more"
    multiple = config.parallel.pad_multiple
    fitting_length = max_tokens // samples // multiple * multiple
    if fitting_length > 1 + config.algorithm.needs.new_tokens:
        cure += f", or data.max_length={fitting_length}"
    raise UserError(f"packing.max_tokens={max_tokens} cannot hold {contents}. {cure}.")


def memory_advice(config: Config, model: Architecture, worst_case: WorstCase) -> str:
    """The settings that would lower this job's peak, the cheapest first."""
    other_cures = f"a data.max_length below the longest sample's {worst_case.longest:,} tokens"
    sampling = config.algorithm.needs.sampling
    if sampling and sampling.max_new_tokens:
        other_cures += f", a lower {sampling.max_new_tokens_key}"
    if not config.lora.rank:
        other_cures += " or lora.rank=16"
    advice = (
        "These save memory and leave the result as it is, but for rounding: "
        f"{'; '.join(_harmless_cures(config, model, worst_case))}. Otherwise try {other_cures}."
    )
    if config.task != "plan":
        advice += " task=plan estimates the memory."
    return advice


def _harmless_cures(config: Config, model: Architecture, worst_case: WorstCase) -> list[str]:
    assert config.packing.max_tokens
    needs = config.algorithm.needs
    cures = []
    least = _room_for_data(config, worst_case)
    tokens = min(config.packing.max_tokens, worst_case.tokens_per_rank(config))
    if tokens > least:
        cures.append(f"packing.max_tokens={max(least, tokens // 2)}")
    if config.packing.rows and config.packing.rows > needs.together:
        cures.append(f"packing.rows={max(needs.together, config.packing.rows // 2)}")
    if not config.trainer.recompute:
        cures.append("trainer.recompute=true")
    if config.rollout.uses_servers:
        cures.append(f"rollout.bucket_gb={config.rollout.bucket_gb / 2:g}")
    elif needs.sampling and needs.sampling.kv_cache_gb_key:
        half_gb = planned_cache_bytes(needs.sampling) / GB / 2
        cures.append(f"{needs.sampling.kv_cache_gb_key}={half_gb:g}")
    if not (config.optim.offload or config.lora.rank):
        cures.append("optim.offload=true")
    if model.pipeline_obstacle:
        cures.append("more GPUs with a larger parallel.tp or parallel.cp")
    else:
        cures.append("more GPUs with a larger parallel.tp, parallel.pp or parallel.cp")
    return cures
