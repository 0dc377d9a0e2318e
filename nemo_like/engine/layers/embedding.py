"""The token embedding, split by rows over TP.

torch's lookup makes a gradient as large as the whole table in every microbatch. This one adds to
`main_grad` only in the rows that it read.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from nemo_like.engine.layers.adapters import TableAdapter
from nemo_like.engine.layers.token_rows import TrainedTokenRows
from nemo_like.engine.topology import Topology


class Embedding(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, pad_id: int | None, topology: Topology) -> None:
        super().__init__()
        self.weight = weight
        self._pad_id = pad_id
        self._topology = topology

    def forward(self, input_ids: Tensor) -> Tensor:
        """Returns [tokens, 1, hidden]. Under SP, those are only this rank's share of the tokens."""
        hidden = look_up_own_rows(self, input_ids, self._pad_id, self._topology.tp.rank())[:, None]
        if self._topology.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(hidden)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(hidden)


def look_up_own_rows(table: Any, input_ids: Tensor, pad_id: int | None, tp_rank: int) -> Tensor:
    """It gives zeros for the tokens that other TP ranks hold, so the results must be summed.

    `table` is the module that has the weight and, under LoRA, any `trained_rows` and `adapter`.
    """
    weight = table.weight
    trained_rows: TrainedTokenRows | None = getattr(table, "trained_rows", None)
    adapter: TableAdapter | None = getattr(table, "adapter", None)
    local_ids = input_ids - tp_rank * len(weight)
    rows = local_ids.clamp(0, len(weight) - 1)
    is_local = rows == local_ids
    gets_grad = is_local
    if pad_id is not None:
        # transformers gives the pad token's lookup no gradient, even where it is real text.
        gets_grad = is_local & (input_ids != pad_id)
    trained_weight = None
    if trained_rows is not None:
        trained_rows(weight)
        trained_weight = trained_rows.weight
    hidden = _Lookup.apply(weight, rows, is_local, gets_grad, trained_rows, trained_weight)
    if adapter is None or not adapter.lora_scale:
        return hidden
    return adapter(
        hidden, lambda lora_b: _Lookup.apply(lora_b, rows, is_local, gets_grad, None, None)
    )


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
