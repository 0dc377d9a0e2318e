"""The LM head: logprobs of target tokens, in memory that does not grow with the vocabulary."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.engine.layers.fast import compiled
from nemo_like.engine.layers.matmul import add_product
from nemo_like.engine.layers.trained_rows import TrainedRows

WIDEST_BLOCK = 8192
# Logits alive at once. A CPU wants them in its cache; a GPU wants one width to compile for.
BLOCK_ELEMENTS = {"cpu": 2**20, "cuda": math.inf}
KEPT_BYTES = 2**27  # This much of the logits is kept for backward, which computes the rest.


def _blocks(hidden: Tensor, rows: int) -> Iterator[slice]:
    """Blocks run along the vocabulary, so each row of the weight's gradient is written once."""
    fitting = min(BLOCK_ELEMENTS[hidden.device.type] / max(len(hidden), 1), WIDEST_BLOCK)
    width = max(256, int(fitting) // 256 * 256)
    return (slice(start, min(start + width, rows)) for start in range(0, rows, width))


def _clamped(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each target's nearest column in the block, and whether it really lies there."""
    nearest = columns.clamp(0, width - 1)
    return nearest[:, None], (nearest == columns)[:, None]


@compiled
def block_sums(
    logits: Tensor, columns: Tensor, *, temperature: Tensor, needs_entropy: bool
) -> tuple[Tensor, ...]:
    """For each row: its largest logit, two sums relative to that, and its target's logit or 0.

    The sums are of exp(logit), and of logit x exp(logit).
    """
    logits = logits / temperature  # This also makes them fp32.
    nearest, inside = _clamped(columns, logits.size(1))
    chosen = (logits.gather(1, nearest) * inside)[:, 0]
    peak = logits.amax(1)
    if needs_entropy:
        masses = (logits - peak[:, None]).exp_()
        return peak, masses.sum(1), logits.mul_(masses).sum(1), chosen
    return peak, logits.sub_(peak[:, None]).exp_().sum(1), torch.zeros_like(peak), chosen


@compiled
def block_gradient(
    logits: Tensor,
    columns: Tensor,
    log_total: Tensor,
    logprob_grad: Tensor,
    *entropy_terms: Tensor,
    temperature: Tensor,
) -> Tensor:
    """`entropy_terms` are the entropy's gradient and the mean logit, if the loss uses them."""

    def through_softmax(some_logits: Tensor) -> Tensor:
        tempered, factor = some_logits / temperature, -logprob_grad[:, None]
        if entropy_terms:
            entropy_grad, mean_logit = entropy_terms
            factor = factor - entropy_grad[:, None] * (tempered - mean_logit[:, None])
        return tempered.sub_(log_total[:, None]).exp_().mul_(factor)

    # A likely target's two terms nearly cancel, so they are added before they are rounded.
    nearest, inside = _clamped(columns, logits.size(1))
    of_target = through_softmax(logits.gather(1, nearest)) + logprob_grad[:, None] * inside
    grad = through_softmax(logits).to(logits.dtype)
    return grad.scatter_(1, nearest, of_target.to(logits.dtype))


class _TargetLogprobs(torch.autograd.Function):
    """The weight's gradient goes straight into its fp32 buffer, `main_grad`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        rows: int,
        temperature: Tensor,
        needs_entropy: bool,
        tp: dist.ProcessGroup | None,
        trained_rows: TrainedRows | None,
        rows_weight: Tensor | None,  # Only so that autograd knows that it gets a gradient.
    ) -> tuple[Tensor, Tensor]:
        zeros = torch.zeros(len(hidden), device=hidden.device)
        # An empty block comes first, as a rank may hold only padding.
        by_block: list[tuple[Tensor, ...]] = [(zeros - torch.inf, zeros, zeros, zeros)]
        kept, room = [], KEPT_BYTES if any(ctx.needs_input_grad) else 0
        options = {"temperature": temperature, "needs_entropy": needs_entropy}
        for block in _blocks(hidden, rows):
            logits = hidden @ weight[block].T
            room -= logits.nbytes
            kept.append(logits if room >= 0 else None)
            by_block.append(block_sums(logits, tokens - block.start, **options))
        peaks, totals, weighted, chosen = map(torch.stack, zip(*by_block, strict=True))
        peak = peaks.amax(0)
        if tp is not None and len(hidden):
            dist.all_reduce(peak, dist.ReduceOp.MAX, tp)
        scales = (peaks - peak).exp_()
        sums = torch.stack([totals * scales, weighted * scales, chosen]).sum(1)
        if tp is not None and len(hidden):
            dist.all_reduce(sums, group=tp)
        log_total, mean_logit = peak + sums[0].log(), sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, tokens, temperature, log_total, mean_logit, *kept)
        ctx.rows, ctx.trained_rows = rows, trained_rows
        ctx.set_materialize_grads(False)
        return sums[2] - log_total, log_total - mean_logit

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, tokens, temperature, log_total, mean_logit, *kept = ctx.saved_tensors
        logprob_grad, entropy_grad = grads
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(log_total)
        terms = [log_total, logprob_grad / temperature]
        if entropy_grad is not None:
            terms += [entropy_grad / temperature, mean_logit]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        for block, logits in zip(_blocks(hidden, ctx.rows), kept, strict=True):
            logits = hidden @ weight[block].T if logits is None else logits
            grad = block_gradient(logits, tokens - block.start, *terms, temperature=temperature)
            add_product(grad, weight[block], hidden_grad)
            if ctx.needs_input_grad[1]:
                add_product(grad.T, hidden, weight.main_grad[block])
            if ctx.trained_rows is not None:
                ctx.trained_rows.add_logit_gradient(block, grad, hidden)
        return hidden_grad.to(hidden.dtype), *(None,) * 8


def real_rows(weight: Tensor, vocab: int, tp_rank: int) -> int:
    """How many of a TP rank's rows of the head are not padding."""
    return max(0, min(len(weight), vocab - tp_rank * len(weight)))


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    vocab: int,
    temperature: float = 1.0,
    needs_entropy: bool = False,
    tp: dist.ProcessGroup | None = None,
    trained_rows: TrainedRows | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The logprob of each token, and its position's entropy. `weight` is this TP rank's rows."""
    tp = tp if tp is not None and tp.size() > 1 else None
    rank = 0 if tp is None else tp.rank()
    logprobs, entropy = _TargetLogprobs.apply(
        hidden,
        weight,
        tokens - rank * len(weight),
        real_rows(weight, vocab, rank),
        torch.full((1,), temperature, device=hidden.device),  # A number would be compiled in.
        needs_entropy,
        tp,
        trained_rows,
        None if trained_rows is None else trained_rows.weight,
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
