"""Two cases in which torch's CPU matmuls are needlessly slow."""

import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_FEW_ROWS = 128
_ROW_STEP = 4  # oneDNN keeps a few MB of kernels for each row count that it meets.
REORDERED_BYTES = 2**31

_reordered: dict[tuple[object, ...], Callable[[], Tensor]] = {}


@cache  # The kernels stay registered for as long as the library lives.
def replace_kernels(dtype: torch.dtype) -> torch.library.Library:
    """For a model in fp32, or in bf16 on a CPU without bf16 instructions.

    bf16 is then multiplied in fp32: torch's emulation also sums in fp32 and rounds once, but is
    several times slower. `constant_weights` takes effect too.
    """
    library = torch.library.Library("aten", "IMPL")
    for name in ["mm", "bmm"] if dtype == torch.bfloat16 else ["mm"]:
        stock = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
            library.impl(name, partial(_multiply, stock), "CPU", with_keyset=True)
    return library


@contextmanager
def constant_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """These will not change in the block, so each is put in the kernel's order once.

    Otherwise every matmul does that again, which is much of its time when it has few rows.
    The copies are in fp32, and the first weights get the room.
    """
    usable = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
    room = REORDERED_BYTES if usable else 0
    for weight in weights:
        if weight.dim() == 2 and 4 * weight.numel() <= room:
            room -= 4 * weight.numel()
            _reordered[_identity(weight.T)] = cache(partial(_reorder, weight.detach()))
    try:
        yield
    finally:
        _reordered.clear()


def _identity(matrix: Tensor) -> tuple[object, ...]:
    return matrix.data_ptr(), matrix.shape, matrix.stride()


def _reorder(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.float(), _FEW_ROWS)


def _multiply(stock: Any, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    weight = _reordered.get(_identity(right)) if _reordered and left.dtype == right.dtype else None
    count = left.size(0)
    if weight and 0 < count <= _FEW_ROWS:
        spare = -count % _ROW_STEP
        rows = pad(left.float(), (0, 0, 0, spare)) if spare else left.float()
        product = torch.ops.mkldnn._linear_pointwise(rows, weight(), None, "none", [], "")
        return (product[:count] if spare else product).to(left.dtype)
    if left.dtype == right.dtype == torch.bfloat16:
        return stock.call_boxed(keys, left.float(), right.float()).bfloat16()
    return stock.call_boxed(keys, left, right)
