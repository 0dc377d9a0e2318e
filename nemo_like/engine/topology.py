"""This rank's place in the layout, and the process groups that join it to the other ranks.

megatron keeps these in global state. The rest of the engine reads them from one `Topology` instead.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_like import heartbeat
from nemo_like.config.parallel import ParallelConfig
from nemo_like.engine.compat import adapt_megatron, gloo_only_for
from nemo_like.models.architecture import Architecture


@dataclass(frozen=True)
class Topology:
    """On CUDA only `tp`, `pp`, `cp` and, under EP, `replicas` can also carry CPU tensors."""

    device: torch.device
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    cp: dist.ProcessGroup
    dp: dist.ProcessGroup
    replicas: dist.ProcessGroup  # DP x CP: the ranks that hold the same weights, experts aside.
    ep: dist.ProcessGroup
    expert_replicas: dist.ProcessGroup
    sequence_parallel: bool

    @property
    def sequence_shards(self) -> int:
        """Into how many parts sequence parallelism splits the tokens between the layers."""
        return self.tp.size() if self.sequence_parallel else 1

    def replica_of(self, global_rank: int) -> int:
        """Its rank in its own `replicas` group. Ranks are numbered by TP, then CP, DP and PP."""
        return global_rank // self.tp.size() % self.replicas.size()

    def replicas_of_dp_rank(self, dp_rank: int) -> range:
        return range(dp_rank * self.cp.size(), (dp_rank + 1) * self.cp.size())

    @property
    def has_last_stage(self) -> bool:
        return self.pp.rank() == self.pp.size() - 1

    @property
    def leads_weights(self) -> bool:
        """True on one rank for each whole copy of the weights: TP rank 0 of the last stage."""
        return self.tp.rank() == 0 and self.has_last_stage

    @property
    def leads_loss(self) -> bool:
        """True on one of the ranks that compute each microbatch's loss."""
        return self.leads_weights and self.cp.rank() == 0


def create_topology(parallel: ParallelConfig, device: torch.device) -> Topology:
    """A process has one layout. A second call gives the groups of the first."""
    if not parallel_state.is_initialized():
        adapt_megatron()
        _create_groups(parallel, device)
    return Topology(
        device=device,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        replicas=parallel_state.get_data_parallel_group(with_context_parallel=True),
        ep=parallel_state.get_expert_model_parallel_group(),
        expert_replicas=parallel_state.get_expert_data_parallel_group(),
        sequence_parallel=parallel.sequence_parallel,
    )


def forget_topology() -> None:
    """The next `create_topology` may have another layout. Models of this one must not run again."""
    parallel_state.destroy_model_parallel()


def _create_groups(parallel: ParallelConfig, device: torch.device) -> None:
    used_by_hosts = {"TENSOR_MODEL_PARALLEL_GROUP", "PIPELINE_MODEL_PARALLEL_GROUP"}
    used_by_hosts.add("CONTEXT_PARALLEL_GROUP")
    if parallel.ep > 1:
        used_by_hosts.add("DATA_PARALLEL_GROUP_WITH_CP")
    with gloo_only_for(used_by_hosts) if device.type == "cuda" else nullcontext():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=1,
            context_parallel_size=parallel.cp,
            distributed_timeout_minutes=int(heartbeat.GROUP_TIMEOUT.total_seconds() / 60),
            create_gloo_process_groups=False,
            order="tp-cp-ep-dp-pp",  # `Topology.replica_of` relies on it.
        )


def connect(topology: Topology, architecture: Architecture, interleaves: bool) -> None:
    """Have NCCL create every communicator and connection of the job, while the GPU is empty.

    It does so at first use, from memory that torch's allocator may by then have taken.
    """
    groups = [dist.group.WORLD, topology.tp, topology.cp, topology.pp, topology.replicas]
    if architecture.experts:
        groups += [topology.ep, topology.expert_replicas]
    if architecture.tied and topology.pp.rank() in (0, topology.pp.size() - 1):
        groups.append(parallel_state.get_embedding_group())
    for group in groups:
        if (size := dist.get_world_size(group)) > 1:
            values = torch.zeros(size, device=topology.device)
            dist.all_reduce(values, group=group)
            dist.all_gather(list(torch.empty_like(values).split(1)), values[:1], group=group)
    if topology.ep.size() > 1:
        sent, received = torch.zeros(2, topology.ep.size(), device=topology.device)
        dist.all_to_all_single(received, sent, group=topology.ep)
    if topology.pp.size() > 1:
        _connect_stages(topology, interleaves)


def _connect_stages(topology: Topology, interleaves: bool) -> None:
    """Each pair of neighbours in turn, in both directions, and in each way that it will be used."""
    pp = topology.pp
    value = torch.zeros(1, device=topology.device)
    # Interleaving also sends outside batches, and over the world's group if there are two ranks.
    unbatched_groups: list[Any] = []
    if interleaves:
        unbatched_groups = [pp, dist.group.WORLD] if pp.size() == 2 else [pp]
    # The last stage sends to the first under interleaving, and with each token that it samples.
    for first in range(pp.size()):
        pair = first, (first + 1) % pp.size()
        if pp.rank() not in pair:
            continue
        peer = dist.get_global_rank(pp, sum(pair) - pp.rank())
        for sender in pair:
            transfer = dist.isend if pp.rank() == sender else dist.irecv
            works: list[Any] = dist.batch_isend_irecv([dist.P2POp(transfer, value, peer, pp)])
            for group in unbatched_groups:
                works.append(transfer(value, peer, group))
            for work in works:
                work.wait()
