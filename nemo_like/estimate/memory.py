"""An estimate of `memory/peak_gb`: what one rank of each pipeline stage holds at its peak.

It counts the tensors that the engine allocates, so it has to follow when the engine changes.
docs/planning.md compares it with measurements. A `stage` here is a PP rank, with all its virtual
stages.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from nemo_like.config import Config
from nemo_like.config.algorithm import SamplingNeeds
from nemo_like.config.lora import LoraConfig
from nemo_like.config.parallel import ParallelConfig
from nemo_like.engine.cpu.matmul import REORDERED_BYTES
from nemo_like.engine.decoding.budget import cache_budget
from nemo_like.engine.decoding.sampling import sampling_bytes
from nemo_like.engine.layers.lm_head import BLOCK_ELEMENTS, KEPT_BYTES, WIDEST_BLOCK
from nemo_like.estimate.activations import Activations
from nemo_like.estimate.parameters import count_parameters
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import layers_by_rank, sums_by_stage
from nemo_like.models.teacher import frozen_layout
from nemo_like.planning.decoding import (
    PAGE_TOKENS,
    USUAL_CACHE_BYTES,
    CacheBudget,
    CacheSize,
    RolloutSize,
)
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths, Plan

GB = 2**30
_PROCESS_BYTES = 0.45 * GB  # Python and the libraries, as measured on Linux.


@dataclass(frozen=True)
class StageMemory:
    """In GB."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float
    process: float  # On a CPU, where memory/peak_gb counts the whole process.

    @property
    def total(self) -> float:
        return sum(astuple(self))


class PlannedUpdate(NamedTuple):
    """The work of one optimizer step."""

    items: BatchLengths  # Samples, or bundles of samples that share their prompt.
    plan: Plan
    sample_lengths: Sequence[int]


class _PassBytes(NamedTuple):
    activations: float  # Those that await a backward pass.
    workspace: float  # That of the layer or LM head that is running.


def bytes_per_number(precision: str) -> int:
    return 4 if precision == "fp32" else 2


def estimate_memory(
    config: Config,
    model: Architecture,
    planner: Planner,
    updates: Sequence[PlannedUpdate],
    rollouts: Sequence[RolloutSize] = (),
    teacher: Architecture | None = None,
) -> list[StageMemory]:
    """For the worst moment of these updates and rollouts, on any DP rank."""
    on_cpu = config.device == "cpu"
    bytes_by_update = [_training_bytes(config, model, planner, one, teacher) for one in updates]
    bytes_by_stage = list(zip(*bytes_by_update, strict=True))
    if config.rollout.uses_servers:  # They decode on GPUs of their own.
        rollouts = ()
    bytes_by_rollout = [_sampling_bytes(config, model, rollout) for rollout in rollouts]
    stages = []
    states = _states_gb(config, model, teacher)
    for stage, parameters in enumerate(count_parameters(config, model)):
        activations, workspace = max(bytes_by_stage[stage], key=sum)
        for of_rollout in bytes_by_rollout:  # Sampling and training take turns.
            sampling = of_rollout[stage]
            if on_cpu:
                sampling += min(4 * parameters.held, REORDERED_BYTES)
            workspace = max(workspace, sampling - activations)
        stages.append(
            StageMemory(
                *states[stage],
                activations=activations / GB,
                workspace=workspace / GB,
                process=_PROCESS_BYTES / GB if on_cpu else 0.0,
            )
        )
    return stages


def state_gb(config: Config, model: Architecture, teacher: Architecture | None = None) -> float:
    """What the fullest stage holds before any token comes. It is far quicker to find."""
    return max(map(sum, _states_gb(config, model, teacher)))


def _states_gb(
    config: Config, model: Architecture, teacher: Architecture | None
) -> list[tuple[float, float, float]]:
    """For each stage, the weights of all models, the gradients and the optimizer's state."""
    copies = 2 if config.has_reference_model else 1
    of_teacher = [0.0] * config.parallel.pp
    if teacher is not None:
        of_teacher = _teacher_parameters(config, model, teacher)
    states = []
    for counts, frozen in zip(count_parameters(config, model), of_teacher, strict=True):
        weights = bytes_per_number(config.precision) * (copies * counts.held + frozen)
        optimizer = _optimizer_bytes_per_parameter(config) * counts.optimized
        states.append((weights / GB, 4 * counts.trained / GB, optimizer / GB))
    return states


def _teacher_parameters(
    config: Config, student: Architecture, teacher: Architecture
) -> list[float]:
    frozen = replace(config, parallel=frozen_layout(config.parallel, teacher), lora=LoraConfig())
    held = [counts.held for counts in count_parameters(frozen, teacher)]
    if config.parallel.tp > 1 and teacher.vocab != student.vocab:  # Its head is then cut again.
        held[-1] += teacher.hidden * student.vocab / config.parallel.tp
    return held


def _optimizer_bytes_per_parameter(config: Config) -> int:
    if config.optim.offload and config.device == "cuda":
        return 0
    if config.precision == "fp32":
        return 8  # Adam's two moments.
    return 12  # The master weight too.


