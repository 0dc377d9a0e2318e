"""The LM head: logprobs of target tokens, in memory that does not grow with the vocabulary.

All logits at once, [targets, vocabulary], would be the largest tensor of a step. So the head takes
one block of the vocabulary at a time, and keeps a few sums for each target. It then combines those
over the blocks and over the TP ranks, each of which holds a share of the vocabulary.

Below, z is a logit after the model's scale and soft cap, divided by the temperature, and `total`
sums exp(z) over the vocabulary. Then logprob = z[target] - log(total), and
entropy = log(total) - (the mean of z under the softmax).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.engine.layers.adapters import TableAdapter
from nemo_like.engine.layers.fast_kernel import compiled
from nemo_like.engine.layers.matmul import add_product
from nemo_like.engine.layers.token_rows import TrainedTokenRows

WIDEST_BLOCK = 8192
_WIDTH_STEP = 256  # Every block but the last is a multiple of this.
# The most logits in a block. A CPU wants them in its cache; a GPU wants one width to compile for.
BLOCK_ELEMENTS = {"cpu": 2**20, "cuda": math.inf}
# The sums of hundreds of narrow blocks would pin the heap between the logits that are freed.
_MOST_UNMERGED_BLOCKS = 32
KEPT_BYTES = 2**27  # This much of the logits is kept for backward, which recomputes the rest.


@dataclass(frozen=True)
class LogitTransform:
    """logits = soft_cap * tanh(scale * (hidden @ (weight + adapter).T + bias) / soft_cap)."""

    scale: float = 1.0
    soft_cap: float | None = None
    bias: Tensor | None = None  # This TP rank's rows. Unless it is frozen, it has a `main_grad`.
    adapter: TableAdapter | None = None

    def z_constants(self, temperature: float, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """For `as_z`. As Python numbers, each new temperature would compile the kernels again."""
        divisor = torch.full((1,), temperature / self.scale, device=device)
        if self.soft_cap is None:
            return divisor, None
        return divisor, torch.full((1,), self.soft_cap / temperature, device=device)


PLAIN_LOGITS = LogitTransform()


class HeadTensors(NamedTuple):
    """All that logits are made from, before the scale and the soft cap."""

    hidden: Tensor  # [targets, hidden]
    weight: Tensor  # This TP rank's rows, as are the bias and the adapter's B.
    bias: Tensor | None
    low_rank: Tensor | None  # [targets, rank], from the adapter's A.
    lora_b: Tensor | None

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor, transform: LogitTransform) -> "HeadTensors":
        adapter = transform.adapter
        if adapter is None or not adapter.lora_scale:
            return cls(hidden, weight, transform.bias, None, None)
        return cls(hidden, weight, transform.bias, adapter.low_rank(hidden), adapter.lora_B)

    def logits(self, block: slice) -> Tensor:
        """[targets, width], for a block of the vocabulary."""
        logits = self.hidden @ self.weight[block].T
        if self.bias is not None:
            logits += self.bias[block]
        if self.low_rank is not None and self.lora_b is not None:
            logits.addmm_(self.low_rank, self.lora_b[block].T)
        return logits


class HeadGradients:
    """From the gradient of each block's logits to those of the `HeadTensors`."""

    def __init__(self, head: HeadTensors, trained_rows: TrainedTokenRows | None) -> None:
        self._head = head
        self._trained_rows = trained_rows
        self._hidden_grad = torch.zeros_like(head.hidden, dtype=torch.float32)
        self._low_rank_grad = None
        if head.low_rank is not None:
            self._low_rank_grad = torch.zeros_like(head.low_rank, dtype=torch.float32)

    def add(self, logits_grad: Tensor, block: slice) -> None:
        hidden, weight, bias, low_rank, lora_b = self._head
        add_product(logits_grad, weight[block], self._hidden_grad)
        if weight.requires_grad:
            add_product(logits_grad.T, hidden, vars(weight)["main_grad"][block])
        if bias is not None and bias.requires_grad:
            vars(bias)["main_grad"][block].add_(logits_grad.sum(0, dtype=torch.float32))
        if lora_b is not None:
            add_product(logits_grad, lora_b[block], self._low_rank_grad)
            add_product(logits_grad.T, low_rank, vars(lora_b)["main_grad"][block])
        if self._trained_rows is not None:
            self._trained_rows.add_logit_gradient(block, logits_grad, hidden)

    def for_autograd(self) -> tuple[Tensor | None, ...]:
        """One for each of the `HeadTensors`. Those of weights are in their `main_grad` instead."""
        dtype = self._head.hidden.dtype
        low_rank_grad = None
        if self._low_rank_grad is not None:
            low_rank_grad = self._low_rank_grad.to(dtype)
        return self._hidden_grad.to(dtype), None, None, low_rank_grad, None


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    vocab: int,
    temperature: float = 1.0,
    needs_entropy: bool = False,
    tp: dist.ProcessGroup | None = None,
    trained_rows: TrainedTokenRows | None = None,
    transform: LogitTransform = PLAIN_LOGITS,
    keeps_logits: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The logprob of each of the `tokens`, and the entropy at its position, both in fp32.

    `hidden` is [targets, hidden], and `weight` is this TP rank's rows of the head. Without
    `keeps_logits`, backward recomputes them all, which suits results that may get no gradient.
    """
    if tp is not None and tp.size() == 1:
        tp = None
    tp_rank = 0 if tp is None else tp.rank()
    divisor, z_cap = transform.z_constants(temperature, hidden.device)
    logprobs, entropy = _TargetLogprobs.apply(
        *HeadTensors.of(hidden, weight, transform),
        tokens - tp_rank * len(weight),
        unpadded_rows(weight, vocab, tp_rank),
        divisor,
        z_cap,
        needs_entropy,
        KEPT_BYTES if keeps_logits else 0,
        tp,
        trained_rows,
        None if trained_rows is None else trained_rows.weight,
    )
    if not needs_entropy:
        return logprobs, None
    return logprobs, entropy


def whole_logits(
    hidden: Tensor,
    weight: Tensor,
    vocab: int,
    tp: dist.ProcessGroup,
    transform: LogitTransform = PLAIN_LOGITS,
) -> Tensor:
    """Logits over the whole vocabulary, for sampling a few rows."""
    logits = HeadTensors.of(hidden, weight, transform).logits(slice(None))
    if tp.size() > 1:
        shares = [torch.empty_like(logits) for _ in range(tp.size())]
        dist.all_gather(shares, logits, tp)
        logits = torch.cat(shares, dim=1)
    logits = logits[:, :vocab].float()
    if transform.scale != 1:
        logits = logits * transform.scale
    if transform.soft_cap is not None:
        logits = (logits / transform.soft_cap).tanh() * transform.soft_cap
    return logits


def unpadded_rows(weight: Tensor, vocab: int, tp_rank: int) -> int:
    """How many of a TP rank's rows are real tokens, and not padding that lets TP divide them."""
    return max(0, min(len(weight), vocab - tp_rank * len(weight)))


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low_rank: Tensor | None,
        lora_b: Tensor | None,
        target_rows: Tensor,  # Each target's row of `weight`. It may lie on another TP rank.
        row_count: int,
        divisor: Tensor,  # See `as_z` for these two.
        z_cap: Tensor | None,
        needs_entropy: bool,
        kept_bytes: int,
        tp: dist.ProcessGroup | None,
        trained_rows: TrainedTokenRows | None,
        trained_weight: Tensor | None,  # Unused, but autograd must know that it gets a gradient.
    ) -> tuple[Tensor, Tensor]:
        head = HeadTensors(hidden, weight, bias, low_rank, lora_b)
        zeros = torch.zeros(len(hidden), device=hidden.device)
        # The sums of an empty block come first, because a rank may hold nothing but padding.
        sums_by_block: list[tuple[Tensor, ...]] = [(zeros - torch.inf, zeros, zeros, zeros)]
        kept_logits = []
        free_bytes = kept_bytes if any(ctx.needs_input_grad) else 0
        for block in vocabulary_blocks(hidden, row_count):
            logits = head.logits(block)
            free_bytes -= logits.nbytes
            kept_logits.append(logits if free_bytes >= 0 else None)
            columns = target_rows - block.start
            sums = block_sums(
                logits, columns, divisor=divisor, z_cap=z_cap, needs_entropy=needs_entropy
            )
            sums_by_block.append(sums)
            if len(sums_by_block) > _MOST_UNMERGED_BLOCKS:
                sums_by_block = [_merged(sums_by_block, None)]
        peak, total, weighted_total, target_z = _merged(sums_by_block, tp)
        log_total, mean_z = peak + total.log(), weighted_total / total

        ctx.save_for_backward(*head, target_rows, divisor, z_cap, log_total, mean_z, *kept_logits)
        ctx.row_count = row_count
        ctx.trained_rows = trained_rows
        ctx.set_materialize_grads(False)  # An output that the loss ignores then costs nothing.
        return target_z - log_total, log_total - mean_z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        head = HeadTensors(*saved[:5])
        target_rows, divisor, z_cap, log_total, mean_z, *kept_logits = saved[5:]
        logprob_grad, entropy_grad = grads
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(log_total)
        # Dividing here turns the gradient of z into that of the logits, but for the soft cap.
        by_target = [log_total, logprob_grad / divisor]
        if entropy_grad is not None:
            by_target += [entropy_grad / divisor, mean_z]

        gradients = HeadGradients(head, ctx.trained_rows)
        blocks = vocabulary_blocks(head.hidden, ctx.row_count)
        for block, logits in zip(blocks, kept_logits, strict=True):
            if logits is None:
                logits = head.logits(block)
            columns = target_rows - block.start
            logits_grad = block_gradient(logits, columns, *by_target, divisor=divisor, z_cap=z_cap)
            gradients.add(logits_grad, block)
        return *gradients.for_autograd(), *[None] * 9


