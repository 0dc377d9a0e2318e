"""An estimate of the tensors that one rank of each pipeline stage holds at its peak."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_like.config import Config, GrpoConfig
from nemo_like.engine.cpu_matmul import REORDERED_BYTES
from nemo_like.engine.lm_head import BLOCK_ELEMENTS, KEPT_BYTES, WIDEST_BLOCK
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.families import Architecture
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import Plan, Step

GB = 2**30


@dataclass(frozen=True)
class StageMemory:
    """In GB."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace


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
    steps: Sequence[Step],
    plans: Sequence[Plan],
) -> list[StageMemory]:
    """For the worst moment of these plans, on any DP rank."""
    parallel, size = config.parallel, 4 if config.precision == "fp32" else 2
    alive, largest = _tokens_alive(planner, steps, plans)
    tokens = largest / parallel.cp
    shared = parallel.tp if parallel.sequence_parallel else 1
    layer = _saved_by_layer(model, parallel.tp, parallel.cp, shared)
    kept = model.hidden / shared if config.trainer.recompute else layer
    grpo = config.algorithm if isinstance(config.algorithm, GrpoConfig) else None
    offloads = config.optim.offload and config.device == "cuda"
    stages = []
    for device in range(parallel.pp):
        parameters = stage_parameters(config, model, device)
        activations = size * kept * alive[device] / parallel.cp
        # The gradients inside the layer that is running, and its activations if it is recomputed.
        workspace = size * tokens * layer * (1.5 if config.trainer.recompute else 0.5)
        if device == parallel.pp - 1:
            logits = tokens * model.vocab / parallel.tp
            block = min(logits, tokens * WIDEST_BLOCK, BLOCK_ELEMENTS[config.device])
            head = (4 + 3 * size) * tokens * model.hidden
            head += (4 + 2 * size) * block
            head += min(size * logits, KEPT_BYTES)
            workspace = max(workspace, head)
        if grpo:  # Generation and training take turns.
            decoding = _cache(config, grpo, model, steps, device)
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
        )
        stages.append(StageMemory(*(amount / GB for amount in amounts)))
    return stages


def _saved_by_layer(model: Architecture, tp: int, cp: int, shared: int) -> float:
    """The numbers that one layer keeps for its backward pass, for each token."""
    queries, keys = model.heads * model.head_dim, max(model.kv_heads, tp) * model.head_dim
    gathered = cp + 0.5 if cp > 1 else 1  # A rank's two chunks see this many keys for each token.
    attention = 2 * queries + 2 * keys * gathered + model.qk_norm * (queries + 2 * keys)
    mlp = model.experts_per_token * (3 * model.ffn + (2 * model.hidden if model.experts else 0))
    return 4 * model.hidden / shared + (attention + mlp) / tp  # Two norms' inputs and outputs.


def _cache(
    config: Config, grpo: GrpoConfig, model: Architecture, steps: Sequence[Step], device: int
) -> float:
    parallel = config.parallel
    assert parallel.stage_layers and parallel.dp
    layers = sum(parallel.stage_layers[device :: parallel.pp])
    width = 2 * max(1, model.kv_heads // parallel.tp) * model.head_dim
    tokens = max(sum(step.lengths) for step in steps) / parallel.dp
    size = 4 if config.precision == "fp32" else 2
    return min(grpo.kv_cache_gb * GB, size * width * layers * tokens)


def _tokens_alive(
    planner: Planner, steps: Sequence[Step], plans: Sequence[Plan]
) -> tuple[list[int], int]:
    """Each device's peak of tokens x layers that await a backward pass; the largest microbatch."""
    pipeline = planner.pipeline
    peaks, largest = [0] * pipeline.pp, 0
    for step, plan in zip(steps, plans, strict=True):
        work = planner.workload(*step)
        for rank in plan:
            tokens, alive = list(map(work.tokens, rank)), [0] * pipeline.pp
            largest = max(largest, *tokens)
            for item in pipeline.timeline(list(map(work.durations, rank))):
                amount = tokens[item.microbatch] * pipeline.stage_layers[item.stage]
                alive[item.device] += -amount if item.backward else amount
                peaks[item.device] = max(peaks[item.device], alive[item.device])
    return peaks, largest
