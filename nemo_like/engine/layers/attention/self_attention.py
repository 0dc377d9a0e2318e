"""The attention module: megatron's projections, around our rotary embedding and our kernels.

Without Transformer Engine, megatron's own attention refuses packed samples and context parallelism.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.layers.attention.rotary import RotaryAngles, split_and_rotate
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.engine.layers.routing import Routing


@dataclass(frozen=True)
class AttentionContext:
    """What all layers of one forward pass share. megatron hands it on as `packed_seq_params`."""

    pattern: AttentionPattern
    angles: RotaryAngles
    routing: Routing | None = None


class HeadNorm(torch.nn.Module):
    """Holds the weight of the queries' or the keys' RMS norm. `split_and_rotate` applies it."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))

    def forward(self) -> Tensor:
        """Call this to get the weight: a hook on the call waits until DP has gathered it."""
        return self.weight


class Attention(SelfAttention):
    @property
    def heads_shape(self) -> tuple[int, int, int]:
        """The shape of one token's projections on this rank: [KV heads, group + 2, dim].

        Each KV head has its group of queries, then its key, then its value.
        """
        kv_heads = self.num_query_groups_per_partition
        group = self.config.num_attention_heads // self.world_size // kv_heads
        return kv_heads, group + 2, self.config.kv_channels

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionContext, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        """From [tokens, 1, hidden] to the same shape, and the bias that megatron expects."""
        context = packed_seq_params
        qkv, _ = self.linear_qkv(hidden)
        if self.world_size > self.config.num_query_groups:  # There are more TP ranks than KV heads.
            qkv = self._complete_shared_kv_head(qkv)
        q, k, v = self.split_and_rotate(qkv.view(len(qkv), *self.heads_shape), context.angles)
        layer = self.layer_number - 1  # megatron counts from 1.
        output = context.pattern.attend(layer, q, k, v, AttentionOptions())
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def split_and_rotate(self, heads: Tensor, angles: RotaryAngles) -> tuple[Tensor, ...]:
        q_norm = k_norm = None
        if self.config.qk_layernorm:
            q_norm, k_norm = self.q_layernorm(), self.k_layernorm()
        return split_and_rotate(heads, q_norm, k_norm, angles, self.config.layernorm_epsilon)

    def _complete_shared_kv_head(self, qkv: Tensor) -> Tensor:
        """This rank's share of a KV head's queries, followed by the whole key and value.

        The ranks that share a KV head have each computed only some of its columns.
        """
        kv_heads = self.config.num_query_groups
        ranks_per_head = self.world_size // kv_heads
        head_index, rank_in_head = divmod(self.tp_group.rank(), ranks_per_head)
        all_heads = all_gather_last_dim_from_tensor_parallel_region(qkv)
        head = all_heads.chunk(kv_heads, -1)[head_index]
        kv_width = 2 * self.config.kv_channels
        queries, key_and_value = head.split([head.size(-1) - kv_width, kv_width], -1)
        local_queries = queries.chunk(ranks_per_head, -1)[rank_in_head]
        return torch.cat([local_queries, key_and_value], -1)
