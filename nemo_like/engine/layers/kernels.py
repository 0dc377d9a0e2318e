"""Causal attention over sequences laid end to end: a portable kernel, and flash for CUDA.

Queries are [tokens, heads, dim]; keys and values are [tokens, KV heads, dim]. A sequence may have
more keys than queries, and then its queries are the last ones (the mask aligns bottom-right).
Scores are in fp32 in every kernel: at a score of 200, bf16 would get a weight wrong by half.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from nemo_like.engine.layers.fast import passes_check, relative_error
from nemo_like.engine.transfer import to_device

QUERY_BLOCK = 256
# Weights over more keys than this are recomputed in backward, which keeps memory linear.
MOST_KEYS_KEPT = 384


@dataclass(frozen=True)
class Spans:
    """Where each sequence starts among the queries and among the keys, and where the last ends.

    `prefixes` is empty, or has for each sequence the rows of keys that all its queries also see.
    That is how completions share one copy of their prompt's keys.
    """

    queries: list[int]
    keys: list[int]
    device: torch.device
    prefixes: Sequence[range] = ()

    @cached_property
    def blocks(self) -> list[tuple[int, int, list[slice]]]:
        """(first query, query end, the keys seen), each sequence's last block first."""
        blocks = []
        for sequence, (start, stop) in enumerate(pairwise(self.queries)):
            first_key, last_key = self.keys[sequence : sequence + 2]
            prefix = self.prefixes[sequence] if self.prefixes else None
            shared = [slice(prefix.start, prefix.stop)] if prefix else []
            for end in range(stop, start, -QUERY_BLOCK):
                own = slice(first_key, last_key - stop + end)
                blocks.append((max(start, end - QUERY_BLOCK), end, [*shared, own]))
        return blocks

    @cached_property
    def flash_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        def longest(offsets: list[int]) -> int:
            return max(stop - start for start, stop in pairwise(offsets))

        def moved(offsets: list[int]) -> Tensor:
            return to_device(torch.tensor(offsets, dtype=torch.int32), self.device)

        return moved(self.queries), moved(self.keys), longest(self.queries), longest(self.keys)

    @cached_property
    def by_prefix(self) -> tuple[Tensor, Tensor, "Spans"]:
        """The rows of the queries that see a prefix, those of the prefixes, and their spans."""
        queries: dict[range, list[int]] = defaultdict(list)
        for prefix, span in zip(self.prefixes, pairwise(self.queries), strict=True):
            if prefix:
                queries[prefix] += range(*span)

        def joined(runs: Collection[Sequence[int]]) -> tuple[Tensor, list[int]]:
            rows = to_device(torch.tensor(list(chain(*runs))), self.device)
            return rows, [0, *accumulate(map(len, runs))]

        query_rows, query_starts = joined(queries.values())
        key_rows, key_starts = joined(queries.keys())
        return query_rows, key_rows, Spans(query_starts, key_starts, self.device)


Kernel = Callable[[Tensor, Tensor, Tensor, Spans], Tensor]


@cache
def _causal_bias(group: int, device: torch.device) -> Tensor:
    bias = torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, device=device)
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


def _seen(keys: Tensor, columns: list[slice]) -> Tensor:
    parts = [keys[:, part] for part in columns]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _add_to_seen(total: Tensor, columns: list[slice], values: Tensor) -> None:
    sizes = [part.stop - part.start for part in columns]
    for part, own in zip(columns, values.split(sizes, dim=1), strict=True):
        total[:, part] += own


