"""The rows of `lora.tokens`. Planning imports the LM head, so this must not import megatron."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_like.engine.layers.matmul import add_product


class TrainedRows(torch.nn.Module):
    """A few trained rows of a frozen embedding or LM head.

    Each forward pass copies them into the table, so that lookups, logits and decoding need not know
    of them. Every TP rank has a row for each token, but uses only the `own` ones, which lie in its
    share of the table. The others stay zero, like the vocabulary's padding.
    """

    def __init__(self, table: Tensor, tokens: Sequence[int], tp_rank: int) -> None:
        """`tokens` are sorted."""
        super().__init__()
        self._table_rows = [token - tp_rank * len(table) for token in tokens]
        self._table_rows_on_device = torch.tensor(self._table_rows, device=table.device)
        self.own = self._within(slice(0, len(table)))
        self.weight = torch.nn.Parameter(table.new_empty(len(tokens), table.size(1)))
        self.initial = torch.nn.Parameter(torch.empty_like(self.weight), requires_grad=False)
        self.is_on = True

    def forward(self, table: Tensor) -> None:
        rows = self.weight if self.is_on else self.initial
        # Through `data`, since earlier microbatches have saved the table, with these same values.
        table.data.index_copy_(0, self._table_rows_on_device[self.own], rows.detach()[self.own])

    def add_lookup_gradient(self, table_rows: Tensor, trained: Tensor, grad: Tensor) -> None:
        """Each token of the microbatch read one of the `table_rows`, and has a row of `grad`."""
        uses = (self._table_rows_on_device[:, None] == table_rows) & trained
        add_product(uses.to(grad.dtype), grad, vars(self.weight)["main_grad"])

    def add_logit_gradient(self, block: slice, grad: Tensor, hidden: Tensor) -> None:
        """`grad` is that of the logits that a block of the table's rows gave for `hidden`."""
        inside = self._within(block)
        if inside.start < inside.stop:
            columns = grad.index_select(1, self._table_rows_on_device[inside] - block.start)
            add_product(columns.T, hidden, vars(self.weight)["main_grad"][inside])

    def _within(self, block: slice) -> slice:
        """Which of the trained rows lie in a block of the table."""
        rows = self._table_rows
        return slice(bisect_left(rows, block.start), bisect_left(rows, block.stop))
