"""Running a rank's microbatches through megatron-core's pipeline schedule.

Logprobs and training both come through here. They differ only in what happens to the last stage's
output, and in whether there is a backward pass.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.engine.broadcast import StageRole
from nemo_like.engine.exchange import PlannedExchange
from nemo_like.engine.interruption import stage_is_interrupted
from nemo_like.engine.layers.routing import ReplayedRouting
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.microbatches import (
    Prefetcher,
    ProcessedTargets,
    StragglerTimer,
    get_microbatch_iterator,
    padded_lengths,
)
from nemo_like.engine.scheduling import PlacedBatch
from nemo_like.metrics import LOSS
from nemo_like.planning.pipeline import interleave_group

Terms = dict[str, Tensor]
# From the last stage's hidden states to scalars, of which the loss is differentiated.
LastStage = Callable[[Tensor, ProcessedTargets], Terms]


def run_passes(
    stages: Sequence[Stage],
    batch: PlacedBatch,
    on_last_stage: LastStage,
    trained: Sequence[torch.nn.Module] | None = None,
    interruptible: bool = False,
    straggler_timer: StragglerTimer = nullcontext,
    replays_routing: bool = True,
) -> list[Terms]:
    """Each microbatch's terms. Given the stages' data-parallel wrappers, it also runs backward.

    megatron's schedule cannot be left midway, so once `interruptible` forward passes are asked to
    stop they compute nothing, and hand on zeros. The caller must then discard the result.
    """
    topology, config = stages[0].topology, stages[0].config
    top_k = stages[0].architecture.experts_per_token

    def loss(targets: ProcessedTargets, hidden: Tensor) -> tuple[Tensor, int, Terms]:
        terms = on_last_stage(hidden, targets)
        report = {name: value.detach() for name, value in terms.items()}
        return terms.get(LOSS, hidden), 0, report

    def forward_step(
        iterator: Prefetcher, model: torch.nn.Module
    ) -> tuple[Tensor, Callable[..., Any] | None]:
        microbatch = next(iterator)
        inputs = microbatch.inputs
        if interruptible and stage_is_interrupted(topology):
            size = len(inputs.position_ids) // topology.sequence_shards, 1, config.hidden_size
            return torch.zeros(size, dtype=config.params_dtype, device=topology.device), None
        routing = None
        if inputs.routing is not None:
            own_tokens = stages[0].sequence_parallel_share(inputs.routing)
            routing = ReplayedRouting(own_tokens.unflatten(1, (-1, top_k)))
        output = model(
            inputs.input_ids, inputs.position_ids, inputs.attention_pattern, inputs.padding, routing
        )
        heartbeat.beat()
        if output.requires_grad:  # A pipeline ends its step with backward passes alone.
            output.register_hook(lambda _: heartbeat.beat())
        iterator.prefetch()
        if microbatch.targets is None:
            return output, None
        return output, partial(loss, microbatch.targets)

    iterators = []
    columns = range(0)
    for stage in stages:
        if replays_routing:
            columns = range(columns.stop, columns.stop + len(stage.layer_range) * top_k)
        role = StageRole(stage.pre_process, stage.post_process, columns)
        iterator, count, size, length = get_microbatch_iterator(
            batch.data, batch.microbatches, batch.packing, role, topology, straggler_timer
        )
        iterators.append(iterator)
    config.microbatch_group_size_per_vp_stage = interleave_group(count, topology.pp.size())
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iterators,
        model=list(trained or stages),
        num_microbatches=count,
        seq_length=length,
        micro_batch_size=size,
        forward_only=trained is None,
        p2p_communicator=_exchange_between_stages(stages[0], batch),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(
            ["tp", "cp", "pp", "dp_cp", "embd", "pos_embd"]
        ),
    )


def _exchange_between_stages(stage: Stage, batch: PlacedBatch) -> PlannedExchange | None:
    topology = stage.topology
    if topology.pp.size() == 1:
        return None
    shards = topology.cp.size() * topology.sequence_shards
    rows = []
    for bundles in batch.microbatches:
        rows.append(sum(padded_lengths(batch.data, bundles, batch.packing)) // shards)
    return PlannedExchange(topology.pp, stage.config, rows)
