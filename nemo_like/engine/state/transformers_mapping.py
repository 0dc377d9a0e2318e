"""Where the parameters of a stage of transformers' layers lie in the model's whole tensors.

They already have Hugging Face's names, so each is one slice of one tensor.
"""

import torch

from nemo_like.config.lora import LoraConfig
from nemo_like.engine.layers.transformers_stage.linear import ParallelLinear
from nemo_like.engine.layers.transformers_stage.stage import TransformersStage
from nemo_like.engine.layers.transformers_stage.weights import WeightShare, allocate_share
from nemo_like.engine.state.weight_mapping import ParameterMapping, RowBand
from nemo_like.models.architecture import Shapes


def add_adapters(stage: TransformersStage, lora: LoraConfig, adapter_shapes: Shapes) -> None:
    """Give the stage those of the adapters that belong to its linear layers."""
    topology = stage.topology
    for name, module in stage.model.named_modules():
        if not (isinstance(module, ParallelLinear) and f"{name}.lora_A.weight" in adapter_shapes):
            continue
        # A has the weight's columns, and B its rows. Only the one on the side that TP cuts is cut.
        for factor, shared_dim in {"lora_A": 1, "lora_B": 0}.items():
            full_name = f"{name}.{factor}.weight"
            whole = torch.empty(adapter_shapes[full_name], dtype=module.weight.dtype, device="meta")
            dim = shared_dim if stage.shares[module.weight].dim == shared_dim else None
            parameter, share = allocate_share(full_name, whole, dim, topology.tp, topology.device)
            module.register_parameter(factor, parameter)
            stage.shares[parameter] = share
        module.lora_scale = lora.scale


def map_parameters(stage: TransformersStage) -> list[ParameterMapping]:
    mappings = []
    for parameter, share in stage.shares.items():
        is_copy = getattr(parameter, "shared", False)  # The last stage's copy of a tied embedding.
        if share.dim is None and stage.topology.tp.rank() > 0:
            is_copy = True
        mappings.append(ParameterMapping(parameter, [_band(share, len(parameter))], is_copy, 1.0))
    return mappings


def _band(share: WeightShare, rows: int) -> RowBand:
    if share.dim == 1:
        return RowBand(share.name, share.shape, 0, rows, hf_row=0, hf_column=share.start)
    row_count = min(rows, share.shape[0] - share.start)  # Fewer where the vocabulary is padded.
    return RowBand(share.name, share.shape, 0, row_count, hf_row=share.start)
