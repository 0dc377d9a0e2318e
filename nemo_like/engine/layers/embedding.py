"""The embedding, split by rows over TP, whose gradient touches only the rows that were used."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_like.engine.layers.trained_rows import TrainedRows
from nemo_like.engine.topology import Topology


class _Lookup(torch.autograd.Function):
    """Adds gradients to the rows that it read. torch's lookup makes one for the whole table."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        rows: Tensor,
        held: Tensor,
        trained: Tensor,
        trained_rows: TrainedRows | None,
        rows_weight: Tensor | None,  # Only so that autograd knows that it gets a gradient.
    ) -> Tensor:
        ctx.save_for_backward(weight, rows, trained)
        ctx.trained_rows = trained_rows
        return weight.index_select(0, rows).mul_(held[:, None])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        weight, rows, trained = ctx.saved_tensors
        if ctx.trained_rows is None:
            weight.main_grad.index_add_(0, rows, grads[0].float() * trained[:, None])
        else:
            ctx.trained_rows.add_lookup_gradient(rows, trained, grads[0])
        return (None,) * 6


class Embedding(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, pad_id: int | None, topology: Topology) -> None:
        super().__init__()
        self.weight, self._pad_id, self._topology = weight, pad_id, topology
        self.trained_rows: TrainedRows | None = None

    def forward(self, input_ids: Tensor) -> Tensor:
        """[tokens, 1, hidden]; under SP, this rank's share of the tokens."""
        wanted = input_ids - self._topology.tp.rank() * len(self.weight)
        rows = wanted.clamp(0, len(self.weight) - 1)
        trained = held = rows == wanted
        if self._pad_id is not None:
            # transformers gives the pad token's lookup no gradient, even where it is real text.
            trained = held & (input_ids != self._pad_id)
        rows_weight = None
        if self.trained_rows is not None:
            self.trained_rows(self.weight)
            rows_weight = self.trained_rows.weight
        hidden = _Lookup.apply(self.weight, rows, held, trained, self.trained_rows, rows_weight)
        hidden = hidden[:, None]
        if self._topology.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(hidden)
