"""The token embedding, split by rows over TP.

torch's lookup makes a gradient as large as the whole table in every microbatch. This one adds to
`main_grad` only in the rows that it read.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_like.engine.layers.token_rows import TrainedTokenRows
from nemo_like.engine.topology import Topology


class Embedding(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, pad_id: int | None, topology: Topology) -> None:
        super().__init__()
        self.weight = weight
        self.trained_rows: TrainedTokenRows | None = None
        self._pad_id = pad_id
        self._topology = topology

    def forward(self, input_ids: Tensor) -> Tensor:
        """Returns [tokens, 1, hidden]. Under SP, those are only this rank's share of the tokens."""
        # A rank gives zeros for the tokens that other TP ranks hold, and the results are summed.
        local_ids = input_ids - self._topology.tp.rank() * len(self.weight)
        rows = local_ids.clamp(0, len(self.weight) - 1)
        is_local = rows == local_ids
        gets_grad = is_local
        if self._pad_id is not None:
            # transformers gives the pad token's lookup no gradient, even where it is real text.
            gets_grad = is_local & (input_ids != self._pad_id)
        trained_weight = None
        if self.trained_rows is not None:
            self.trained_rows(self.weight)
            trained_weight = self.trained_rows.weight
        hidden = _Lookup.apply(
            self.weight, rows, is_local, gets_grad, self.trained_rows, trained_weight
        )
        hidden = hidden[:, None]
        if self._topology.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(hidden)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        rows: Tensor,
        is_local: Tensor,
        gets_grad: Tensor,
        trained_rows: TrainedTokenRows | None,
        trained_weight: Tensor | None,  # Unused, but autograd must know that it gets a gradient.
    ) -> Tensor:
        ctx.save_for_backward(weight, rows, gets_grad)
        ctx.trained_rows = trained_rows
        return weight.index_select(0, rows).mul_(is_local[:, None])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        weight, rows, gets_grad = ctx.saved_tensors
        if ctx.trained_rows is None:
            weight.main_grad.index_add_(0, rows, grads[0].float() * gets_grad[:, None])
        else:
            ctx.trained_rows.add_lookup_gradient(rows, gets_grad, grads[0])
        return None, None, None, None, None, None
