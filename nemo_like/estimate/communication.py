"""A rough figure for the time that a layout spends sending tensors between GPUs.

The planner's cost model counts only computation, by which the widest TP would always look best.
"""

from functools import partial

from nemo_like.config import Config
from nemo_like.config.parallel import ParallelConfig
from nemo_like.estimate.memory import bytes_per_number
from nemo_like.estimate.parameters import count_parameters
from nemo_like.models.architecture import Architecture
from nemo_like.models.structure import LayerStructure, is_within
from nemo_like.models.tensor_parallel import Split
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths

NODE_GPUS = 8
# Sending a byte takes as long as this many FLOPs: 400 TFLOP/s against 200 GB/s and 40 GB/s.
_FLOPS_PER_BYTE_IN_NODE = 2_000
_FLOPS_PER_BYTE_BETWEEN_NODES = 10_000


def communication_time(
    config: Config, model: Architecture, planner: Planner, step: BatchLengths
) -> float:
    """As a multiple of the step's ideal time. None of it is taken to overlap with computation."""
    cost = sum(map(planner.cost.sample, step.lengths, step.targets))
    ideal_time = planner.workload([], []).ideal_time(cost, planner.dp)
    split = config.parallel.tp * config.parallel.cp  # The planner's times are of unsplit layers.
    return split * _flops_of_one_rank(config, model, step) / ideal_time


def _flops_of_one_rank(config: Config, model: Architecture, step: BatchLengths) -> float:
    """One rank's communication in a step, in FLOPs of the same duration."""
    parallel = config.parallel
    tp, pp, cp, dp = parallel.tp, parallel.pp, parallel.cp, parallel.dp or 1
    size = bytes_per_number(config.precision)
    column_bytes = size * sum(step.lengths) / dp  # One number for each of a replica's tokens.

    in_layers = column_bytes * sum(model.for_each_layer(partial(_in_layer, model, parallel)))
    hidden_bytes = column_bytes * model.hidden / cp
    between_stages = _collective(2 * hidden_bytes / tp, pp, span=tp * cp * dp * pp)
    parameters = count_parameters(config, model)
    trained = max(parameters[0].trained, parameters[-1].trained)
    # The fp32 gradients are reduced, and the new weights gathered.
    update = _collective((4 + size) * trained, cp * dp, span=tp * cp * dp)
    return in_layers / pp + between_stages + update


def _in_layer(model: Architecture, parallel: ParallelConfig, index: int) -> float:
    """For one token whose numbers take a byte each, forward and backward."""
    tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
    layer = model.layer_sizes(index)
    over_tp = 8 * model.hidden / cp
    over_cp = 0
    if attention := layer.attention:
        kv_heads = max(1, attention.kv_heads // layer.head_split(tp))
        over_cp += 2 * kv_heads * attention.key_and_value_dim
    has_experts = model.experts > 0
    if isinstance(layer, LayerStructure):
        has_experts = bool(layer.expert_modules)
        over_cp += 2 * model.hidden * len(layer.mixers)
        for name, split in layer.splits(tp).items():
            if split is Split.GATHERED_OUTPUTS:
                token_share = 1 if is_within(name, layer.mixers) else 1 / cp
                over_tp += 2 * layer.shapes[f"{name}.weight"][0] * token_share
    flops = _collective(over_tp, tp, span=tp) + _collective(over_cp, cp, span=tp * cp)
    if has_experts:
        flops += _collective(4 * model.experts_per_token * model.hidden / cp / tp, ep, span=ep)
    return flops


def _collective(total_bytes: float, ranks: int, span: int) -> float:
    """`span` is the number of neighbouring GPUs over which the ranks are spread."""
    sent_bytes = total_bytes * (ranks - 1) / ranks
    if span <= NODE_GPUS:
        return sent_bytes * _FLOPS_PER_BYTE_IN_NODE
    return sent_bytes * _FLOPS_PER_BYTE_BETWEEN_NODES