def vocabulary_blocks(hidden: Tensor, row_count: int) -> list[slice]:
    """Blocks run along the vocabulary, so each row of the weight's gradient is written once."""
    widest = min(BLOCK_ELEMENTS[hidden.device.type] / max(len(hidden), 1), WIDEST_BLOCK)
    width = max(int(widest) // _WIDTH_STEP, 1) * _WIDTH_STEP
    return [slice(start, min(start + width, row_count)) for start in range(0, row_count, width)]


def as_z(logits: Tensor, divisor: Tensor, z_cap: Tensor | None) -> Tensor:
    """A new tensor in fp32, which the caller may overwrite.

    `divisor` is the temperature over the scale, and `z_cap` the soft cap over the temperature.
    """
    z = logits / divisor
    if z_cap is None:
        return z
    return z.div_(z_cap).tanh_().mul_(z_cap)


@compiled
def block_sums(
    logits: Tensor, columns: Tensor, *, divisor: Tensor, z_cap: Tensor | None, needs_entropy: bool
) -> tuple[Tensor, ...]:
    """Four numbers for each target, from one block's [targets, width] of logits:

    - the largest z, called the peak,
    - the sum of exp(z - peak),
    - the sum of z * exp(z - peak), or 0 if the entropy is not needed,
    - the target's own z, or 0 if its column lies outside the block.
    """
    z = as_z(logits, divisor, z_cap)
    nearest, is_inside = _nearest_columns(columns, z.size(1))
    target_z = (z.gather(1, nearest) * is_inside)[:, 0]
    peak = z.amax(1)
    if needs_entropy:
        exp_z = (z - peak[:, None]).exp_()
        return peak, exp_z.sum(1), z.mul_(exp_z).sum(1), target_z
    exp_z = z.sub_(peak[:, None]).exp_()
    return peak, exp_z.sum(1), torch.zeros_like(peak), target_z


def _merged(
    sums_by_block: list[tuple[Tensor, ...]], tp: dist.ProcessGroup | None
) -> tuple[Tensor, ...]:
    """From several blocks' `block_sums` to those of them all, on all the ranks of `tp`."""
    # Each of these is [blocks, targets].
    peaks, totals, weighted_totals, target_zs = map(torch.stack, zip(*sums_by_block, strict=True))
    peak = peaks.amax(0)
    spans_ranks = tp is not None and len(peak) > 0
    if spans_ranks:
        dist.all_reduce(peak, dist.ReduceOp.MAX, tp)
    # The sums are relative to their own block's peak. Make them relative to the highest.
    scales = (peaks - peak).exp_()
    sums = torch.stack([totals * scales, weighted_totals * scales, target_zs]).sum(1)
    if spans_ranks:
        dist.all_reduce(sums, group=tp)
    return peak, *sums


@compiled
def block_gradient(
    logits: Tensor,
    columns: Tensor,
    log_total: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None = None,
    mean_z: Tensor | None = None,
    *,
    divisor: Tensor,
    z_cap: Tensor | None,
) -> Tensor:
    """The gradient of one block's logits. With p = softmax(z), its two parts are:

    - d logprob / dz = (1 at the target's column) - p
    - d entropy / dz = -p * (z - the mean of z), if the loss uses the entropy.
    """

    def terms_with_p(some_logits: Tensor) -> Tensor:
        z = as_z(some_logits, divisor, z_cap)
        factor = -logprob_grad[:, None]
        if entropy_grad is not None and mean_z is not None:
            factor = factor - entropy_grad[:, None] * (z - mean_z[:, None])
        return z.sub_(log_total[:, None]).exp_().mul_(factor)

    def through_cap(z_grad: Tensor, some_logits: Tensor) -> Tensor:
        if z_cap is not None:
            tanh = as_z(some_logits, divisor, z_cap).div_(z_cap)
            z_grad = z_grad.mul_(1 - tanh * tanh)
        return z_grad.to(logits.dtype)

    # For a likely target, 1 and p nearly cancel. So its column is computed apart, and rounded last.
    nearest, is_inside = _nearest_columns(columns, logits.size(1))
    target_logits = logits.gather(1, nearest)
    target_grad = terms_with_p(target_logits) + logprob_grad[:, None] * is_inside
    grad = through_cap(terms_with_p(logits), logits)
    return grad.scatter_(1, nearest, through_cap(target_grad, target_logits))


def _nearest_columns(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each target's nearest column in the block, and whether it really lies there: [targets, 1].

    Selecting only the targets inside the block would make the host wait to learn their number.
    """
    nearest = columns.clamp(0, width - 1)
    return nearest[:, None], (nearest == columns)[:, None]
