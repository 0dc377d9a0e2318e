"""The work that several TP or CP ranks all do, where the planner's cost model would split it.

megatron's layers have none. Of transformers', every CP rank runs a mixer on all tokens, and every
TP rank runs whatever the model's plan leaves whole inside attention or a mixer.
"""

import math
from functools import partial

from nemo_like.config.parallel import ParallelConfig
from nemo_like.models.architecture import Architecture
from nemo_like.models.structure import LayerStructure, TransformersArchitecture, is_within
from nemo_like.planning.cost import CostModel
from nemo_like.planning.workload import BatchLengths


def repeated_share(
    model: Architecture, parallel: ParallelConfig, cost: CostModel, step: BatchLengths
) -> float:
    """As a multiple of the step's own cost."""
    if not isinstance(model, TransformersArchitecture):
        return 0.0
    weights = sum(model.for_each_layer(partial(_repeated_weights, model, parallel)))
    repeated = 2.0 * weights * sum(step.lengths)
    step_cost = sum(map(cost.sample, step.lengths, step.targets))
    attending = [layer for layer in model.layer_structures if layer.attention]
    if attending and attending[0].head_split(parallel.tp) == 1:
        linear_cost = cost.per_token * sum(step.lengths) + cost.per_target * sum(step.targets)
        repeated += (parallel.tp - 1) * (step_cost - linear_cost)
    return repeated / step_cost


def _repeated_weights(model: TransformersArchitecture, parallel: ParallelConfig, index: int) -> int:
    layer = model.layer_sizes(index)
    total = 0
    for name in layer.linears:
        total += (_copies(layer, name, parallel) - 1) * math.prod(layer.shapes[f"{name}.weight"])
    return total


def _copies(layer: LayerStructure, linear: str, parallel: ParallelConfig) -> int:
    """How many ranks compute each of a linear layer's products."""
    in_mixer = is_within(linear, layer.mixers)
    copies = parallel.cp if in_mixer else 1
    sees_all_tokens = in_mixer or is_within(linear, layer.attention_modules) or not parallel.sp
    if sees_all_tokens and linear not in layer.splits(parallel.tp):
        copies *= parallel.tp
    return copies
