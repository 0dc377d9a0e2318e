"""The one attention module, and the metadata that tells it what each token may see."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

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
    qkv_format = "thd"  # Megatron then drops the batch dimension.

    def rotate(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.size(-1) // 2, -1), self.signed_sin)


class Rotary:
    """Angles from explicit positions, with transformers' frequencies for every kind of scaling."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        table = LlamaRotaryEmbedding(config)  # type: ignore[arg-type]
        self._frequencies = table.inv_freq.to(device)
        self._scale = table.attention_scaling
        self._dtype = dtype

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = ((x * self._scale).to(self._dtype) for x in (angles.cos(), angles.sin()))
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


class CoreAttention(torch.nn.Module):
    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: None,
        *,
        packed_seq_params: AttentionContext,
        **unused: Any,
    ) -> Tensor:
        context = packed_seq_params
        q, k = context.rotate(q), context.rotate(k)
        return context.visibility.attend(self.layer, q, k, v, context.kernel)
