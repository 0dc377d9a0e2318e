"""Running a rank's microbatches through megatron-core's pipeline schedule."""

from collections.abc import Callable, Sequence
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
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.microbatches import (
    Prefetcher,
    ProcessedTargets,
    get_microbatch_iterator,
    padded_lengths,
)
from nemo_like.engine.scheduling import Schedule
from nemo_like.planning.packing import Packing
from nemo_like.planning.pipeline import interleave_group

Terms = dict[str, Tensor]
# From the last stage's hidden states to scalars, of which "train/loss" is differentiated.
LastStage = Callable[[Tensor, ProcessedTargets], Terms]


def run_passes(
    stages: Sequence[Stage],
    plan: Schedule,
    packing: Packing,
    on_last_stage: LastStage,
    trained: Sequence[torch.nn.Module] | None = None,
    interruptible: bool = False,
) -> list[Terms]:
    """Each microbatch's terms. Given the stages' data-parallel wrappers, it also runs backward.

    megatron's schedule cannot be left midway, so once `interruptible` forward passes are asked to
    stop they compute nothing, and hand on zeros. The caller must then discard the result.
    """
    topology, config = stages[0].topology, stages[0].config
    microbatches = plan.ranks[topology.dp.rank()]
    token_shares = topology.tp.size() if topology.sequence_parallel else 1

    def loss(targets: ProcessedTargets, hidden: Tensor) -> tuple[Tensor, int, Terms]:
        terms = on_last_stage(hidden, targets)
        report = {name: value.detach() for name, value in terms.items()}
        return terms.get("train/loss", hidden), 0, report

    def forward_step(
        iterator: Prefetcher, model: torch.nn.Module
    ) -> tuple[Tensor, Callable[..., Any] | None]:
        microbatch = next(iterator)
        inputs, targets = microbatch.inputs, microbatch.targets
        if interruptible and stage_is_interrupted(topology):
            size = len(inputs.position_ids) // token_shares, 1, config.hidden_size
            return torch.zeros(size, dtype=config.params_dtype, device=topology.device), None
        output = model(inputs.input_ids, inputs.position_ids, inputs.visibility, inputs.padding)
        heartbeat.beat()
        if output.requires_grad:  # A pipeline ends its step with backward passes alone.
            output.register_hook(lambda _: heartbeat.beat())
        iterator.prefetch()
        return output, None if targets is None else partial(loss, targets)

    feeds = []
    for stage in stages:
        role = StageRole(stage.pre_process, stage.post_process)
        feeds.append(get_microbatch_iterator(plan.batch, microbatches, packing, role, topology))
    _, count, size, length = feeds[0]
    config.microbatch_group_size_per_vp_stage = interleave_group(count, topology.pp.size())
    exchange = None
    if topology.pp.size() > 1:
        shares = topology.cp.size() * token_shares
        rows = [sum(padded_lengths(plan.batch, one, packing)) // shares for one in microbatches]
        exchange = PlannedExchange(topology.pp, config, rows)
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iterator for iterator, *_ in feeds],
        model=list(trained or stages),
        num_microbatches=count,
        seq_length=length,
        micro_batch_size=size,
        forward_only=trained is None,
        p2p_communicator=exchange,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(
            ["tp", "cp", "pp", "dp_cp", "embd", "pos_embd"]
        ),
    )
