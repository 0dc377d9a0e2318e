"""An estimate of `memory/peak_gb`: what one rank of each pipeline stage holds at its peak."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

from nemo_like.config import Config
from nemo_like.engine.cpu.matmul import REORDERED_BYTES
from nemo_like.engine.decoding.sampling import ROWS_SAMPLED_AT_ONCE
from nemo_like.engine.layers.attention.portable import MOST_KEYS_KEPT
from nemo_like.engine.layers.attention.sequences import QUERY_BLOCK
from nemo_like.engine.layers.lm_head import BLOCK_ELEMENTS, KEPT_BYTES, WIDEST_BLOCK
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.families import Architecture
from nemo_like.planning.decoding import RolloutSize, fit_cache, tokens_per_cache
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


class Update(NamedTuple):
    """The work of one optimizer step."""

    items: BatchLengths  # Samples, or bundles of samples that share their prompt.
    plan: Plan
    sample_lengths: Sequence[int]


@dataclass(frozen=True)
class Parameters:
    """The counts on one rank."""

    held: float
    trained: float
    owned: float  # Its shard of the trained ones, in the distributed optimizer.


def stage_parameters(config: Config, model: Architecture, device: int) -> Parameters:
    parallel = config.parallel
    assert parallel.stage_layers and parallel.dp
    layers, replicas = sum(parallel.stage_layers[device :: parallel.pp]), parallel.dp * parallel.cp
    sizes = {name: math.prod(shape) for name, shape in model.layer_shapes().items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    tables = (device == 0) + (device == parallel.pp - 1) - (model.tied and parallel.pp == 1)
    dense = (layers * (sum(sizes.values()) - experts) + tables * model.vocab * model.hidden) / (
        parallel.tp
    )
    held = dense + layers * experts / parallel.ep
    if config.lora.rank:
        adapters = sum(map(math.prod, adapter_shapes(model, config.lora).values()))
        trained = adapters * layers / model.layers
        return Parameters(held + trained, trained, trained / replicas)
    return Parameters(held, held, (dense + layers * experts / parallel.tp) / replicas)


def estimate_memory(
    config: Config,
    model: Architecture,
    planner: Planner,
    updates: Sequence[Update],
    rollouts: Sequence[RolloutSize] = (),
) -> list[StageMemory]:
    """For the worst moment of these updates and rollouts, on any DP rank."""
    size, offloads = _number_bytes(config), config.optim.offload and config.device == "cuda"
    training = [_training(config, model, planner, update) for update in updates]
    stages = []
    for device, passes in enumerate(zip(*training, strict=True)):
        parameters = stage_parameters(config, model, device)
        activations, workspace = max(passes, key=sum)
        for rollout in rollouts:  # Generation and training take turns.
            decoding = _decoding(config, model, rollout, device)
            if config.device == "cpu":
                decoding += min(4 * parameters.held, REORDERED_BYTES)
            workspace = max(workspace, decoding - activations)
        masters = 4 if size == 2 else 0
        amounts = (
            size * parameters.held * (1 + config.has_reference_model),
            4 * parameters.trained,
            0 if offloads else (8 + masters) * parameters.owned,
            activations,
            workspace,
            _PROCESS_BYTES if config.device == "cpu" else 0,
        )
        stages.append(StageMemory(*(amount / GB for amount in amounts)))
    return stages


def _number_bytes(config: Config) -> int:
    return 4 if config.precision == "fp32" else 2


def _training(
    config: Config, model: Architecture, planner: Planner, update: Update
) -> list[tuple[float, float]]:
    """Each device's bytes that await a backward pass, and those of the running layer or head."""
    parallel, size = config.parallel, _number_bytes(config)
    alive, tokens, targets = _peak_tokens(planner, update)
    shared = parallel.tp if parallel.sequence_parallel else 1
    layer, scores = _saved_by_layer(model, parallel.tp, parallel.cp, shared), 0.0
    if config.device == "cpu" or size == 4:  # Attention is the portable kernel, and not flash.
        heads, lengths = model.heads / parallel.tp, update.sample_lengths
        layer += heads * sum(map(_kept_weights, lengths)) / sum(lengths)
        scores = 12 * heads * min(QUERY_BLOCK, max(lengths)) * max(lengths)
    kept = model.hidden / shared if config.trainer.recompute else layer
    # The gradients inside the layer that is running, and its activations if it is recomputed.
    running = size * tokens / parallel.cp * layer * (1.5 if config.trainer.recompute else 0.5)
    workspaces = [running + scores] * parallel.pp
    workspaces[-1] = max(workspaces[-1], _head(config, model, targets / parallel.cp))
    activations = [size * kept * amount / parallel.cp for amount in alive]
    return list(zip(activations, workspaces, strict=True))


