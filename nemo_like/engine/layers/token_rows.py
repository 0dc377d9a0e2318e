"""Training a few rows of a frozen embedding or LM head, for `lora.tokens`.

Adapters alone cannot teach a model a token that it has never seen, such as the end of a chat turn.
The memory estimate imports the LM head, and with it this file, so it must not import megatron.
"""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_like.engine.layers.matmul import add_product


class TrainedTokenRows(torch.nn.Module):
    """The trained rows of one table, which is this TP rank's share of an embedding or LM head.

    Each forward pass copies them into the table, so that lookups, logits and decoding need not know
    of them. Every TP rank has a row for each token, but uses only its `local_rows`, which lie in
    its share of the table. The others stay zero, like the vocabulary's padding.
    """

    def __init__(self, table: Tensor, tokens: Sequence[int], tp_rank: int) -> None:
        """`tokens` are sorted."""
        super().__init__()
        self._table_rows = [token - tp_rank * len(table) for token in tokens]
        self._table_rows_on_device = torch.tensor(self._table_rows, device=table.device)
        self.local_rows = self._rows_within(slice(0, len(table)))
        self.weight = torch.nn.Parameter(table.new_empty(len(tokens), table.size(1)))
        # These stand in for the trained rows while the model serves as its own reference.
        self.initial = torch.nn.Parameter(torch.empty_like(self.weight), requires_grad=False)
        self.is_on = True

    def forward(self, table: Tensor) -> None:
        """Copy the rows into the table."""
        rows = self.weight if self.is_on else self.initial
        # Earlier microbatches have saved the table for backward, with these same values. Writing
        # through `data` keeps autograd from objecting.
        table.data.index_copy_(
            0, self._table_rows_on_device[self.local_rows], rows.detach()[self.local_rows]
        )

    def add_lookup_gradient(self, looked_up: Tensor, gets_grad: Tensor, grad: Tensor) -> None:
        """Token i of a microbatch read row `looked_up[i]` of the table, and has `grad[i]`."""
        uses = (self._table_rows_on_device[:, None] == looked_up) & gets_grad  # [rows, tokens]
        add_product(uses.to(grad.dtype), grad, vars(self.weight)["main_grad"])

    def add_logit_gradient(self, block: slice, grad: Tensor, hidden: Tensor) -> None:
        """`grad` is that of the logits `hidden @ table[block].T`."""
        rows = self._rows_within(block)
        if rows.start < rows.stop:
            columns = grad.index_select(1, self._table_rows_on_device[rows] - block.start)
            add_product(columns.T, hidden, vars(self.weight)["main_grad"][rows])

    def _rows_within(self, block: slice) -> slice:
        """Which of the trained rows lie in a block of the table."""
        start = bisect_left(self._table_rows, block.start)
        stop = bisect_left(self._table_rows, block.stop)
        return slice(start, stop)
