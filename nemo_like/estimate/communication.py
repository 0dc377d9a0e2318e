"""A rough figure for the seconds that a rank spends sending tensors to other GPUs.

None of it is taken to overlap with computation. Without it, the widest TP would always look best.
"""

from typing import NamedTuple

from nemo_like.config.parallel import ParallelConfig
from nemo_like.estimate.gpu import Rates
from nemo_like.models.architecture import Architecture
from nemo_like.models.structure import LayerStructure, is_within
from nemo_like.models.tensor_parallel import Split


class Traffic(NamedTuple):
    """Seconds in a forward pass. The backward pass takes the same again."""

    per_token: float  # Of the microbatch, before CP splits it.
    per_pass: float  # The exchanges' latency.


def in_layer(
    model: Architecture, parallel: ParallelConfig, rates: Rates, itemsize: int, index: int
) -> Traffic:
    tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
    layer = model.layer_sizes(index)
    # These count numbers. Attention and the MLP each gather their input and scatter their output.
    over_tp = 4 * model.hidden / cp
    over_cp = over_ep = 0.0
    if attention := layer.attention:
        kv_heads = max(1, attention.kv_heads // layer.head_split(tp))
        over_cp += kv_heads * attention.key_and_value_dim
    has_experts = model.experts > 0
    if isinstance(layer, LayerStructure):
        has_experts = bool(layer.expert_modules)
        over_cp += model.hidden * len(layer.mixers)
        for name, split in layer.splits(tp).items():
            if split is Split.GATHERED_OUTPUTS:
                token_share = 1 if is_within(name, layer.mixers) else 1 / cp
                over_tp += layer.shapes[f"{name}.weight"][0] * token_share
    exchanges = 2 * (tp > 1) + (cp > 1)
    if has_experts:
        over_ep = 2 * model.experts_per_token * model.hidden / cp / tp
        exchanges += 2 * (ep > 1)
    per_token = 0.0
    for numbers, ranks, span in (over_tp, tp, tp), (over_cp, cp, tp * cp), (over_ep, ep, ep):
        per_token += itemsize * numbers * (ranks - 1) / ranks / rates.between(span)
    return Traffic(per_token, exchanges * rates.latency_s)


def between_stages(
    model: Architecture, parallel: ParallelConfig, rates: Rates, itemsize: int
) -> Traffic:
    """Over all the boundaries between pipeline stages."""
    boundaries = parallel.pp * parallel.vpp - 1
    token_bytes = itemsize * model.hidden / (parallel.cp * parallel.tp)
    rate = rates.between(parallel.replica_size * (parallel.dp or 1))
    return Traffic(boundaries * token_bytes / rate, boundaries * rates.latency_s)