def _kept_weights(length: int) -> int:
    """The attention weights of one head that the portable kernel keeps for a sample."""
    ends = range(length % QUERY_BLOCK, min(length, MOST_KEYS_KEPT) + 1, QUERY_BLOCK)
    return sum(min(end, QUERY_BLOCK) * end for end in ends)


def _head(config: Config, model: Architecture, targets: float) -> float:
    size, logits = _number_bytes(config), targets * model.vocab / config.parallel.tp
    block = min(logits, targets * WIDEST_BLOCK, BLOCK_ELEMENTS[config.device])
    hidden = (4 + 3 * size) * targets * model.hidden
    return hidden + (4 + 2 * size) * block + min(size * logits, KEPT_BYTES)


def _saved_by_layer(model: Architecture, tp: int, cp: int, shared: int) -> float:
    """The numbers that one layer keeps for its backward pass, for each token."""
    queries, keys = model.heads * model.head_dim, max(model.kv_heads, tp) * model.head_dim
    gathered = cp + 0.5 if cp > 1 else 1  # A rank's two chunks see this many keys for each token.
    attention = 2 * queries + 2 * keys * gathered + model.qk_norm * (queries + 2 * keys)
    mlp = model.experts_per_token * (3 * model.ffn + (2 * model.hidden if model.experts else 0))
    return 4 * model.hidden / shared + (attention + mlp) / tp  # Two norms' inputs and outputs.


def _decoding(config: Config, model: Architecture, rollout: RolloutSize, device: int) -> float:
    """The bytes of the KV cache, as the sampler sizes it, and of the largest step beside it."""
    sampling_needs, parallel, size = (
        config.algorithm.needs.sampling,
        config.parallel,
        _number_bytes(config),
    )
    assert sampling_needs and config.packing.max_tokens
    assert parallel.stage_layers and parallel.dp
    width = max(1, model.kv_heads // parallel.tp) * model.head_dim
    limit, pp = sampling_needs.kv_cache_bytes, parallel.pp
    room = tokens_per_cache(limit, 2 * width * size, parallel.stage_layers, pp)
    share, lanes = -(-rollout.prompts // (parallel.dp * parallel.cp)), []
    for lane in range(pp):
        own = rollout._replace(prompts=len(range(lane, share, pp)))
        lanes.append(fit_cache(own, sampling_needs.max_new_tokens, room))
    layers = sum(parallel.stage_layers[device::pp])
    cache = 2 * width * size * layers * sum(lane.tokens for lane in lanes)

    fullest = lanes[0]
    rows, prompt_tokens = fullest.prompts * fullest.group, fullest.prompts * fullest.prompt_tokens
    layer = _saved_by_layer(model, parallel.tp, 1, 1)
    prefill = size * layer * min(prompt_tokens, config.packing.max_tokens)
    # Four fp32 copies of one layer's scores are alive at once.
    scores = 16 * rows * model.heads / parallel.tp * (fullest.prompt_tokens + fullest.new_tokens)
    sampling = 0
    if device == pp - 1:  # Three fp32 tables and two fp64 ones, and top-p's sorted one.
        logit_bytes = 40 if sampling_needs.sorts_vocabulary else 28
        sampling = logit_bytes * min(rows, ROWS_SAMPLED_AT_ONCE) * model.vocab
    return cache + max(prefill, scores, sampling)


def _peak_tokens(planner: Planner, update: Update) -> tuple[list[int], int, int]:
    """Each device's tokens x layers that await a backward pass; a microbatch's tokens; targets."""
    pipeline, work = planner.pipeline, planner.workload(*update.items)
    peaks, most_tokens, most_targets = [0] * pipeline.pp, 0, 0
    for rank in update.plan:
        tokens = list(map(work.tokens, rank))
        peaks = list(map(max, peaks, pipeline.peak_activations(tokens)))
        most_tokens = max(most_tokens, *tokens)
        for members in rank:
            most_targets = max(most_targets, sum(update.items.targets[index] for index in members))
    return peaks, most_tokens, most_targets
