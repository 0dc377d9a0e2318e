"""The attention kernel that needs only torch's matmuls, for fp32 and wherever flash cannot run.

It takes a block of queries at a time, so its memory is linear in a sequence's length. Here a
"group" is the query heads that share one KV head, and "weights" are the softmax of the scores.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from nemo_like.engine.layers.attention.sequences import QUERY_BLOCK, PackedSequences

# Weights over more keys than this are recomputed in backward, which keeps memory linear.
MOST_KEYS_KEPT = 384


def portable_attention(q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads = k.size(1)
    group = heads // kv_heads
    # A group's heads become consecutive rows, so that they share one matmul with their keys.
    q = q.view(tokens, kv_heads, group, dim).transpose(0, 1).reshape(kv_heads, -1, dim)
    k = k.transpose(0, 1).contiguous()
    v = v.transpose(0, 1).contiguous()
    output = _BlockedAttention.apply(q, k, v, sequences, group)
    return output.view(kv_heads, tokens, group, dim).transpose(0, 1).reshape(tokens, heads, dim)


class _BlockedAttention(torch.autograd.Function):
    """Queries are [KV heads, tokens x group, dim]. Keys and values are [KV heads, tokens, dim]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences, group: int
    ) -> Tensor:
        output = torch.empty_like(q)
        inputs = q, k, v
        q, k, v = _scaled_fp32(q, k, v)
        kept_weights: list[Tensor | None] = []
        for start, stop, key_slices in sequences.query_blocks:
            rows = slice(start * group, stop * group)
            weights = _attention_weights(q[:, rows], _gather(k, key_slices), group)
            output[:, rows] = torch.bmm(weights, _gather(v, key_slices))
            if ctx.needs_input_grad[0] and weights.size(2) <= MOST_KEYS_KEPT:
                kept_weights.append(weights.to(output.dtype))
            else:
                kept_weights.append(None)
        ctx.save_for_backward(*inputs, *kept_weights)
        ctx.sequences = sequences
        ctx.group = group
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept_weights = ctx.saved_tensors
        dtype = q.dtype
        q_grad = torch.empty_like(q)
        q, k, v = _scaled_fp32(q, k, v)
        # Many blocks see the same keys, so these two gradients are summed in fp32.
        k_grad = torch.zeros_like(k)
        v_grad = torch.zeros_like(v)
        blocks = ctx.sequences.query_blocks
        for (start, stop, key_slices), kept in zip(blocks, kept_weights, strict=True):
            rows = slice(start * ctx.group, stop * ctx.group)
            keys = _gather(k, key_slices)
            queries = q[:, rows]
            output_grad = grads[0][:, rows].float().contiguous()
            weights = _attention_weights(queries, keys, ctx.group) if kept is None else kept.float()
            _scatter_add(v_grad, key_slices, torch.bmm(weights.mT, output_grad))
            weights_grad = torch.bmm(output_grad, _gather(v, key_slices).mT)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            q_grad[:, rows] = torch.bmm(scores_grad, keys)
            _scatter_add(k_grad, key_slices, torch.bmm(scores_grad.mT, queries))
        k_grad.mul_(k.size(-1) ** -0.5)  # So far it was the gradient of the scaled keys.
        return q_grad, k_grad.to(dtype), v_grad.to(dtype), None, None


def _scaled_fp32(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The keys take the factor 1 / sqrt(dim), as there are far fewer of them than of scores."""
    return q.float(), k.float() * k.size(-1) ** -0.5, v.float()


def _attention_weights(queries: Tensor, keys: Tensor, group: int) -> Tensor:
    """For one block of queries: [KV heads, tokens x group, keys]."""
    scores = torch.bmm(queries, keys.mT)
    rows = queries.size(1)
    tokens = rows // group
    # The last keys are the block's own tokens. Every query sees all the keys before those.
    scores[:, :, -tokens:] += _causal_bias(group, scores.device)[:rows, :tokens]
    return scores.softmax(-1)


@cache
def _causal_bias(group: int, device: torch.device) -> Tensor:
    """[QUERY_BLOCK x group, QUERY_BLOCK]: -inf where the key comes after the query, or else 0."""
    bias = torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, device=device)
    return bias.triu_(1).repeat_interleave(group, dim=0)


def _gather(keys: Tensor, key_slices: list[slice]) -> Tensor:
    """The keys, or the values, that a block sees. They are copied only if there is a prefix."""
    if len(key_slices) == 1:
        return keys[:, key_slices[0]]
    return torch.cat([keys[:, key_slice] for key_slice in key_slices], dim=1)


def _scatter_add(total: Tensor, key_slices: list[slice], grad: Tensor) -> None:
    """The backward pass of `_gather`."""
    sizes = [key_slice.stop - key_slice.start for key_slice in key_slices]
    for key_slice, part in zip(key_slices, grad.split(sizes, dim=1), strict=True):
        total[:, key_slice] += part
