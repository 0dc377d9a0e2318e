"""Replaces torch's CPU matmuls, for two cases in which they are needlessly slow.

Without bf16 instructions, torch emulates a bf16 matmul. Converting to fp32 is several times faster
and as exact, since both sum in fp32 and round once. And oneDNN first reorders a weight into its
kernel's layout, which is much of a matmul's time when there are few rows, as in decoding.
"""

import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

REORDERED_BYTES = 2**31  # The most memory that reordered copies of weights may take.
_FEW_ROWS = 128  # A matmul with more rows than this does not use those copies.
# Rows are padded to a multiple of this, as oneDNN keeps a few MB of kernels for each row count.
_ROW_STEP = 4

# For each constant weight, a function that makes its reordered copy when it is first needed.
_reordered: dict[tuple[object, ...], Callable[[], Tensor]] = {}


@cache  # The kernels stay registered for as long as the returned library lives.
def replace_kernels(dtype: torch.dtype) -> torch.library.Library:
    """Call this for a model in fp32, or for one in bf16 on a CPU without bf16 instructions."""
    operators = ["mm"]
    if dtype == torch.bfloat16:
        operators.append("bmm")
    library = torch.library.Library("aten", "IMPL")
    for name in operators:
        stock_kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
            library.impl(name, partial(_multiply, stock_kernel), "CPU", with_keyset=True)
    return library


@contextmanager
def constant_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """Promise that these weights do not change in the block, so that each is reordered only once.

    The copies are in fp32. If they do not all fit in REORDERED_BYTES, the first weights get the
    room. This has an effect only in a process that has called `replace_kernels`.
    """
    free_bytes = 0
    if torch.backends.mkldnn.is_available() and platform.machine() == "x86_64":
        free_bytes = REORDERED_BYTES
    for weight in weights:
        copy_bytes = 4 * weight.numel()
        if weight.dim() == 2 and copy_bytes <= free_bytes:
            free_bytes -= copy_bytes
            # A linear layer multiplies by the transpose of its weight.
            _reordered[_view_key(weight.T)] = cache(partial(_reorder, weight.detach()))
    try:
        yield
    finally:
        _reordered.clear()


def _view_key(matrix: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that view the same memory in the same way."""
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def _reorder(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.float(), _FEW_ROWS)


def _multiply(stock_kernel: Any, dispatch_keys: Any, left: Tensor, right: Tensor) -> Tensor:
    if _reordered and left.dtype == right.dtype:
        get_reordered = _reordered.get(_view_key(right))
        if get_reordered and 0 < left.size(0) <= _FEW_ROWS:
            return _multiply_by_reordered(left, get_reordered())
    if left.dtype == right.dtype == torch.bfloat16:
        return stock_kernel.call_boxed(dispatch_keys, left.float(), right.float()).bfloat16()
    return stock_kernel.call_boxed(dispatch_keys, left, right)


def _multiply_by_reordered(left: Tensor, weight: Tensor) -> Tensor:
    row_count = left.size(0)
    padding = -row_count % _ROW_STEP
    rows = left.float()
    if padding:
        rows = pad(rows, (0, 0, 0, padding))
    # The last four arguments say that there is no bias and no activation.
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    if padding:
        product = product[:row_count]
    return product.to(left.dtype)
