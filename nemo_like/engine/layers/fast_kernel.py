"""Operations that have a plain form and a fast one, and the check that lets the fast one run.

A fast form depends on the GPU, the driver and the compiler, so none is trusted: it runs only after
it has matched the plain form in this very process.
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
    """A call takes the fast form if it is approved for the first argument's device and dtype."""

    def __init__(self, plain: Callable[..., Result], fast: Callable[..., Result]) -> None:
        self._plain = plain
        self._fast = fast
        self.approved: set[tuple[torch.device, torch.dtype]] = set()

    def __call__(self, first: Tensor, *args: Any, **kwargs: Any) -> Result:
        if (first.device, first.dtype) in self.approved:
            return self._fast(first, *args, **kwargs)
        return self._plain(first, *args, **kwargs)


def compiled(plain: Callable[..., Result]) -> FastKernel[Result]:
    """A decorator. The fast form is torch.compile's, compiled once for every number of tokens.

    Each positional argument must be a tensor with a row for each token. Whatever else the function
    needs must be passed by keyword.
    """

    @cache
    def program() -> Callable[..., Result]:
        return torch.compile(plain, dynamic=False)

    def fast(*by_token: Tensor, **options: Any) -> Result:
        if len(by_token[0]) < 2:  # torch would compile again for no row, and for one.
            return plain(*by_token, **options)
        # Tensors are detached, so that frozen and trained weights share one compilation too.
        by_token = tuple(tensor.detach() for tensor in by_token)
        for name, value in options.items():
            if isinstance(value, Tensor):
                options[name] = value.detach()
        for tensor in by_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return program()(*by_token, **options)

    return FastKernel(plain, fast)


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
    passed = passes_check(name, lambda: relative_error(run(), expected))
    if not passed:
        switch_off()
    return passed


def passes_check(name: str, measure_error: Callable[[], float]) -> bool:
    """Whether a kernel runs and is accurate. If not, a warning says what went wrong."""
    try:
        error = measure_error()
        if error < _TOLERANCE:
            return True
        problem = f"is off by {error:.0%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Compilers and drivers have no common error class.
        reason = str(failure).strip().partition("\n")[0]
        problem = f"failed ({type(failure).__name__}: {reason})"
    logger.warning("%s %s in the start-up check; using the slower kernel.", name, problem)
    return False


def relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest error among the pairs of tensors. It is NaN if any value is."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    errors = []
    for tensor, reference in zip(actual, expected, strict=True):
        errors.append(norm(tensor - reference) / norm(reference))
    return torch.stack(errors).max().item()
