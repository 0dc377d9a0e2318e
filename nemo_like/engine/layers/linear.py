"""megatron's tensor-parallel linear layers, with optional LoRA adapters.

An adapter adds `scale * B @ A` to a weight. megatron fuses several Hugging Face modules, such as q,
k and v, into one layer. Each of them still gets its own adapter, so that peft can load the result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import linear, one_hot

from nemo_like.engine.layers.adapters import Adaptable


class _LoraLinear(Adaptable):
    """What both of megatron's layers share. Its classes supply these attributes."""

    weight: Tensor
    bias: Tensor | None
    sequence_parallel: bool
    tp_group: ProcessGroup

    @property
    def _can_skip_megatron(self) -> bool:
        """In this case megatron's wrapper does nothing, and its Python time slows decoding."""
        return not torch.is_grad_enabled() and self.bias is None and self.tp_group.size() == 1

    def _create_adapter(self, rank: int, scale: float, module_count: int) -> None:
        outputs, inputs = self.weight.shape
        self.lora_A = torch.nn.Parameter(self.weight.new_empty(module_count * rank, inputs))
        self.lora_B = torch.nn.Parameter(self.weight.new_empty(outputs, rank))
        self.lora_scale = scale


class ColumnLinear(tensor_parallel.ColumnParallelLinear, _LoraLinear):
    """TP splits the outputs, and so B. Every TP rank holds the fused modules' As, stacked."""

    def add_adapter(
        self, rank: int, scale: float, module_count: int, module_of_row: Sequence[int]
    ) -> None:
        """`module_of_row` says which of the fused modules each row of the weight belongs to."""
        self._create_adapter(rank, scale, module_count)
        is_in_module = one_hot(torch.tensor(module_of_row), module_count)
        self._module_mask = is_in_module[:, :, None].to(self.weight)  # [outputs, modules, 1]
        # Under SP each TP rank sees other tokens, so megatron must sum this gradient over TP.
        vars(self.lora_A)["sequence_parallel"] = self.sequence_parallel

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if self._can_skip_megatron:
            output, bias = linear(hidden, self.weight), None
        else:
            output, bias = super().forward(hidden, *args, **kwargs)
        if not self.lora_scale:
            return output, bias
        low_rank = linear(hidden, self.lora_A) * self.lora_scale
        if self.sequence_parallel:
            low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        else:
            low_rank = tensor_parallel.copy_to_tensor_model_parallel_region(low_rank)
        # As [outputs, modules x rank], with zeros where a row meets another module's A. One matmul
        # then serves all the modules.
        block_b = (self.lora_B[:, None] * self._module_mask).flatten(1)
        return output + linear(low_rank, block_b), bias


class RowLinear(tensor_parallel.RowParallelLinear, _LoraLinear):
    """TP splits the inputs, and so A. Every TP rank holds the whole of B."""

    def add_adapter(
        self, rank: int, scale: float, module_count: int, module_of_row: Sequence[int]
    ) -> None:
        """This layer is always a single module, so it has no use for `module_of_row`."""
        self._create_adapter(rank, scale, module_count)
        # Under SP each TP rank sees other tokens, so megatron must sum this gradient over TP.
        vars(self.lora_B)["sequence_parallel"] = self.sequence_parallel

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._can_skip_megatron:
            output, bias = linear(hidden, self.weight), None
        else:
            output, bias = super().forward(hidden)
        if not self.lora_scale:
            return output, bias
        low_rank = linear(hidden, self.lora_A) * self.lora_scale
        if self.sequence_parallel:
            low_rank = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low_rank)
        else:
            low_rank = tensor_parallel.reduce_from_tensor_model_parallel_region(low_rank)
        return output + linear(low_rank, self.lora_B), bias
