"""Norm, rotary embedding and SwiGLU that keep little for backward, and pass over memory few times.

Each pass is one function, which runs as it stands on a CPU and compiled on a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nemo_like.engine.fast import compiled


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


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _halves_swapped(x: Tensor) -> Tensor:
    return x.roll(x.size(-1) // 2, -1)


@compiled
def rotate_forward(
    x: Tensor, cos: Tensor, signed_sin: Tensor, *, weight: Tensor | None, eps: float
) -> Tensor:
    # Rounding only once makes the plain and the compiled form, and so sampler and trainer, agree.
    wide = x.float()
    if weight is not None:
        wide = wide * _inverse_rms(wide, eps) * weight
    return torch.addcmul(wide * cos, _halves_swapped(wide), signed_sin).to(x.dtype)


@compiled
def rotate_backward(
    grad: Tensor, cos: Tensor, signed_sin: Tensor, *x: Tensor, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None]:
    """The input `x` is needed only with a norm."""
    wide_grad = torch.addcmul(grad * cos, _halves_swapped(grad), signed_sin, value=-1)
    if weight is None:
        return wide_grad.to(grad.dtype), None
    wide = x[0].float()
    scale = _inverse_rms(wide, eps)
    normed, normed_grad = wide * scale, wide_grad * weight
    x_grad = scale * (normed_grad - normed * (normed_grad * normed).mean(-1, keepdim=True))
    return x_grad.to(grad.dtype), (wide_grad * normed).flatten(0, -2).sum(0).to(weight.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor, weight: Tensor | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(weight, cos, signed_sin, *([] if weight is None else [x]))
        ctx.eps = eps
        return rotate_forward(x, cos, signed_sin, weight=weight, eps=eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        grad = grads[0].contiguous()
        x_grad, weight_grad = rotate_backward(grad, *saved, weight=weight, eps=ctx.eps)
        return x_grad, None, None, weight_grad, None


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The rotary embedding of each head, after an RMS norm if there is a `weight`."""
    return _Rotate.apply(x, cos, signed_sin, weight, eps)


@compiled
def swiglu_forward(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


@compiled
def swiglu_backward(grad: Tensor, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    return torch.cat([gate_grad, functional.silu(gate).mul_(grad)], dim=-1)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return swiglu_forward(both.flatten(0, -2)).unflatten(0, both.shape[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        both = ctx.saved_tensors[0]
        grad = grads[0].contiguous().flatten(0, -2)
        return swiglu_backward(grad, both.flatten(0, -2)).view(both.shape)


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate_and_up)
