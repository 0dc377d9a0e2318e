"""How far a job may be from transformers in fp32.

A job in fp32 has fixed limits. In bf16 no fixed limit suits all models and batches, so each limit
grows by a multiple of what transformers itself loses in bf16 on the same batch. Throughout, `exact`
is from transformers in fp32. `rounded` is empty for a job in fp32. Otherwise it has the result in
bf16 and, for a model with experts, one with near ties switched. The larger error counts.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_like.algorithms.plain import BySample
from nemo_like.metrics import LOSS, Metrics
from nemo_like.verify.plain_model import PlainResult

SCALAR = 1e-4  # For the loss and the gradient's norm, relative.
GRADIENT = 2e-3  # For a parameter's gradient, relative.
LOGPROBS = 1e-3
ROUNDING_MULTIPLE = 3
_SCALE_MULTIPLE = 2  # Most of an error of rounding is at right angles to the true gradient.


def describe(precision: str) -> str:
    if precision == "bf16":
        return f"{ROUNDING_MULTIPLE} times what transformers itself loses in bf16"
    return (
        f"{SCALAR:g} in loss and norm, {GRADIENT:g} in any parameter's gradient and "
        f"{LOGPROBS:g} in logprobs"
    )


def fault(what: str, error: float, limit: float) -> list[str]:
    """Empty if the error is within its limit, which NaN is not."""
    if error <= limit:
        return []
    return [f"{what} off by {error:.2g}, with a limit of {limit:.2g}"]


def norm(tensors: Iterable[Tensor]) -> float:
    """In fp64, because torch's fp32 norm of a large tensor is off in the fourth digit."""
    return math.sqrt(sum(tensor.double().square().sum().item() for tensor in tensors))


def logprob_error(logprobs: BySample, exact: BySample) -> float:
    """The root mean square, over the targets of the samples that `logprobs` has."""
    gaps = []
    count = 0
    for number, values in logprobs.items():
        if len(values):
            gaps.append(values - exact[number])
            count += len(values)
    return norm(gaps) / math.sqrt(max(count, 1))


def sum_error(sums: Sequence[float], logprobs: BySample) -> float:
    """Of the samples' sums of logprobs, all together. A skipped sample's should be 0."""
    gaps = torch.tensor(sums, dtype=torch.float64)
    for number, values in logprobs.items():
        gaps[number] -= values.double().sum()
    return norm([gaps])


def for_logprobs(exact: BySample, rounded: Sequence[BySample]) -> float:
    error = max((logprob_error(logprobs, exact) for logprobs in rounded), default=0.0)
    return LOGPROBS + ROUNDING_MULTIPLE * error


def for_loss(loss: float) -> float:
    """In fp32. It has a floor, because a policy gradient's loss is often 0."""
    return SCALAR * max(abs(loss), 0.1)


def for_weights(change: float, weights: Iterable[Tensor]) -> float:
    """Both sides take the same gradients, so only the last digit of fp32 may differ."""
    return GRADIENT * change + 2**-23 * norm(weights)


def compare(
    metrics: Metrics,
    gradients: Mapping[str, Tensor],
    clip: float,
    exact: PlainResult,
    rounded: Sequence[PlainResult],
) -> tuple[str, list[str]]:
    """An update's row of figures, and its faults. The job's `gradients` are clipped."""
    job_loss = metrics[LOSS]
    job_norm = metrics["train/grad_norm"]
    plain_loss = exact.loss_terms.sum().item()
    plain_norm = norm(exact.gradients.values())
    unclipping = max(1.0, (job_norm + 1e-6) / clip) if clip else 1.0
    deviations = _deviations(gradients, exact.gradients, unclipping)

    loss_error = norm_error = 0.0
    rounding = dict.fromkeys(deviations, 0.0)
    for result in rounded:
        loss_error = max(loss_error, (result.loss_terms - exact.loss_terms).abs().sum().item())
        gaps = (result.gradients[name] - exact.gradients[name] for name in gradients)
        norm_error = max(norm_error, norm(gaps))
        for name, deviation in _deviations(result.gradients, exact.gradients).items():
            rounding[name] = max(rounding[name], deviation.error)
    loss_limit = for_loss(plain_loss) + ROUNDING_MULTIPLE * loss_error
    norm_limit = SCALAR * plain_norm + norm_error

    vectors = {name for name, gradient in gradients.items() if gradient.dim() == 1}
    faults = fault("the loss", abs(job_loss - plain_loss), loss_limit)
    faults += fault("the gradient's norm", abs(job_norm - plain_norm), norm_limit)
    faults += _gradient_faults(deviations, rounding, vectors)
    worst = max(deviations, key=lambda name: deviations[name].error)
    figures = f"{job_loss:12.6f}{plain_loss:12.6f}{job_norm:12.6f}{plain_norm:12.6f}"
    return f"{figures}  {deviations[worst].error:.1e} in {worst}", faults


class _Deviation(NamedTuple):
    """Of a gradient from the true one, relative to the true one's size."""

    error: float
    scale: float  # Along the true one: 0.2 is 20% too large.


def _deviations(
    gradients: Mapping[str, Tensor], expected: Mapping[str, Tensor], factor: float = 1.0
) -> dict[str, _Deviation]:
    """The experts of a layer are judged together, since one of them may see very few tokens."""
    true_squares: dict[str, float] = defaultdict(float)
    gap_squares: dict[str, float] = defaultdict(float)
    gap_along_true: dict[str, float] = defaultdict(float)
    for name, true in expected.items():
        gap = factor * gradients[name] - true
        pooled_name = re.sub(r"experts\.\d+", "experts.*", name)
        true_squares[pooled_name] += (true * true).sum().item()
        gap_squares[pooled_name] += (gap * gap).sum().item()
        gap_along_true[pooled_name] += (gap * true).sum().item()
    # A gradient that is zero by symmetry is all rounding, and is judged against the others.
    floor = 1e-6 * max(true_squares.values()) + 1e-60
    deviations = {}
    for name, squares in true_squares.items():
        size = max(squares, floor)
        error = math.sqrt(gap_squares[name] / size)
        deviations[name] = _Deviation(error, gap_along_true[name] / size)
    return deviations


def _gradient_faults(
    deviations: Mapping[str, _Deviation], rounding: Mapping[str, float], vectors: set[str]
) -> list[str]:
    """`rounding` is transformers' own error in each parameter, and `vectors` are norms and biases.

    One such error is mostly luck, so it is pooled over a kind: the same parameter in all layers.
    A norm's gradient hangs on a few large channels, so its scale counts only as its kind's median.
    """
    usual_rounding = median([error for error in rounding.values() if error] or [0.0])
    kinds = defaultdict(list)
    for name in deviations:
        kinds[re.sub(r"\.\d+\.", ".*.", name, count=1)].append(name)
    faults = []
    for kind, names in kinds.items():
        errors = [max(usual_rounding, rounding[name]) for name in names]
        error_limit = GRADIENT + ROUNDING_MULTIPLE * max(errors)
        scales = []
        for name, error in zip(names, errors, strict=True):
            deviation = deviations[name]
            scales.append(deviation.scale)
            faults += fault(f"the gradient of {name}", deviation.error, error_limit)
            if name not in vectors:
                limit = GRADIENT + _SCALE_MULTIPLE * error
                faults += fault(f"the size of the gradient of {name}", abs(deviation.scale), limit)
        limit = GRADIENT + _SCALE_MULTIPLE * median(errors)
        faults += fault(f"the size of the gradients of {kind}", abs(median(scales)), limit)
    return faults
