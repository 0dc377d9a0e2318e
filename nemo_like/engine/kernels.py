"""Causal attention over sequences laid end to end: a portable kernel, and flash for CUDA.

Queries are [tokens, heads, dim]; keys and values are [tokens, KV heads, dim]. A sequence may have
more keys than queries, and then its queries are the last ones (the mask aligns bottom-right).
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

logger = logging.getLogger(__name__)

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
            return torch.tensor(offsets, dtype=torch.int32).to(self.device, non_blocking=True)

        return moved(self.queries), moved(self.keys), longest(self.queries), longest(self.keys)


Kernel = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]


@cache
def _causal_bias(group: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    bias = torch.full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf, dtype=dtype, device=device)
    return bias.triu_(1).repeat_interleave(group, dim=0)


def _weights(queries: Tensor, keys: Tensor, group: int) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    rows = queries.size(1)
    count = rows // group
    scores[:, :, -count:] += _causal_bias(group, scores.dtype, scores.device)[:rows, :count]
    return scores.softmax(-1)


class _BlockedAttention(torch.autograd.Function):
    """On [KV heads, tokens x group, dim], so that the heads of a group share one matmul."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, group: int) -> Tensor:
        output = torch.empty_like(q)
        kept = []
        for start, stop, first_key, last_key in spans.blocks:
            rows, columns = slice(start * group, stop * group), slice(first_key, last_key)
            weights = _weights(q[:, rows], k[:, columns], group)
            output[:, rows] = torch.bmm(weights, v[:, columns])
            keep = ctx.needs_input_grad[0] and last_key - first_key <= _MOST_KEYS_KEPT
            kept.append(weights if keep else None)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.spans, ctx.group = spans, group
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        q_grad = torch.empty_like(q)
        k_grad, v_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for (start, stop, first_key, last_key), weights in zip(ctx.spans.blocks, kept, strict=True):
            rows, columns = slice(start * ctx.group, stop * ctx.group), slice(first_key, last_key)
            queries, keys, grad = q[:, rows], k[:, columns], grads[0][:, rows].contiguous()
            if weights is None:
                weights = _weights(queries, keys, ctx.group)
            v_grad[:, columns] += torch.bmm(weights.mT, grad)
            weights_grad = torch.bmm(grad, v[:, columns].mT)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            q_grad[:, rows] = torch.bmm(scores_grad, keys)
            k_grad[:, columns] += torch.bmm(scores_grad.mT, queries)
        return q_grad, k_grad.to(k.dtype), v_grad.to(v.dtype), None, None


def portable_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    tokens, heads, dim = q.shape
    kv_heads = k.size(1)
    group = heads // kv_heads
    q = q.view(tokens, kv_heads, group, dim).transpose(0, 1).reshape(kv_heads, -1, dim)
    k, v = (k * dim**-0.5).transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()
    output = _BlockedAttention.apply(q, k, v, spans, group)
    return output.view(kv_heads, tokens, group, dim).transpose(0, 1).reshape(tokens, heads, dim)


# torch 2.11 has no enable_gqa.
_FLASH_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    options: dict[str, Any] = {"window_size": (-1, 0)}
    if _FLASH_GROUPS_HEADS:
        options["enable_gqa"] = True
    else:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    output = varlen_attn(q, k, v.contiguous(), *spans.flash_arguments, **options)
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

    pairs = zip(run(kernel, torch.bfloat16), run(portable_attention, torch.float32), strict=True)
    return torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()


@cache
def choose_kernel(dim: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    """Flash for bf16 on CUDA, if it agrees with the portable kernel on this GPU and this torch."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return portable_attention
    try:
        error = kernel_error(flash_attention, dim, device)
        if error < 0.03:
            return flash_attention
        problem = f"is off by {error:.0%}"
    except (RuntimeError, TypeError) as failure:
        problem = f"failed ({failure})"
    logger.warning("Flash attention %s in the start-up check; using the slower kernel.", problem)
    return portable_attention
