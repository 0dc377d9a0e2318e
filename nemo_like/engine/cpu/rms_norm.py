"""An RMS norm for the CPU that keeps only its input, and one number a token, for backward.

torch's own has a fused kernel on CUDA. On a CPU it is built from small operators, which keep two
fp32 copies of the input.
"""

from typing import Any

import torch
from torch import Tensor


class CpuRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        in_fp32 = hidden.float()
        inverse_rms = torch.linalg.vector_norm(in_fp32, dim=-1, keepdim=True)
        inverse_rms.square_().div_(hidden.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, inverse_rms)
        if in_fp32 is hidden:  # No copy was made, so it must not be changed in place.
            normed = hidden * inverse_rms
        else:
            normed = in_fp32.mul_(inverse_rms).to(hidden.dtype)
        return normed.mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        grad = grads[0].contiguous()
        fp32_weight = weight.float()
        # An RMS norm is a layer norm whose mean is 0, and layer norm's backward has a fused kernel.
        hidden_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            hidden,
            normalized_shape=weight.shape,
            mean=torch.zeros_like(inverse_rms),
            rstd=inverse_rms,
            weight=fp32_weight,
            bias=None,
            output_mask=[True, ctx.needs_input_grad[1], False],
        )
        # That kernel subtracts the gradient that flows through the mean. Add it back.
        hidden_grad += (inverse_rms * (grad * weight).mean(-1, keepdim=True)).to(hidden.dtype)
        return hidden_grad, weight_grad, None
