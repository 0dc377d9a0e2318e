"""The spec from which megatron builds each transformer layer, with our norm, attention and MLP.

megatron keeps the layer's wiring: its residual connections, and recomputation in backward.
"""

from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec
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

from nemo_like.engine.layers.attention.self_attention import Attention, HeadNorm
from nemo_like.engine.layers.experts import MixtureOfExperts
from nemo_like.engine.layers.linear import ColumnLinear, RowLinear
from nemo_like.engine.layers.norm import RMSNorm
from nemo_like.engine.layers.router import RouterInputs
from nemo_like.engine.layers.swiglu import swiglu
from nemo_like.models.families import MegatronArchitecture


class DenseMLP(MLP):
    """megatron's two linear layers, around our SwiGLU."""

    def forward(self, hidden: Tensor, **unused: Any) -> tuple[Tensor, Tensor | None]:
        # Each linear layer returns its output and a bias, which is None.
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


class ExpertsLayer(TransformerLayer):
    """megatron hands an MLP nothing but `padding_mask`, so all of a router's inputs go there."""

    index_in_stage: int

    def forward(self, *args: Any, padding_mask: Tensor | None = None, **kwargs: Any) -> Any:
        routing = kwargs["packed_seq_params"].routing
        inputs = RouterInputs(padding_mask, routing, self.index_in_stage)
        return super().forward(*args, padding_mask=inputs, **kwargs)


def block_spec(architecture: MegatronArchitecture, layer_count: int) -> TransformerBlockSubmodules:
    """The layers of one pipeline stage. megatron builds the final norm only on the last stage."""
    qk_norm = HeadNorm if architecture.qk_norm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=IdentityOp,  # Our Attention never calls it.
        linear_proj=RowLinear,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    if architecture.experts:
        mlp = ModuleSpec(MixtureOfExperts, params={"architecture": architecture})
    else:
        linears = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
        mlp = ModuleSpec(DenseMLP, submodules=linears)
    layer = TransformerLayerSubmodules(
        input_layernorm=RMSNorm,
        self_attention=ModuleSpec(
            Attention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention
        ),
        self_attn_bda=get_bias_dropout_add,  # With no bias or dropout, this adds the residual.
        pre_mlp_layernorm=RMSNorm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    layer_class = ExpertsLayer if architecture.experts else TransformerLayer
    return TransformerBlockSubmodules(
        layer_specs=[ModuleSpec(layer_class, submodules=layer)] * layer_count,
        layer_norm=RMSNorm,
    )
