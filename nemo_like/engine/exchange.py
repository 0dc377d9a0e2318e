"""Passing activations and gradients between pipeline stages, in shapes known from the plan.

Every microbatch has another length. megatron would send each shape ahead of its tensor, and wait
for the device in order to read it. All stages have the same plan, so they need not.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer import TransformerConfig

_Shape = tuple[int, int, int]


class PlannedExchange(P2PCommunicator):
    def __init__(
        self, pp: dist.ProcessGroup, config: TransformerConfig, rows: Sequence[int]
    ) -> None:
        """`rows` has the number of tokens that this rank holds of each microbatch."""
        super().__init__(pp, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        # Every rank runs its forward passes in this order, and its backward passes too.
        order = get_schedule_table(len(rows), chunks, config.microbatch_group_size_per_vp_stage)

        def arrivals(from_other_end: bool) -> Iterator[_Shape]:
            for microbatch, turn in order:
                # In its last turn, the rank at the other end has the model's end and sends nothing.
                if not (from_other_end and turn == chunks - 1):
                    yield rows[microbatch], 1, config.hidden_size

        self._activations = arrivals(pp.rank() == 0)
        self._gradients = arrivals(pp.rank() == pp.size() - 1)

    def _communicate_shapes(
        self, send_next: Any, send_previous: Any, takes_activations: bool, takes_gradients: bool
    ) -> tuple[_Shape | None, _Shape | None]:
        return (
            next(self._activations) if takes_activations else None,
            next(self._gradients) if takes_gradients else None,
        )
