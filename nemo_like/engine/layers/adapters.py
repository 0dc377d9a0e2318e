"""LoRA's adapter for the embedding and the LM head, and the switch that turns all adapters off.

The others are in `linear.py` and `experts.py`. The memory estimate imports the LM head, and with it
this file, so it must not import megatron.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_like.engine.layers.token_rows import TrainedTokenRows


class Adaptable(torch.nn.Module):
    """A module that may have an adapter, or that is one, in either kind of stage."""

    lora_scale = 0.0  # 0 means that there is no adapter, or that it is switched off.


class TableAdapter(Adaptable):
    """Adds `scale * B @ A` to this TP rank's share of an embedding or LM head.

    B has a row for each of the rank's tokens. Every TP rank holds the whole of A, and computes the
    part of its gradient that comes from those tokens.
    """

    def __init__(self, table: Tensor, rank: int, scale: float) -> None:
        super().__init__()
        self.lora_A = torch.nn.Parameter(table.new_empty(rank, table.size(1)))
        self.lora_B = torch.nn.Parameter(table.new_empty(len(table), rank))
        self.lora_scale = scale

    def forward(self, hidden: Tensor, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        """In the embedding, add to the rows that `look_up` has taken from the table."""
        return torch.addmm(hidden, look_up(self.lora_B), self.lora_A, alpha=self.lora_scale)

    def low_rank(self, hidden: Tensor) -> Tensor:
        """In the LM head, the adapter's part of the logits is this times B's transpose."""
        return linear(hidden, self.lora_A) * self.lora_scale


@contextmanager
def adapters_off(stages: Sequence[torch.nn.Module]) -> Iterator[None]:
    """In this block the stages compute as the base model, so LoRA needs no second copy of it."""
    scales: dict[Adaptable, float] = {}
    trained_rows = []
    for stage in stages:
        for module in stage.modules():
            if isinstance(module, Adaptable):
                scales[module] = module.lora_scale
            elif isinstance(module, TrainedTokenRows):
                trained_rows.append(module)
    try:
        for layer in scales:
            layer.lora_scale = 0.0
        for rows in trained_rows:
            rows.is_on = False
        yield
    finally:
        for layer, scale in scales.items():
            layer.lora_scale = scale
        for rows in trained_rows:
            rows.is_on = True
