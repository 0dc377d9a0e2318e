"""The attention kernel for bf16 on CUDA: torch's own flash attention, which needs no extension.

Flash has no way for sequences to share keys. With shared prefixes it is therefore called twice, and
the two results are merged exactly.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from nemo_like.engine.layers.attention.sequences import PackedSequences

_VARLEN_OPTIONS: dict[str, Any] = {"window_size": (-1, 0)}  # This window means causal attention.
# torch 2.11 has the same operator, but not yet this option, which only turns a check off.
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _VARLEN_OPTIONS["enable_gqa"] = True

_DROPOUT = 0.0


def flash_attention(q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences) -> Tensor:
    if any(sequences.prefixes):
        return _FlashWithPrefixes.apply(q, k, v.contiguous(), sequences)
    output = varlen_attn(q, k, v.contiguous(), *sequences.flash_arguments, **_VARLEN_OPTIONS)
    assert isinstance(output, Tensor)
    return output


class _FlashWithPrefixes(torch.autograd.Function):
    """One causal call for each sequence's own keys, and one call without a mask for the prefixes.

    Each call also returns the log of its softmax's denominator, as [heads, tokens]. A query's
    output is the mean of its two outputs, weighted by those denominators. Given the merged output
    and denominator, flash's backward returns each call's exact part of the gradient. `varlen_attn`
    cannot be given them, so this calls the two operators beneath it.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences) -> Tensor:
        query_rows, key_rows, prefixes = sequences.by_prefix
        key_count = sequences.key_offsets[-1]  # Any keys after these serve only as prefixes.
        output, log_sums, *rng_state, _ = torch.ops.aten._flash_attention_forward(
            q,
            k[:key_count],
            v[:key_count],
            *sequences.flash_arguments,
            _DROPOUT,
            is_causal=True,
            return_debug_mask=False,
        )
        prefix_output, prefix_log_sums, *_ = torch.ops.aten._flash_attention_forward(
            q.index_select(0, query_rows),
            k.index_select(0, key_rows),
            v.index_select(0, key_rows),
            *prefixes.flash_arguments,
            _DROPOUT,
            is_causal=False,
            return_debug_mask=False,
        )

        merged_log_sums = log_sums.index_select(1, query_rows).logaddexp(prefix_log_sums)
        # The part of each query's attention that goes to its prefix, as [tokens, heads, 1].
        prefix_share = (prefix_log_sums - merged_log_sums).exp().T[:, :, None]
        merged = output.index_select(0, query_rows).float()
        merged.lerp_(prefix_output.float(), prefix_share)
        output.index_copy_(0, query_rows, merged.to(output.dtype))
        log_sums.index_copy_(1, query_rows, merged_log_sums)

        ctx.save_for_backward(q, k, v, output, log_sums, *rng_state)
        ctx.sequences = sequences
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums, *rng_state = ctx.saved_tensors
        query_rows, key_rows, prefixes = ctx.sequences.by_prefix
        key_count = ctx.sequences.key_offsets[-1]
        q_grad, k_grad, v_grad = torch.ops.aten._flash_attention_backward(
            grads[0].contiguous(),
            q,
            k[:key_count],
            v[:key_count],
            output,
            log_sums,
            *ctx.sequences.flash_arguments,
            _DROPOUT,
            True,  # is_causal
            *rng_state,
        )
        prefix_q_grad, prefix_k_grad, prefix_v_grad = torch.ops.aten._flash_attention_backward(
            grads[0].index_select(0, query_rows),
            q.index_select(0, query_rows),
            k.index_select(0, key_rows),
            v.index_select(0, key_rows),
            output.index_select(0, query_rows),
            log_sums.index_select(1, query_rows),
            *prefixes.flash_arguments,
            _DROPOUT,
            False,  # is_causal
            *rng_state,
        )

        # Append rows of zeros for the keys that the first call did not see.
        padding = (0, 0, 0, 0, 0, len(k) - key_count)
        k_grad = pad(k_grad, padding)
        v_grad = pad(v_grad, padding)
        q_grad.index_add_(0, query_rows, prefix_q_grad)
        k_grad.index_add_(0, key_rows, prefix_k_grad)
        v_grad.index_add_(0, key_rows, prefix_v_grad)
        return q_grad, k_grad, v_grad, None
