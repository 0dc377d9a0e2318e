"""LoRA on megatron's parallel linear layers, with one adapter for each Hugging Face module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import linear, one_hot

from nemo_like.engine.layers.trained_rows import TrainedRows


class _Adapted(torch.nn.Module):
    weight: Tensor
    bias: Tensor | None
    sequence_parallel: bool
    tp_group: ProcessGroup
    scale = 0.0  # No adapter, or one that is switched off.

    @property
    def _is_plain(self) -> bool:
        """Megatron's wrappers then add only host time, of which decoding has none to spare."""
        return not torch.is_grad_enabled() and self.bias is None and self.tp_group.size() == 1

    def _add_adapter(self, rank: int, scale: float, parts: int) -> None:
        rows, columns = self.weight.shape
        self.lora_A = torch.nn.Parameter(self.weight.new_empty(parts * rank, columns))
        self.lora_B = torch.nn.Parameter(self.weight.new_empty(rows, rank))
        self.scale = scale


class ColumnLinear(tensor_parallel.ColumnParallelLinear, _Adapted):
    """Fuses modules, such as q, k and v. Their As are stacked and whole; B splits as the weight."""

    def adapt(self, rank: int, scale: float, parts: int, part_of_row: Sequence[int]) -> None:
        self._add_adapter(rank, scale, parts)
        self._row_uses = one_hot(torch.tensor(part_of_row), parts)[:, :, None].to(self.weight)
        vars(self.lora_A)["sequence_parallel"] = self.sequence_parallel

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        output, bias = (
            (linear(x, self.weight), None)
            if self._is_plain
            else super().forward(x, *args, **kwargs)
        )
        if not self.scale:
            return output, bias
        low = linear(x, self.lora_A) * self.scale
        if self.sequence_parallel:
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        else:
            low = tensor_parallel.copy_to_tensor_model_parallel_region(low)
        return output + linear(low, (self.lora_B[:, None] * self._row_uses).flatten(1)), bias


class RowLinear(tensor_parallel.RowParallelLinear, _Adapted):
    """A is split as the weight; B is whole."""

    def adapt(self, rank: int, scale: float, parts: int, part_of_row: Sequence[int]) -> None:
        self._add_adapter(rank, scale, parts)
        vars(self.lora_B)["sequence_parallel"] = self.sequence_parallel

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        output, bias = (linear(x, self.weight), None) if self._is_plain else super().forward(x)
        if not self.scale:
            return output, bias
        low = linear(x, self.lora_A) * self.scale
        if self.sequence_parallel:
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
        else:
            low = tensor_parallel.reduce_from_tensor_model_parallel_region(low)
        return output + linear(low, self.lora_B), bias


@contextmanager
def adapters_off(stages: Sequence[torch.nn.Module]) -> Iterator[None]:
    modules = [module for stage in stages for module in stage.modules()]
    scales = {module: module.scale for module in modules if isinstance(module, _Adapted)}
    trained_rows = [module for module in modules if isinstance(module, TrainedRows)]
    try:
        for module in scales:
            module.scale = 0.0
        for rows in trained_rows:
            rows.is_on = False
        yield
    finally:
        for module, scale in scales.items():
            module.scale = scale
        for rows in trained_rows:
            rows.is_on = True
