"""Makes the backward pass of torch's layer norm on a CPU compute in fp32, as it does on a GPU.

The stock kernel adds each token's share of the weight's gradient to a sum in bf16, so the error
grows with the microbatch. The RMS norm in `rms_norm.py` uses this kernel too.
"""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

_OPERATOR = "native_layer_norm_backward"


@cache  # The kernel stays registered for as long as the returned library lives.
def sum_norm_gradients_in_fp32() -> torch.library.Library:
    stock_kernel = torch.library.get_kernel(f"aten::{_OPERATOR}", "CPU")
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        library.impl(_OPERATOR, partial(_in_fp32, stock_kernel), "CPU", with_keyset=True)
    return library


def _in_fp32(stock_kernel: Any, dispatch_keys: Any, grad: Tensor, *others: Any) -> Any:
    """Autograd rounds the gradients of the weight and the bias to their own types."""
    widened = []
    for argument in (grad, *others):
        is_bf16 = isinstance(argument, Tensor) and argument.dtype == torch.bfloat16
        widened.append(argument.float() if is_bf16 else argument)
    hidden_grad, weight_grad, bias_grad = stock_kernel.call_boxed(dispatch_keys, *widened)
    if hidden_grad is not None:
        hidden_grad = hidden_grad.to(grad.dtype)
    return hidden_grad, weight_grad, bias_grad
