"""Causal attention over sequences laid end to end: a portable kernel, and flash for CUDA.

Queries are [tokens, heads, dim]; keys and values are [tokens, KV heads, dim]. A sequence may have
more keys than queries, and then its queries are the last ones (the mask aligns bottom-right).
Scores are in fp32 in every kernel: at a score of 200, bf16 would get a weight wrong by half.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from nemo_like.engine.fast import passes_check, relative_error
from nemo_like.engine.transfer import to_device

_QUERY_BLOCK = 256
# Weights over more keys than this are recomputed in backward, which keeps memory linear.
_MOST_KEYS_KEPT = 384


@dataclass(frozen=True)
class Spans:
    """Where each sequence starts among the queries and among the keys, and where the last ends."""

    queries: list[int]
    keys: list[int]
    device: torch.device

    @cached_property
    def blocks(self) -> list[tuple[int, int, int, int]]:
        """(first query, query end, first key, key end), each sequence's last block first."""
        blocks = []
        for (start, stop), keys in zip(pairwise(self.queries), pairwise(self.keys), strict=True):
            for end in range(stop, start, -_QUERY_BLOCK):
                blocks.append((max(start, end - _QUERY_BLOCK), end, keys[0], keys[1] - stop + end))
        return blocks

    @cached_property
    def flash_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        def longest(offsets: list[int]) -> int:
            return max(stop - start for start, stop in pairwise(offsets))

        def moved(offsets: list[int]) -> Tensor:
            return to_device(torch.tensor(offsets, dtype=torch.int32), self.device)

        return moved(self.queries), moved(self.keys), longest(self.queries), longest(self.keys)


Kernel = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]


@cache
def _causal_bias(group: int, device: torch.device) -> Tensor:
    bias = torch.full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf, device=device)
    return bias.triu_(1).repeat_interleave(group, dim=0)


def _weights(queries: Tensor, keys: Tensor, group: int) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    rows = queries.size(1)
    count = rows // group
    scores[:, :, -count:] += _causal_bias(group, scores.device)[:rows, :count]
    return scores.softmax(-1)


def _widened(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32, with the scale of the scores in the keys."""
    return q.float(), k.float() * k.size(-1) ** -0.5, v.float()


class _BlockedAttention(torch.autograd.Function):
    """On [KV heads, tokens x group, dim], so that the heads of a group share one matmul."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, group: int) -> Tensor:
        output, inputs, kept = torch.empty_like(q), (q, k, v), []
        q, k, v = _widened(*inputs)
        for start, stop, first_key, last_key in spans.blocks:
            rows, columns = slice(start * group, stop * group), slice(first_key, last_key)
            weights = _weights(q[:, rows], k[:, columns], group)
            output[:, rows] = torch.bmm(weights, v[:, columns])
            keep = ctx.needs_input_grad[0] and last_key - first_key <= _MOST_KEYS_KEPT
            kept.append(weights.to(output.dtype) if keep else None)
        ctx.save_for_backward(*inputs, *kept)
        ctx.spans, ctx.group = spans, group
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        q_grad, dtype = torch.empty_like(q), q.dtype
        q, k, v = _widened(q, k, v)
        k_grad, v_grad = torch.zeros_like(k), torch.zeros_like(v)
        for (start, stop, first_key, last_key), weights in zip(ctx.spans.blocks, kept, strict=True):
            rows, columns = slice(start * ctx.group, stop * ctx.group), slice(first_key, last_key)
            queries, keys, grad = q[:, rows], k[:, columns], grads[0][:, rows].float().contiguous()
            weights = _weights(queries, keys, ctx.group) if weights is None else weights.float()
            v_grad[:, columns] += torch.bmm(weights.mT, grad)
            weights_grad = torch.bmm(grad, v[:, columns].mT)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            q_grad[:, rows] = torch.bmm(scores_grad, keys)
            k_grad[:, columns] += torch.bmm(scores_grad.mT, queries)
        return q_grad, k_grad.mul_(k.size(-1) ** -0.5).to(dtype), v_grad.to(dtype), None, None


def portable_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads = k.size(1)
    group = heads // kv_heads
    q = q.view(tokens, kv_heads, group, dim).transpose(0, 1).reshape(kv_heads, -1, dim)
    k, v = k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
    output = _BlockedAttention.apply(q, k, v, spans, group)
    return output.view(kv_heads, tokens, group, dim).transpose(0, 1).reshape(tokens, heads, dim)


# torch 2.11 has the same operator, but not yet this option, which only turns a check off.
_GQA: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _GQA["enable_gqa"] = True


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    output = varlen_attn(q, k, v.contiguous(), *spans.flash_arguments, window_size=(-1, 0), **_GQA)
    assert isinstance(output, Tensor)
    return output


def kernel_error(kernel: Kernel, dim: int, device: torch.device) -> float:
    """How far a kernel in bf16 is from the portable one in fp32, in output and gradients."""
    spans = Spans([0, 5, 45, 48], [0, 5, 75, 108], device)
    generator = torch.Generator().manual_seed(0)
    shapes = [(48, 4, dim), (108, 2, dim), (108, 2, dim), (48, 4, dim)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(device) for shape in shapes)

    def run(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        output = kernel(q, k, v, spans)
        return [output.detach(), *torch.autograd.grad(output, (q, k, v), grad.to(dtype))]

    return relative_error(run(kernel, torch.bfloat16), run(portable_attention, torch.float32))


@cache
def choose_kernel(dim: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    """Flash for bf16 on CUDA, if it agrees with the portable kernel on this GPU and this torch."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return portable_attention
    if passes_check("Flash attention", lambda: kernel_error(flash_attention, dim, device)):
        return flash_attention
    return portable_attention
