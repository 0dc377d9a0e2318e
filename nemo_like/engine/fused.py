"""Norm and SwiGLU that keep only their input for backward, and pass over memory few times."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _CpuRmsNorm(torch.autograd.Function):
    """torch's has a fused kernel on CUDA, but on CPU it keeps two fp32 copies of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale = scale.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale if wide is x else wide.mul_(scale).to(x.dtype)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        grad, wide_weight = grads[0].contiguous(), weight.float()
        # Layer norm's fused kernel, told that the mean is 0, differs only by a term of that mean.
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, wide_weight, None,
            [True, ctx.needs_input_grad[1], False],
        )  # fmt: skip
        x_grad += (scale * (grad * weight).mean(-1, keepdim=True)).to(x.dtype)
        return x_grad, weight_grad, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu:
        return _CpuRmsNorm.apply(x, weight, eps)
    return functional.rms_norm(x, weight.shape, weight, eps)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].chunk(2, dim=-1)
        both_grad = torch.empty_like(ctx.saved_tensors[0])
        gate_grad, up_grad = both_grad.chunk(2, dim=-1)
        torch.ops.aten.silu_backward(grads[0] * up, gate, grad_input=gate_grad)
        torch.mul(functional.silu(gate), grads[0], out=up_grad)
        return both_grad


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate_and_up)
