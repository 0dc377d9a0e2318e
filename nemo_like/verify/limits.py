"""How far a job may be from transformers in fp32.

A job in fp32 has fixed limits. In bf16 no fixed limit suits all models and batches, so each limit
grows by a multiple of what transformers itself loses in bf16 on the same batch.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.interfaces import Metrics
from nemo_like.verify.plain_trainer import Outcome

SCALAR, GRADIENT, LOGPROBS = 1e-4, 2e-3, 1e-3  # The first two are relative.
ROUNDING_MULTIPLE = 3
_SCALE_MULTIPLE = 2  # Most of an error of rounding is at right angles to the true gradient.


def root_mean_square(values: Tensor) -> float:
    return values.square().mean().sqrt().item() if len(values) else 0.0


def for_logprobs(exact: Tensor, rounded: Tensor | None) -> float:
    rounding = 0.0 if rounded is None else root_mean_square(rounded - exact)
    return LOGPROBS + ROUNDING_MULTIPLE * rounding


def for_weights(change: float, weights: Iterable[Tensor]) -> float:
    """Both sides take the same gradients, so only the last digit of fp32 may differ."""
    return GRADIENT * change + 2**-23 * _norm(weights)


def fault(what: str, error: float, limit: float) -> list[str]:
    """Empty if the error is within its limit, which NaN is not."""
    return [] if error <= limit else [f"{what} off by {error:.2g}, with a limit of {limit:.2g}"]


class _Deviation(NamedTuple):
    """Of a gradient from the true one, relative to the true one's size."""

    error: float
    scale: float  # Along the true one: 0.2 is 20% too large.


def compare(
    metrics: Metrics,
    gradients: Mapping[str, Tensor],
    clip: float,
    exact: Outcome,
    rounded: Outcome | None,
) -> tuple[str, list[str]]:
    """An update's row of figures, and its faults. The job's `gradients` are clipped."""
    loss, norm = metrics["train/loss"], metrics["train/grad_norm"]
    plain_loss, plain_norm = exact.loss_terms.sum().item(), _norm(exact.gradients.values())
    loss_limit, norm_limit = SCALAR * max(abs(plain_loss), 0.1), SCALAR * plain_norm
    unclipping = max(1.0, (norm + 1e-6) / clip) if clip else 1.0
    found = _deviations(gradients, exact.gradients, unclipping)
    rounding = dict.fromkeys(found, 0.0)
    if rounded is not None:
        loss_limit += ROUNDING_MULTIPLE * (rounded.loss_terms - exact.loss_terms).abs().sum().item()
        norm_limit += _norm(rounded.gradients[name] - x for name, x in exact.gradients.items())
        for name, deviation in _deviations(rounded.gradients, exact.gradients).items():
            rounding[name] = deviation.error
    vectors = {name for name, gradient in gradients.items() if gradient.dim() == 1}
    faults = fault("the loss", abs(loss - plain_loss), loss_limit)
    faults += fault("the gradient's norm", abs(norm - plain_norm), norm_limit)
    faults += _gradient_faults(found, rounding, vectors)
    worst = max(found, key=lambda name: found[name].error)
    figures = "".join(f"{value:12.6f}" for value in (loss, plain_loss, norm, plain_norm))
    return f"{figures}  {found[worst].error:.1e} in {worst}", faults


def _norm(tensors: Iterable[Tensor]) -> float:
    """In fp64, because torch's fp32 norm of a large tensor is off in the fourth digit."""
    return math.sqrt(sum(tensor.double().square().sum().item() for tensor in tensors))


def _deviations(
    gradients: Mapping[str, Tensor], expected: Mapping[str, Tensor], factor: float = 1.0
) -> dict[str, _Deviation]:
    """The experts of a layer are judged together, since one of them may see very few tokens."""
    sums: dict[str, NDArray] = defaultdict(lambda: np.zeros(3))
    for name, true in expected.items():
        gap = factor * gradients[name] - true
        products = [(true * true).sum(), (gap * gap).sum(), (gap * true).sum()]
        sums[re.sub(r"experts\.\d+", "experts.*", name)] += [x.item() for x in products]
    # A gradient that is zero by symmetry is all rounding, and is judged against the others.
    floor = 1e-6 * max(squares for squares, _, _ in sums.values()) + 1e-60
    deviations = {}
    for name, (squares, gap_squares, along) in sums.items():
        size = max(squares, floor)
        deviations[name] = _Deviation(math.sqrt(gap_squares / size), along / size)
    return deviations


def _gradient_faults(
    found: Mapping[str, _Deviation], rounding: Mapping[str, float], vectors: set[str]
) -> list[str]:
    """`rounding` is transformers' own error in each parameter.

    One such figure is mostly luck, so it is pooled over a kind: the same parameter in all layers.
    A norm's gradient hangs on a few large channels, so its scale counts only as its kind's median.
    """
    usual = median([error for error in rounding.values() if error] or [0.0])
    kinds = defaultdict(list)
    for name in found:
        kinds[re.sub(r"layers\.\d+", "layers.*", name)].append(name)
    faults = []
    for kind, names in kinds.items():
        errors = [max(usual, rounding[name]) for name in names]
        limit = GRADIENT + ROUNDING_MULTIPLE * max(errors)
        for name, error in zip(names, errors, strict=True):
            faults += fault(f"the gradient of {name}", found[name].error, limit)
            if name not in vectors:
                scale, allowed = abs(found[name].scale), GRADIENT + _SCALE_MULTIPLE * error
                faults += fault(f"the size of the gradient of {name}", scale, allowed)
        scale = abs(median(found[name].scale for name in names))
        allowed = GRADIENT + _SCALE_MULTIPLE * median(errors)
        faults += fault(f"the size of the gradients of {kind}", scale, allowed)
    return faults
