"""Norm, rotary embedding and SwiGLU that keep little for backward, and pass over memory few times.

Each pass is one function, which runs as it stands on a CPU and compiled on a GPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nemo_like.engine.cpu.rms_norm import CpuRmsNorm
from nemo_like.engine.layers.fast import compiled


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu:
        return CpuRmsNorm.apply(x, weight, eps)
    return functional.rms_norm(x, weight.shape, weight, eps)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _halves_swapped(x: Tensor) -> Tensor:
    return x.roll(x.size(-1) // 2, -1)


def _rotated(x: Tensor, cos: Tensor, signed_sin: Tensor, norm: Tensor | None, eps: float) -> Tensor:
    # Rounding only once makes the plain and the compiled form, and so sampler and trainer, agree.
    wide = x.float()
    if norm is not None:
        wide = wide * _inverse_rms(wide, eps) * norm
    return torch.addcmul(wide * cos, _halves_swapped(wide), signed_sin).to(x.dtype)


def _norm_backward(grad: Tensor, x: Tensor, norm: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The gradient of the input, and each token's share of the weight's."""
    wide = x.float()
    scale = _inverse_rms(wide, eps)
    normed, normed_grad = wide * scale, grad * norm
    x_grad = scale * (normed_grad - normed * (normed_grad * normed).mean(-1, keepdim=True))
    return x_grad, (grad * normed).sum((1, 2))


@compiled
def rotate_forward(
    heads: Tensor,
    cos: Tensor,
    signed_sin: Tensor,
    *,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    q = _rotated(heads[:, :, :-2], cos, signed_sin, q_norm, eps)
    k = _rotated(heads[:, :, -2:-1], cos, signed_sin, k_norm, eps)
    return q.flatten(1, 2), k.flatten(1, 2), heads[:, :, -1].clone()


@compiled
def rotate_backward(
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    cos: Tensor,
    signed_sin: Tensor,
    *heads: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    """With norms it needs the input `heads`, and also gives each token's share of their gradients.

    The caller adds those up, because a sum over tokens would be compiled for ranges of lengths.
    """

    def turned_back(grad: Tensor) -> Tensor:
        grad = grad.unflatten(1, (v_grad.size(1), -1))
        return torch.addcmul(grad * cos, _halves_swapped(grad), signed_sin, value=-1)

    q_grad, k_grad, shares = turned_back(q_grad), turned_back(k_grad), []
    if q_norm is not None and k_norm is not None:
        q_grad, q_share = _norm_backward(q_grad, heads[0][:, :, :-2], q_norm, eps)
        k_grad, k_share = _norm_backward(k_grad, heads[0][:, :, -2:-1], k_norm, eps)
        shares = [q_share, k_share]
    parts = [q_grad.to(v_grad.dtype), k_grad.to(v_grad.dtype), v_grad[:, :, None]]
    return torch.cat(parts, dim=2), *shares


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        heads: Tensor,
        q_norm: Tensor | None,
        k_norm: Tensor | None,
        angles: tuple[Tensor, Tensor],
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(q_norm, k_norm, *angles, *([] if q_norm is None else [heads]))
        ctx.eps = eps
        return rotate_forward(heads, *angles, q_norm=q_norm, k_norm=k_norm, eps=eps)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q_norm, k_norm, *saved = ctx.saved_tensors
        dense = [grad.contiguous() for grad in grads]
        heads_grad, *shares = rotate_backward(
            *dense, *saved, q_norm=q_norm, k_norm=k_norm, eps=ctx.eps
        )
        if not ctx.needs_input_grad[1]:
            return heads_grad, None, None, None, None
        return heads_grad, shares[0].sum(0), shares[1].sum(0), None, None


def split_and_rotate(
    heads: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    angles: tuple[Tensor, Tensor],
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [tokens, heads, dim], from [tokens, KV heads, group + 2, dim].

    Queries and keys get their RMS norms, if these weights are given, and the rotary embedding.
    """
    return _Rotate.apply(heads, q_norm, k_norm, angles, eps)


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
