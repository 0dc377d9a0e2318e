"""Two cases in which torch's CPU matmuls are needlessly slow."""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_FEW_ROWS = 64


def has_bf16() -> bool:
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Not in older releases.
    return torch.backends.mkldnn.is_available() and any(
        found.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16")
    )


@cache  # The kernels stay registered for as long as the library lives.
def speed_up(dtype: torch.dtype) -> torch.library.Library:
    """Replace this process's kernels, for a model of this type.

    Without bf16 instructions, bf16 is multiplied in fp32: torch's emulation also sums in fp32 and
    rounds once, but is several times slower. In fp32 a few rows times a weight, as in decoding,
    are up to twice as fast transposed.
    """
    library, names = torch.library.Library("aten", "IMPL"), ["mm"]
    if dtype == torch.bfloat16:
        names = [] if has_bf16() else ["mm", "bmm"]
    for name in names:
        stock = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
            library.impl(name, partial(_multiply, stock), "CPU", with_keyset=True)
    return library


def _multiply(stock: Any, keys: Any, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == right.dtype == torch.bfloat16:
        return _multiply(stock, keys, left.float(), right.float()).bfloat16()
    if left.dim() == 2 and len(left) <= _FEW_ROWS and right.stride(0) == 1:
        return stock.call_boxed(keys, right.T, left.T).T.contiguous()
    return stock.call_boxed(keys, left, right)
