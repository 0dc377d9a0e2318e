"""SwiGLU, the MLP's activation: silu(gate) * up, where gate and up are the halves of its input.

Autograd would also keep silu(gate) for backward. This keeps only the input, and on a GPU its
forward and backward are one compiled kernel each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from nemo_like.engine.layers.fast_kernel import compiled


def swiglu(gate_and_up: Tensor) -> Tensor:
    """From [..., 2 x ffn] to [..., ffn]."""
    return _SwiGlu.apply(gate_and_up)


class _SwiGlu(torch.autograd.Function):
    """Flattens to [tokens, width], so that dense layers and experts share one compilation."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        output = swiglu_forward(gate_and_up.flatten(0, -2))
        return output.unflatten(0, gate_and_up.shape[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        [gate_and_up] = ctx.saved_tensors
        grad = grads[0].contiguous().flatten(0, -2)
        return swiglu_backward(grad, gate_and_up.flatten(0, -2)).view(gate_and_up.shape)


@compiled
def swiglu_forward(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return silu(gate).mul_(up)


@compiled
def swiglu_backward(grad: Tensor, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    up_grad = silu(gate).mul_(grad)
    return torch.cat([gate_grad, up_grad], dim=-1)
