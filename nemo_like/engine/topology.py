"""This rank's place in the layout."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_like.config import ParallelConfig
from nemo_like.engine.compat import adapt_megatron


@dataclass(frozen=True)
class Topology:
    """Each group carries CPU tensors over gloo and CUDA tensors over NCCL."""

    device: torch.device
    tp: dist.ProcessGroup
    pp: dist.ProcessGroup
    cp: dist.ProcessGroup
    dp: dist.ProcessGroup
    replicas: dist.ProcessGroup  # DP x CP: the ranks that hold the same weights, experts aside.
    sequence_parallel: bool

    @property
    def leads_weights(self) -> bool:
        """True on one rank for each whole copy of the weights: TP rank 0 of the last stage."""
        return self.tp.rank() == 0 and self.pp.rank() == self.pp.size() - 1

    @property
    def leads_loss(self) -> bool:
        """True on one of the ranks that compute each microbatch's loss."""
        return self.leads_weights and self.cp.rank() == 0


def create_topology(parallel: ParallelConfig, device: torch.device, timeout_s: float) -> Topology:
    adapt_megatron(device)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=1,
        context_parallel_size=parallel.cp,
        distributed_timeout_minutes=int(timeout_s / 60) + 2,  # The watchdog comes first.
        create_gloo_process_groups=False,
    )
    return Topology(
        device=device,
        tp=parallel_state.get_tensor_model_parallel_group(),
        pp=parallel_state.get_pipeline_model_parallel_group(),
        cp=parallel_state.get_context_parallel_group(),
        dp=parallel_state.get_data_parallel_group(),
        replicas=parallel_state.get_data_parallel_group(with_context_parallel=True),
        sequence_parallel=parallel.sequence_parallel,
    )
