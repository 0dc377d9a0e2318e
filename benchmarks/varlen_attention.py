"""Flash attention over packed samples for transformers, without the flash-attn package.

TRL is at its best with padding-free batches and flash-attn, which a host without a network cannot
fetch. torch holds a FlashAttention-2 kernel of its own, so the benchmark lends TRL that one, as
`attn_implementation="torch_varlen"`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_CAUSAL_WINDOW = (-1, 0)


def register() -> None:
    AttentionInterface.register("torch_varlen", attend)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, length, head size], and the sample boundaries from TRL's collator."""
    rows, heads, length, head_size = query.shape
    query, key, value = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    if query.device.type == "cpu":
        output = _attend_one_by_one(query, key, value, cu_seq_lens_q, scaling)
    else:
        boundaries = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
        output = varlen_attn(
            query, key, value, *boundaries, scale=scaling, window_size=_CAUSAL_WINDOW
        )
    return output.reshape(rows, length, heads, head_size), None


@torch.compiler.disable
def _attend_one_by_one(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, scale: float
) -> Tensor:
    """For rehearsals, because torch's kernel needs a GPU."""
    lengths = [length for length in boundaries.diff().tolist() if length]
    samples = (states.transpose(0, 1).split(lengths, dim=1) for states in (query, key, value))
    outputs = [
        scaled_dot_product_attention(*sample, is_causal=True, scale=scale, enable_gqa=True)
        for sample in zip(*samples, strict=True)
    ]
    return torch.cat(outputs, dim=1).transpose(0, 1)
