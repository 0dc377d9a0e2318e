"""The linear layer inside transformers' layers: split over TP, and with an optional LoRA adapter.

Unlike torch's, it adds its weight's gradient straight to megatron's fp32 buffer.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_like.engine.layers.adapters import Adaptable
from nemo_like.engine.layers.matmul import add_product
from nemo_like.engine.layers.transformers_stage import collectives
from nemo_like.models.tensor_parallel import Split


class ParallelLinear(nn.Linear, Adaptable):
    """An adapter's A has the weight's columns and its B has the rows, so TP splits it alike."""

    tp: dist.ProcessGroup
    split: Split | None
    leaves_block: bool  # Under sequence parallelism, it gives each rank its share of the tokens.
    lora_A: nn.Parameter
    lora_B: nn.Parameter

    def forward(self, input: Tensor) -> Tensor:
        if self.split is Split.SLICED_INPUTS:
            input = input.chunk(self.tp.size(), -1)[self.tp.rank()]
        if torch.is_grad_enabled() and self.weight.requires_grad:
            output = _Product.apply(input, self.weight)
        else:
            output = linear(input, self.weight)
        if self.lora_scale:
            output = output + linear(linear(input, self.lora_A) * self.lora_scale, self.lora_B)
        if self.split in (Split.INPUTS, Split.SLICED_INPUTS):
            if self.leaves_block:
                output = collectives.sum_to_own_tokens(output, self.tp)
            else:
                output = collectives.sum_over_ranks(output, self.tp)
        if self.bias is not None:
            output = output + self.bias
        if self.split is Split.GATHERED_OUTPUTS:
            output = collectives.gather_columns(output, self.tp)
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight  # Recomputation would give a saved one back without its `main_grad`.
        return linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        [inputs], weight = ctx.saved_tensors, ctx.weight
        grad = grads[0].reshape(-1, weight.size(0))
        add_product(grad.T, inputs.reshape(-1, weight.size(1)), weight.main_grad)
        return (grad @ weight).view(inputs.shape), None
