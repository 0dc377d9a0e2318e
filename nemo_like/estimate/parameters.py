"""How many parameters one rank of each pipeline stage holds, trains and optimizes.

TP splits the token tables and most linear layers, and EP the experts. Of transformers' layers,
every TP rank holds whole whatever the model's plan leaves out.
"""

import math
from dataclasses import dataclass
from functools import partial

from nemo_like.config import Config
from nemo_like.config.parallel import ParallelConfig
from nemo_like.models.adapters import (
    adapted_linears,
    adapted_stacks,
    adapted_tables,
    padded_rank,
    table_shapes,
    trained_tokens,
)
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import sums_by_rank
from nemo_like.models.structure import LayerStructure, TransformersArchitecture


@dataclass(frozen=True)
class ParameterCounts:
    """On one rank."""

    held: float
    trained: float
    optimized: float  # Its shard of the trained ones, in the distributed optimizer.


def count_parameters(config: Config, model: Architecture) -> list[ParameterCounts]:
    """For each PP rank."""
    parallel = config.parallel
    assert parallel.dp
    by_layer = model.for_each_layer(partial(_in_layer, model, parallel.tp))
    dense_by_layer, experts_by_layer = zip(*by_layer, strict=True)
    dense = sums_by_rank(dense_by_layer, parallel)
    experts = sums_by_rank(experts_by_layer, parallel)
    before_layers, after_layers = _outside_layers(model, parallel)
    dense[0] += before_layers
    dense[-1] += after_layers
    trained_dense, trained_experts = dense, experts
    if config.lora.rank:
        trained_dense, trained_experts = _adapters(config, model)

    replicas = parallel.dp * parallel.cp
    counts = []
    for rank in range(parallel.pp):
        held = dense[rank] + experts[rank] / parallel.ep
        trained = trained_dense[rank] + trained_experts[rank] / parallel.ep
        if config.lora.rank:
            held += trained
        # The TP ranks share the experts' state too.
        optimized = (trained_dense[rank] + trained_experts[rank] / parallel.tp) / replicas
        counts.append(ParameterCounts(held, trained, optimized))
    return counts


def _in_layer(model: Architecture, tp: int, index: int) -> tuple[float, int]:
    """A TP rank's share of the dense parameters, and all those of the experts."""
    layer = model.layer_sizes(index)
    sizes = {name: math.prod(shape) for name, shape in layer.shapes.items()}
    if not isinstance(layer, LayerStructure):
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        return (sum(sizes.values()) - experts) / tp, experts
    splits = layer.splits(tp)
    dense, experts = 0.0, 0
    for name, size in sizes.items():
        if layer.is_expert_weight(name):
            experts += size
        elif name.rpartition(".")[0] in splits:
            dense += size / tp
        else:
            dense += size
    return dense, experts


def _outside_layers(model: Architecture, parallel: ParallelConfig) -> tuple[float, float]:
    """What a TP rank of the first stage holds before its layers, and of the last after them."""
    before = after = 0.0
    if isinstance(model, TransformersArchitecture):
        head = math.prod(model.head_shape) / parallel.tp
        for name, shape in model.outer_shapes.items():
            size: float = math.prod(shape)
            if name.removesuffix(".weight") in model.outline.token_tables:
                size /= parallel.tp
            if name in model.outline.first_stage_weights:
                before += size
            else:
                after += size
    else:
        before = head = model.vocab * model.hidden / parallel.tp
    if parallel.pp > 1 or not model.tied:
        after += head
    return before, after


def _adapters(config: Config, model: Architecture) -> tuple[list[float], list[float]]:
    """For each PP rank: what a TP rank holds of the dense adapters, and all the experts'."""
    lora, parallel = config.lora, config.parallel
    # Those of linear layers are so small that we split them by stage alone.
    in_linears = lora.rank * sum(map(sum, adapted_linears(model, lora).values()))
    dense = sums_by_rank([in_linears / model.layers] * model.layers, parallel)

    for table, (rows, width) in table_shapes(model).items():
        size: float = len(trained_tokens(lora)) * width
        if table in adapted_tables(model, lora):
            size += lora.rank * (rows / parallel.tp + width)
        if table == model.embedding:
            dense[0] += size
        if table == model.head or (model.tied and parallel.pp > 1):
            dense[-1] += size

    experts = [0] * model.layers
    for stack in adapted_stacks(model, lora).values():
        experts[stack.layer] += model.experts * padded_rank(lora) * (stack.inputs + stack.outputs)
    return dense, sums_by_rank(experts, parallel)
