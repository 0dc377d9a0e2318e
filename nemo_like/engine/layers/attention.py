"""The one attention module, and the metadata that tells it what each token may see."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import (
    all_gather_last_dim_from_tensor_parallel_region,
    gather_from_sequence_parallel_region,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from nemo_like.engine.layers.fused import split_and_rotate
from nemo_like.engine.layers.kernels import Kernel, Spans


class Visibility(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        """Attention for this rank's tokens, whose q and k are already rotated."""


@dataclass(frozen=True)
class PackedVisibility:
    """Runs of queries, each with the keys that it sees.

    Under CP, `key_index` lists those keys, as rows of all CP ranks' tokens in rank order. Otherwise
    they are the queries' own rows.
    """

    spans: Spans
    key_index: Tensor | None = None
    cp: dist.ProcessGroup | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        if self.key_index is not None:
            both = gather_from_sequence_parallel_region(torch.stack([k, v], dim=1), group=self.cp)
            k, v = both.index_select(0, self.key_index).unbind(1)
        return kernel(q, k, v, self.spans)


@dataclass(frozen=True)
class AttentionContext:
    """Travels through megatron's layers in place of its PackedSeqParams."""

    visibility: Visibility
    kernel: Kernel
    angles: tuple[Tensor, Tensor]


class Rotary:
    """Angles from explicit positions, with transformers' frequencies for every kind of scaling."""

    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        table = LlamaRotaryEmbedding(config)  # type: ignore[arg-type]
        self._frequencies = table.inv_freq.to(device)
        self._scale = table.attention_scaling

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, in fp32, for heads of shape [tokens, KV heads, group, dim]."""
        angles = positions[:, None, None, None] * self._frequencies
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


class HeadNorm(torch.nn.Module):
    """Only holds the weight of the queries' or the keys' norm, which the rotation applies."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))

    def forward(self) -> Tensor:
        """Calling a module is what waits for its weight to be gathered."""
        return self.weight


class Attention(SelfAttention):
    """megatron's projections, around our rotation and our kernels."""

    @property
    def heads_shape(self) -> tuple[int, int, int]:
        """A token's share on this rank: KV heads, each with its queries, its key and its value."""
        kv_heads = self.num_query_groups_per_partition
        group = self.config.num_attention_heads // self.world_size // kv_heads
        return kv_heads, group + 2, self.config.kv_channels

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionContext, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        context, qkv = packed_seq_params, self.linear_qkv(hidden)[0]
        if self.world_size > self.config.num_query_groups:
            qkv = self._own_part_of_shared_head(qkv)
        q, k, v = self.rotated(qkv.view(len(qkv), *self.heads_shape), context.angles)
        output = context.visibility.attend(self.layer_number - 1, q, k, v, context.kernel)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def rotated(self, heads: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        q_norm = k_norm = None
        if self.config.qk_layernorm:
            q_norm, k_norm = self.q_layernorm(), self.k_layernorm()
        return split_and_rotate(heads, q_norm, k_norm, angles, self.config.layernorm_epsilon)

    def _own_part_of_shared_head(self, qkv: Tensor) -> Tensor:
        """Ranks that share a KV head have each computed only some of its columns."""
        kv_heads, dim = self.config.num_query_groups, self.config.kv_channels
        sharers = self.world_size // kv_heads
        head, place = divmod(self.tp_group.rank(), sharers)
        whole = all_gather_last_dim_from_tensor_parallel_region(qkv).chunk(kv_heads, -1)[head]
        queries, key_and_value = whole.split([whole.size(-1) - 2 * dim, 2 * dim], -1)
        return torch.cat([queries.chunk(sharers, -1)[place], key_and_value], -1)
