"""megatron-core's DDP and distributed AdamW, with fp32 master weights sharded over DP x CP."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from nemo_like.config import OptimConfig
from nemo_like.engine.compat import typed_as_cuda
from nemo_like.engine.model import Stage
from nemo_like.engine.weights import Piece, Placement

MOMENTS = ("exp_avg", "exp_avg_sq")
_NORM_BLOCK = 2**22  # A longer fp32 sum loses digits on the CPU.


class _CpuDataParallel(DistributedDataParallel):
    """gloo's reduce-scatter and all-gather copy the whole model; these work in place."""

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        for buffer in self._shared_buffers():
            dist.all_reduce(buffer.grad_data, group=buffer.data_parallel_group)

    def start_param_sync(self, *args: Any, **kwargs: Any) -> None:
        for buffer in self._shared_buffers():
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                for owner, shard in enumerate(bucket.param_data.chunk(group.size())):
                    dist.broadcast(shard, group=group, group_src=owner)

    def _shared_buffers(self) -> list[Any]:
        buffers = self.buffers + self.expert_parallel_buffers
        return [buffer for buffer in buffers if buffer.data_parallel_group.size() > 1]


class ShardedOptimizer:
    def __init__(
        self, stages: Sequence[Stage], placements: Sequence[Placement], config: OptimConfig
    ) -> None:
        self._placements, self._clip = placements, config.clip_grad
        self._device = stages[0].topology.device
        self.updates = 0
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True
        )
        wrap = _CpuDataParallel if self._device.type == "cpu" else DistributedDataParallel
        self.models = [wrap(stage.config, ddp_config, stage) for stage in stages]
        optimizer_config = OptimizerConfig(
            lr=config.lr,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=stages[0].config.bf16,
            params_dtype=stages[0].config.params_dtype,
            use_distributed_optimizer=True,
        )
        with typed_as_cuda(placement.parameter for placement in placements):
            self._megatron = get_megatron_optimizer(
                optimizer_config, self.models, use_gloo_process_groups=False
            )
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        for part in self._parts:
            for group in part.optimizer.param_groups:
                # wd_mult is 0 for norms and biases. Only megatron's own scheduler would apply it.
                group.update(weight_decay=config.weight_decay * group["wd_mult"], fused=True)
                for master in group["params"]:
                    moments = {name: torch.zeros_like(master) for name in MOMENTS}
                    step = torch.zeros((), device=master.device)
                    part.optimizer.state[master] = {"step": step, **moments}

    def zero_grad(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip and update, unless the gradient is not finite. Returns its norm before clipping."""
        self._megatron.prepare_grads()
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        for placement, _, master in self._masters():
            if not placement.is_copy and master.grad is not None:
                for block in master.grad.split(_NORM_BLOCK):
                    squares += block.dot(block)
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item())
        if not math.isfinite(norm):
            return norm
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr
                if 0 < self._clip < norm and group["params"]:
                    grads = [master.grad for master in group["params"]]
                    torch._foreach_mul_(grads, self._clip / (norm + 1e-6))
        self._megatron.step_with_ready_grads()
        self.updates += 1
        return norm

    def pieces(self, kind: str) -> Iterator[tuple[Piece, bool]]:
        """This rank's share of "weight", "grad" or a moment, and whether another rank has it."""
        for placement, part, master in self._masters():
            start = part._get_model_param_range_map(placement.parameter)["param"].start
            values = {"weight": master, "grad": master.grad, **part.optimizer.state[master]}[kind]
            for piece in placement.pieces(values, start):
                yield piece, placement.is_copy

    def _masters(self) -> Iterator[tuple[Placement, Any, Tensor]]:
        """Each parameter of which this rank has a shard, its megatron optimizer, and the shard."""
        for placement in self._placements:
            for part in self._parts:
                if place := part.model_param_group_index_map.get(placement.parameter):
                    yield placement, part, part.optimizer.param_groups[place[0]]["params"][place[1]]

    @torch.no_grad()
    def restored(self, updates: int) -> None:
        """Call after writing into `pieces`: the model takes the master weights."""
        self.updates = updates
        for part in self._parts:
            for state in part.optimizer.state.values():
                state["step"].fill_(updates)
            part._copy_main_params_to_model_params()
        for model in self.models:
            model.start_param_sync()