class _BlockedAttention(torch.autograd.Function):
    """On [KV heads, tokens x group, dim], so that the heads of a group share one matmul."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans, group: int) -> Tensor:
        output, inputs, kept = torch.empty_like(q), (q, k, v), []
        q, k, v = _widened(*inputs)
        for start, stop, columns in spans.blocks:
            rows = slice(start * group, stop * group)
            weights = _weights(q[:, rows], _seen(k, columns), group)
            output[:, rows] = torch.bmm(weights, _seen(v, columns))
            keep = ctx.needs_input_grad[0] and weights.size(2) <= MOST_KEYS_KEPT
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
        for (start, stop, columns), weights in zip(ctx.spans.blocks, kept, strict=True):
            rows, keys = slice(start * ctx.group, stop * ctx.group), _seen(k, columns)
            queries, grad = q[:, rows], grads[0][:, rows].float().contiguous()
            weights = _weights(queries, keys, ctx.group) if weights is None else weights.float()
            _add_to_seen(v_grad, columns, torch.bmm(weights.mT, grad))
            weights_grad = torch.bmm(grad, _seen(v, columns).mT)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, -1, weights.dtype)
            q_grad[:, rows] = torch.bmm(scores_grad, keys)
            _add_to_seen(k_grad, columns, torch.bmm(scores_grad.mT, queries))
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


class _FlashWithPrefixes(torch.autograd.Function):
    """One call for each sequence's own keys, and one for the prefixes.

    The logs of the two softmaxes' sums weigh their outputs. Given the merged output and sum,
    flash's backward gives each call's exact part of the gradient. `varlen_attn` cannot be given
    them, so this calls the two operators beneath it.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
        flash = torch.ops.aten._flash_attention_forward
        (rows, columns, shared), own = spans.by_prefix, slice(spans.keys[-1])
        output, log_sums, *rng_state, _ = flash(
            q, k[own], v[own], *spans.flash_arguments, 0.0, is_causal=True, return_debug_mask=False
        )
        inputs = q.index_select(0, rows), k.index_select(0, columns), v.index_select(0, columns)
        of_prefix, prefix_sums, *_ = flash(
            *inputs, *shared.flash_arguments, 0.0, is_causal=False, return_debug_mask=False
        )
        merged_sums = log_sums.index_select(1, rows).logaddexp(prefix_sums)  # [heads, tokens]
        prefix_share = (prefix_sums - merged_sums).exp().T[:, :, None]
        merged = output.index_select(0, rows).float().lerp_(of_prefix.float(), prefix_share)
        output.index_copy_(0, rows, merged.to(output.dtype))
        log_sums.index_copy_(1, rows, merged_sums)
        ctx.save_for_backward(q, k, v, output, log_sums, *rng_state)
        ctx.spans = spans
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flash, spans = torch.ops.aten._flash_attention_backward, ctx.spans
        q, k, v, output, log_sums, *rng_state = ctx.saved_tensors
        (rows, columns, shared), own = spans.by_prefix, slice(spans.keys[-1])
        inputs = grads[0].contiguous(), q, k[own], v[own], output, log_sums
        q_grad, *own_grads = flash(*inputs, *spans.flash_arguments, 0.0, True, *rng_state)
        from_prefix = flash(
            *(x.index_select(0, rows) for x in (grads[0], q)),
            *(x.index_select(0, columns) for x in (k, v)),
            output.index_select(0, rows),
            log_sums.index_select(1, rows),
            *(*shared.flash_arguments, 0.0, False, *rng_state),
        )
        k_grad, v_grad = (pad(grad, (0, 0, 0, 0, 0, len(k) - own.stop)) for grad in own_grads)
        q_grad.index_add_(0, rows, from_prefix[0])
        k_grad.index_add_(0, columns, from_prefix[1])
        v_grad.index_add_(0, columns, from_prefix[2])
        return q_grad, k_grad, v_grad, None


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans) -> Tensor:
    if any(spans.prefixes):
        return _FlashWithPrefixes.apply(q, k, v.contiguous(), spans)
    output = varlen_attn(q, k, v.contiguous(), *spans.flash_arguments, window_size=(-1, 0), **_GQA)
    assert isinstance(output, Tensor)
    return output


def kernel_error(kernel: Kernel, dim: int, device: torch.device) -> float:
    """How far a kernel in bf16 is from the portable one in fp32, in output and gradients."""
    plain = Spans([0, 5, 45, 48], [0, 5, 75, 108], device)
    sharing = Spans([0, 5, 45, 48], [0, 5, 75, 80], device, [range(0), *[range(80, 108)] * 2])
    generator = torch.Generator().manual_seed(0)
    shapes = [(48, 4, dim), (108, 2, dim), (108, 2, dim), (48, 4, dim)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(device) for shape in shapes)

    def run(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        q, k, v = (x.to(dtype, copy=True).requires_grad_() for x in inputs)
        results = []
        for spans in (plain, sharing):
            output = kernel(q, k, v, spans)
            results += [output.detach(), *torch.autograd.grad(output, (q, k, v), grad.to(dtype))]
        return results

    return relative_error(run(kernel, torch.bfloat16), run(portable_attention, torch.float32))


@cache
def choose_kernel(dim: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    """Flash for bf16 on CUDA, if it agrees with the portable kernel on this GPU and this torch."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return portable_attention
    if passes_check("Flash attention", lambda: kernel_error(flash_attention, dim, device)):
        return flash_attention
    return portable_attention
