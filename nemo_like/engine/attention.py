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

from nemo_like.engine.fused import rotate
from nemo_like.engine.kernels import Kernel, Spans


class Visibility(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        """Attention for this rank's tokens, whose q and k are already rotated."""


@dataclass(frozen=True)
class PackedVisibility:
    """Runs of queries, each with the keys that it sees.

    `key_index` lists those keys, as rows of all CP ranks' tokens in rank order. A row may be listed
    many times, which is how two runs see one prefix. None means the queries' own rows.
    """

    spans: Spans
    key_index: Tensor | None = None
    cp: dist.ProcessGroup | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        if self.key_index is not None:
            both = torch.stack([k, v], dim=1)
            if self.cp is not None:
                both = gather_from_sequence_parallel_region(both, group=self.cp)
            k, v = both.index_select(0, self.key_index).unbind(1)
        return kernel(q, k, v, self.spans)


@dataclass(frozen=True)
class AttentionContext:
    """Travels through megatron's layers in place of its PackedSeqParams."""

    visibility: Visibility
    kernel: Kernel
    cos: Tensor
    signed_sin: Tensor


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


class HeadRotation(torch.nn.Module):
    """Stands where megatron has the norm of queries or keys, which only some families have."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.weight, self.eps = weight if config.qk_layernorm else None, eps

    def forward(self, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        return rotate(heads, cos, signed_sin, self.weight, self.eps).flatten(1, 2)


class Attention(SelfAttention):
    """megatron's projections, around our rotation and our kernels."""

    @property
    def _sharers(self) -> int:
        """How many TP ranks share a KV head."""
        return max(1, self.world_size // self.config.num_query_groups)

    @property
    def qkv_width(self) -> int:
        """Of the KV heads that this rank works on, each with its whole group of queries."""
        return self.linear_qkv_out_dim * self._sharers // self.world_size

    def forward(
        self, hidden: Tensor, *, packed_seq_params: AttentionContext, **unused: Any
    ) -> tuple[Tensor, Tensor | None]:
        context, qkv = packed_seq_params, self.linear_qkv(hidden)[0]
        if self._sharers > 1:  # Each of them has computed only a part of that head's columns.
            by_head = all_gather_last_dim_from_tensor_parallel_region(qkv).split(self.qkv_width, -1)
            qkv = by_head[self.tp_group.rank() // self._sharers].contiguous()
        q, k, v = self.split_heads(qkv, context.cos, context.signed_sin)
        output = context.visibility.attend(self.layer_number - 1, q, k, v, context.kernel)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def split_heads(self, qkv: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor, ...]:
        """Rotated queries, rotated keys and values, each [tokens, heads, dim]."""
        heads = qkv.view(len(qkv), self.num_query_groups_per_partition, -1, self.config.kv_channels)
        q, k, v = heads.split([heads.size(2) - 2, 1, 1], dim=2)
        if self._sharers > 1:
            q = q.chunk(self._sharers, dim=2)[self.tp_group.rank() % self._sharers]
        q, k = self.q_layernorm(q, cos, signed_sin), self.k_layernorm(k, cos, signed_sin)
        return q, k, v.squeeze(2)
