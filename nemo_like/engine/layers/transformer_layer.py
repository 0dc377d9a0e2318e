"""The transformer layer: megatron's, with our norm, attention and MLP, on CPU and CUDA alike."""

from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor

from nemo_like.engine.layers.attention import Attention, HeadNorm
from nemo_like.engine.layers.experts import MixtureOfExperts
from nemo_like.engine.layers.fused import rms_norm, swiglu
from nemo_like.engine.layers.lora import ColumnLinear, RowLinear
from nemo_like.models.families import Architecture


class RMSNorm(torch.nn.Module):
    """Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Under SP each TP rank sees other tokens, so megatron must sum this gradient over TP.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class DenseMLP(MLP):
    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, Tensor | None]:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


def block_spec(architecture: Architecture, layers: int) -> TransformerBlockSubmodules:
    qk_norm = HeadNorm if architecture.qk_norm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=IdentityOp,
        linear_proj=RowLinear,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    linears = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
    mlp = ModuleSpec(DenseMLP, submodules=linears)
    if architecture.experts:
        mlp = ModuleSpec(MixtureOfExperts, params={"architecture": architecture})
    layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(
            Attention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention
        ),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=RMSNorm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    return TransformerBlockSubmodules(
        layer_specs=[ModuleSpec(TransformerLayer, submodules=layer)] * layers, layer_norm=RMSNorm
    )
