"""The exact KL divergence between two LM heads, in memory that does not grow with the vocabulary.

As in `lm_head.py`, which defines z, both models' logits are made one block of the vocabulary at a
time. With p = softmax(a) and log_total(a) = log(sum(exp(a))),

    KL(a || b) = (the mean of a - b under p) - log_total(a) + log_total(b).

Each block gives these three numbers for its own tokens, and they merge over blocks and TP ranks.
The forward divergence has the teacher's z as a, and the reverse one the student's.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.engine.layers.fast_kernel import compiled
from nemo_like.engine.layers.lm_head import (
    HeadGradients,
    HeadTensors,
    LogitTransform,
    as_z,
    vocabulary_blocks,
)
from nemo_like.engine.layers.token_rows import TrainedTokenRows

_LOG_OF_NOTHING = -1e30  # With -inf, merging two ranks that hold only padding would give NaN.


class HeadInput(NamedTuple):
    """All that one model's logits are made from."""

    hidden: Tensor  # [targets, hidden]
    weight: Tensor  # This TP rank's rows.
    transform: LogitTransform

    def logits(self, block: slice) -> Tensor:
        return HeadTensors.of(*self).logits(block)


def target_divergences(
    student: HeadInput,
    teacher: HeadInput,
    reverse: bool,
    temperature: float = 1.0,
    tp: dist.ProcessGroup | None = None,
    trained_rows: TrainedTokenRows | None = None,
) -> Tensor:
    """One value for each target, in fp32. Only the student gets a gradient.

    The teacher's rows are for the same tokens as the student's first rows. The student's other
    rows are padding, and take no part.
    """
    device = student.hidden.device
    divisor, z_cap = student.transform.z_constants(temperature, device)
    teacher_divisor, teacher_cap = teacher.transform.z_constants(temperature, device)
    options = {
        "divisor": divisor,
        "z_cap": z_cap,
        "teacher_divisor": teacher_divisor,
        "teacher_cap": teacher_cap,
        "reverse": reverse,
    }
    trained_weight = None if trained_rows is None else trained_rows.weight
    head = HeadTensors.of(*student)
    return _Divergences.apply(*head, teacher, options, tp, trained_rows, trained_weight)


class _Divergences(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low_rank: Tensor | None,
        lora_b: Tensor | None,
        teacher: HeadInput,
        options: dict[str, Any],  # The keywords of both kernels.
        tp: dist.ProcessGroup | None,
        trained_rows: TrainedTokenRows | None,
        trained_weight: Tensor | None,  # Unused, but autograd must know that it gets a gradient.
    ) -> Tensor:
        head = HeadTensors(hidden, weight, bias, low_rank, lora_b)
        # In fp32, the rounding of hundreds of merges would add up.
        sums = torch.zeros(3, len(hidden), dtype=torch.float64, device=hidden.device)
        sums[1:].fill_(_LOG_OF_NOTHING)
        for block in vocabulary_blocks(hidden, len(teacher.weight)):
            of_block = block_sums(head.logits(block), teacher.logits(block), **options)
            sums = _merged(torch.stack([sums, of_block.double()]))
        if tp is not None and tp.size() > 1 and len(hidden):
            by_rank = [torch.empty_like(sums) for _ in range(tp.size())]
            dist.all_gather(by_rank, sums, tp)
            sums = _merged(torch.stack(by_rank))

        ctx.save_for_backward(*head, teacher.hidden, sums.float())
        ctx.teacher_head = teacher.weight, teacher.transform
        ctx.options = options
        ctx.trained_rows = trained_rows
        mean_gap, log_total_a, log_total_b = sums
        return (mean_gap - log_total_a + log_total_b).float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, teacher_hidden, sums = ctx.saved_tensors
        head = HeadTensors(*tensors)
        teacher = HeadInput(teacher_hidden, *ctx.teacher_head)
        # Dividing here turns the gradient of z into that of the logits, but for the soft cap.
        by_target = [grads[0] / ctx.options["divisor"], *sums]
        gradients = HeadGradients(head, ctx.trained_rows)
        for block in vocabulary_blocks(head.hidden, len(teacher.weight)):
            logits = head.logits(block)
            logits_grad = block_gradient(logits, teacher.logits(block), *by_target, **ctx.options)
            gradients.add(logits_grad, block)
        return *gradients.for_autograd(), *[None] * 5


@compiled
def block_sums(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    divisor: Tensor,
    z_cap: Tensor | None,
    teacher_divisor: Tensor,
    teacher_cap: Tensor | None,
    reverse: bool,
) -> Tensor:
    """[3, targets]: the mean of a - b, log_total(a) and log_total(b), within one block."""
    z = as_z(logits, divisor, z_cap)
    teacher_z = as_z(teacher_logits, teacher_divisor, teacher_cap)
    a, b = (z, teacher_z) if reverse else (teacher_z, z)
    gaps = a - b
    peak_a, peak_b = a.amax(1), b.amax(1)
    exp_a = a.sub_(peak_a[:, None]).exp_()
    total_a = exp_a.sum(1)
    total_b = b.sub_(peak_b[:, None]).exp_().sum(1)
    mean_gap = gaps.mul_(exp_a).sum(1) / total_a
    return torch.stack([mean_gap, peak_a + total_a.log(), peak_b + total_b.log()])


def _merged(parts: Tensor) -> Tensor:
    """From the `block_sums` of several parts of the vocabulary, stacked, to those of them all."""
    mean_gap = (parts[:, 0] * parts[:, 1].softmax(0)).sum(0, keepdim=True)
    return torch.cat([mean_gap, parts[:, 1:].logsumexp(0)])


@compiled
def block_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    grad: Tensor,
    mean_gap: Tensor,
    log_total_a: Tensor,
    log_total_b: Tensor,
    *,
    divisor: Tensor,
    z_cap: Tensor | None,
    teacher_divisor: Tensor,
    teacher_cap: Tensor | None,
    reverse: bool,
) -> Tensor:
    """The gradient of one block of the student's logits. With p = softmax(a) and q = softmax(b):

    - d KL / da = p * (a - b - the mean of a - b), if the divergence is the reverse one,
    - d KL / db = q - p, if it is the forward one.
    """
    z = as_z(logits, divisor, z_cap)
    teacher_z = as_z(teacher_logits, teacher_divisor, teacher_cap)
    slope = None if z_cap is None else 1 - (z / z_cap).square_()
    if reverse:
        gaps = (z - teacher_z).sub_(mean_gap[:, None])
        z_grad = z.sub_(log_total_a[:, None]).exp_().mul_(gaps)
    else:
        teacher_p = teacher_z.sub_(log_total_a[:, None]).exp_()
        z_grad = z.sub_(log_total_b[:, None]).exp_().sub_(teacher_p)
    if slope is not None:
        z_grad = z_grad.mul_(slope)
    return z_grad.mul_(grad[:, None]).to(logits.dtype)