def _training_bytes(
    config: Config,
    model: Architecture,
    planner: Planner,
    update: PlannedUpdate,
    teacher: Architecture | None,
) -> list[_PassBytes]:
    """One entry for each stage."""
    parallel = config.parallel
    size = bytes_per_number(config.precision)
    has_flash = config.device == "cuda" and config.precision != "fp32"
    all_tokens = sum(update.items.lengths)
    activations = Activations(model, parallel, size, has_flash, update.sample_lengths, all_tokens)
    saved = model.for_each_layer(activations.saved_bytes)
    scores = model.for_each_layer(activations.score_bytes)
    kept = saved
    running_share = 0.5  # The gradients inside the running layer.
    if config.trainer.recompute:
        kept = [activations.input_bytes] * model.layers
        running_share += 1

    assert parallel.stage_layers
    waiting, tokens, targets = _peaks(planner, update, sums_by_stage(kept, parallel.stage_layers))
    running_tokens = running_share * tokens / parallel.cp
    in_teacher = 0.0
    if teacher is not None:  # It runs first and keeps nothing, so one of its layers is its peak.
        of_teacher = replace(activations, model=teacher)
        in_teacher = max(teacher.for_each_layer(of_teacher.saved_bytes)) * tokens / parallel.cp
        in_teacher += max(teacher.for_each_layer(of_teacher.score_bytes))
    stages = []
    for stage, layers in enumerate(layers_by_rank(parallel)):
        held = waiting[stage] / parallel.cp
        workspace = max(running_tokens * saved[index] + scores[index] for index in layers)
        if stage == parallel.pp - 1:
            workspace = max(
                workspace, _lm_head_bytes(config, model, targets / parallel.cp, teacher)
            )
            if teacher is not None:
                held += size * teacher.hidden * _taught_targets(config, update, targets)
        stages.append(_PassBytes(held, max(workspace, in_teacher - held)))
    return stages


def _taught_targets(config: Config, update: PlannedUpdate, in_microbatch: int) -> float:
    """The targets whose teacher states a rank holds at once. A GPU leaves the rest on its host."""
    targets: float = in_microbatch
    if config.device == "cpu":
        targets = max(targets, sum(update.items.targets) / len(update.plan))
    return targets / config.parallel.cp


def _peaks(
    planner: Planner, update: PlannedUpdate, kept_per_token: list[float]
) -> tuple[list[float], int, int]:
    """The most bytes that await a backward pass on each stage, on all its CP ranks together.

    Then the most tokens, and the most targets, of any microbatch.
    """
    work = planner.workload(*update.items)
    waiting = [0.0] * planner.pipeline.pp
    most_tokens = most_targets = 0
    for microbatches in update.plan:
        tokens = list(map(work.tokens, microbatches))
        waiting = list(map(max, waiting, planner.pipeline.peak_activations(tokens, kept_per_token)))
        most_tokens = max(most_tokens, *tokens)
        for members in microbatches:
            most_targets = max(most_targets, sum(update.items.targets[index] for index in members))
    return waiting, most_tokens, most_targets


def _lm_head_bytes(
    config: Config, model: Architecture, targets: float, teacher: Architecture | None
) -> float:
    size = bytes_per_number(config.precision)
    logits = targets * model.vocab / config.parallel.tp
    block = min(logits, targets * WIDEST_BLOCK, BLOCK_ELEMENTS[config.device])
    hidden_bytes = (4 + 3 * size) * targets * model.hidden
    if teacher is not None:  # It has a block of each model's logits, and keeps none.
        return hidden_bytes + (12 + 3 * size) * block
    return hidden_bytes + (4 + 2 * size) * block + min(size * logits, KEPT_BYTES)


def _sampling_bytes(config: Config, model: Architecture, rollout: RolloutSize) -> list[float]:
    """For each stage, the bytes of the KV caches and of the largest piece of work beside them."""
    sampling = config.algorithm.needs.sampling
    assert sampling and config.packing.max_tokens
    parallel = config.parallel
    size = bytes_per_number(config.precision)
    budget = cache_budget(planned_cache_bytes(sampling), model, parallel, size)
    caches = _cache_sizes(config, rollout, budget)

    fullest = caches[0]
    prompt = rollout.longest_prompt
    cached_tokens = fullest.pages * PAGE_TOKENS
    prompts = math.ceil(fullest.rows / rollout.group)
    prefill_tokens = min(prompts * prompt, cached_tokens, config.packing.max_tokens)
    whole_tokens = ParallelConfig(tp=parallel.tp, sp=False)
    prefill = Activations(model, whole_tokens, size, True, [prompt], prompt)
    prefill_bytes = max(model.for_each_layer(prefill.saved_bytes)) * prefill_tokens
    stages = []
    for stage, cost in enumerate(budget.rank_costs):
        work = prefill_bytes
        if config.device == "cpu" or config.precision == "fp32":
            # The portable kernel holds four fp32 copies of a layer's scores, and one of its keys.
            row_tokens = fullest.row_pages * PAGE_TOKENS
            scores = 16 * fullest.rows * model.heads / parallel.tp * row_tokens
            work = max(work, scores + cached_tokens * cost.token * parallel.pp / model.layers / 2)
        if stage == parallel.pp - 1:
            work = max(work, sampling_bytes(fullest.rows, model.vocab, sampling.sorts_vocabulary))
        stages.append(work + sum(cache.bytes_at(cost) for cache in caches))
    return stages


def planned_cache_bytes(sampling: SamplingNeeds) -> int:
    """Without a budget of its own, a GPU's cache takes more than this only where there is room."""
    return USUAL_CACHE_BYTES if sampling.kv_cache_bytes is None else sampling.kv_cache_bytes


def _cache_sizes(config: Config, rollout: RolloutSize, budget: CacheBudget) -> list[CacheSize]:
    """As the sampler sizes them: pp caches, among which a replica's prompts are dealt out."""
    sampling = config.algorithm.needs.sampling
    parallel = config.parallel
    assert sampling and parallel.dp
    replica_prompts = math.ceil(rollout.prompts / (parallel.dp * parallel.cp))
    sizes = []
    for number in range(parallel.pp):
        lengths = [rollout.longest_prompt] * len(range(number, replica_prompts, parallel.pp))
        sizes.append(budget.fit(lengths, rollout.group, sampling.longest_completion))
    return sizes
