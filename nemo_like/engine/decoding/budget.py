"""What a model's layers cost in the cache, from their sizes alone.

The sampler and the memory estimate both start from here, before any layer has run.
"""

from nemo_like.config.parallel import ParallelConfig
from nemo_like.models.architecture import Architecture, LayerSizes
from nemo_like.planning.decoding import CacheBudget, CacheCost, costs_by_rank

_STATE_BYTES = 4  # Recurrent states are in fp32 at any precision, and the others are small.


def cache_budget(
    rank_bytes: int, architecture: Architecture, parallel: ParallelConfig, itemsize: int
) -> CacheBudget:
    """`itemsize` is the bytes of a number in the model's precision."""
    assert parallel.stage_layers
    layer_costs = []
    for index in range(architecture.layers):
        layer_costs.append(layer_cost(architecture.layer_sizes(index), parallel.tp, itemsize))
    rank_costs = costs_by_rank(layer_costs, parallel.stage_layers, parallel.pp)
    return CacheBudget(rank_bytes, rank_costs, architecture.rope_switch)


def layer_cost(layer: LayerSizes, tp: int, itemsize: int) -> CacheCost:
    """Every TP rank holds a mixer's whole states."""
    token_values = 0
    if attention := layer.attention:
        kv_heads = max(1, attention.kv_heads // layer.head_split(tp))
        token_values = kv_heads * attention.key_and_value_dim
    return CacheCost(token_values * itemsize, layer.state_values * _STATE_BYTES)
