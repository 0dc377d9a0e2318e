"""The LM head: logprobs of target tokens, in memory that does not grow with the vocabulary."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Logits alive at once: a CPU wants them in its cache, a GPU wants few launches.
BLOCK_ELEMENTS = {"cpu": 2**20, "cuda": 2**27}
KEPT_BYTES = 2**27  # Of logits, for backward. The rest are computed again.


def _blocks(hidden: Tensor, rows: int) -> Iterator[slice]:
    """Blocks run along the vocabulary, so each row of the weight's gradient is written once."""
    width = max(256, BLOCK_ELEMENTS[hidden.device.type] // max(len(hidden), 1) // 256 * 256)
    return (slice(start, min(start + width, rows)) for start in range(0, rows, width))


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.to(torch.float32, copy=True)
    return logits if temperature == 1 else logits.div_(temperature)


def _columns(tokens: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Each token's column in the block, and whether it really lies there."""
    columns = tokens - block.start
    clamped = columns.clamp(0, block.stop - block.start - 1)
    return clamped[:, None], clamped == columns


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        rows: int,
        temperature: float,
        needs_entropy: bool,
        tp: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        # A running softmax: the largest logit so far, and sums relative to it.
        sums = torch.zeros(3, len(hidden), device=hidden.device)
        total, weighted, chosen = sums
        peak = torch.full_like(total, -torch.inf)
        kept, room = [], KEPT_BYTES if any(ctx.needs_input_grad) else 0
        for block in _blocks(hidden, rows):
            logits = hidden @ weight[block].T
            room -= logits.nbytes
            kept.append(logits if room >= 0 else None)
            logits = _tempered(logits, temperature)
            columns, inside = _columns(tokens, block)
            chosen += logits.gather(1, columns)[:, 0] * inside
            previous, peak = peak, torch.maximum(peak, logits.amax(1))
            sums[:2] *= (previous - peak).exp_()
            if needs_entropy:
                masses = (logits - peak[:, None]).exp_()
                weighted += logits.mul_(masses).sum(1)
            else:
                masses = logits.sub_(peak[:, None]).exp_()
            total += masses.sum(1)
        if tp is not None and len(hidden):
            previous = peak.clone()
            dist.all_reduce(peak, dist.ReduceOp.MAX, tp)
            sums[:2] *= (previous - peak).exp_()
            dist.all_reduce(sums, group=tp)
        log_total, mean_logit = peak + total.log(), weighted / total
        ctx.save_for_backward(hidden, weight, tokens, log_total, mean_logit, *kept)
        ctx.rows, ctx.temperature = rows, temperature
        ctx.set_materialize_grads(False)
        return chosen - log_total, log_total - mean_logit

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, log_total, mean_logit, *kept = ctx.saved_tensors
        logprob_grad, entropy_grad = (x if x is None else x / ctx.temperature for x in grads)
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(log_total)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            weight_grad[ctx.rows :] = 0
        for block, logits in zip(_blocks(hidden, ctx.rows), kept, strict=True):
            logits = hidden @ weight[block].T if logits is None else logits
            logits = _tempered(logits, ctx.temperature)
            factor = -logprob_grad[:, None]
            if entropy_grad is not None:
                factor = factor - entropy_grad[:, None] * (logits - mean_logit[:, None])
            grad = logits.sub_(log_total[:, None]).exp_().mul_(factor)
            columns, inside = _columns(tokens, block)
            grad = grad.scatter_add_(1, columns, (logprob_grad * inside)[:, None]).to(hidden.dtype)
            hidden_grad += grad @ weight[block]
            if weight_grad is not None:
                weight_grad[block] = grad.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None, None


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    vocab: int,
    temperature: float = 1.0,
    needs_entropy: bool = False,
    tp: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The logprob of each token, and its position's entropy. `weight` is this TP rank's rows."""
    tp = tp if tp is not None and tp.size() > 1 else None
    first = 0 if tp is None else tp.rank() * len(weight)
    real_rows = max(0, min(len(weight), vocab - first))
    logprobs, entropy = _TargetLogprobs.apply(
        hidden, weight, tokens - first, real_rows, temperature, needs_entropy, tp
    )
    return logprobs, entropy if needs_entropy else None


def whole_logits(hidden: Tensor, weight: Tensor, vocab: int, tp: dist.ProcessGroup) -> Tensor:
    """Logits over the whole vocabulary, for sampling a few rows."""
    logits = hidden @ weight.T
    if tp.size() > 1:
        shares = [torch.empty_like(logits) for _ in range(tp.size())]
        dist.all_gather(shares, logits, tp)
        logits = torch.cat(shares, dim=1)
    return logits[:, :vocab].float()
