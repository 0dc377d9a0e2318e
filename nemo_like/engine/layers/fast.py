"""Operations that have a plain form and a fast one, and the check that lets the fast one run.

A fast kernel depends on the GPU, the driver and the compiler, so none is trusted: it runs only
after it has matched the plain form in this very process.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TOLERANCE = 0.03  # bf16 rounding gives less than 0.01, and a wrong kernel far more.


class FastKernel(Generic[Result]):
    """The device and the dtype of a call's first argument decide which form it takes."""

    def __init__(self, plain: Callable[..., Result], fast: Callable[..., Result]) -> None:
        self._plain, self._fast = plain, fast
        self.approved: set[tuple[torch.device, torch.dtype]] = set()

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Result:
        is_approved = (first.device, first.dtype) in self.approved
        return (self._fast if is_approved else self._plain)(first, *args, **kwargs)


def compiled(plain: Callable[..., Result]) -> FastKernel[Result]:
    """The fast form is torch.compile's, and one compilation serves every number of tokens.

    Each positional argument has a row for each token. Whatever else is needed comes by keyword.
    """

    @cache
    def program() -> Callable[..., Result]:
        return torch.compile(plain, dynamic=False)

    def fast(*by_token: Tensor, **others: Any) -> Result:
        if len(by_token[0]) < 2:  # torch would compile again for no row, and for one.
            return plain(*by_token, **others)
        # Detached, so that frozen and trained weights share one compilation too.
        by_token = tuple(tensor.detach() for tensor in by_token)
        for name, value in others.items():
            if isinstance(value, Tensor):
                others[name] = value.detach()
        for tensor in by_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return program()(*by_token, **others)

    return FastKernel(plain, fast)


def relative_error(got: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest error among the tensors. It is NaN if any value is."""
    errors, norm = [], partial(torch.linalg.vector_norm, dtype=torch.float32)
    for ours, plain in zip(got, expected, strict=True):
        errors.append(norm(ours - plain) / norm(plain))
    return torch.stack(errors).max().item()


def passes_check(name: str, measure_error: Callable[[], float]) -> bool:
    try:
        if (error := measure_error()) < _TOLERANCE:
            return True
        problem = f"is off by {error:.0%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Compilers and drivers have no common error class.
        reason = str(failure).strip().partition("\n")[0]
        problem = f"failed ({type(failure).__name__}: {reason})"
    logger.warning("%s %s in the start-up check; using the slower kernel.", name, problem)
    return False


def approve(
    name: str,
    kernels: Sequence[FastKernel],
    run: Callable[[], Sequence[Tensor]],
    device: torch.device,
) -> bool:
    """Switch the kernels on for bf16, if `run` gives the same results with them as without."""
    key = device, torch.bfloat16

    def switch_off() -> None:
        for kernel in kernels:
            kernel.approved.discard(key)

    switch_off()
    expected = run()
    for kernel in kernels:
        kernel.approved.add(key)
    if not (passed := passes_check(name, lambda: relative_error(run(), expected))):
        switch_off()
    return passed
