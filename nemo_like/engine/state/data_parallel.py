"""Summing gradients over the replicas of a stage, and gathering the weights that each updated."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from nemo_like.engine.layers.stage import Stage

BUCKET_ELEMENTS: int | None = None  # None leaves it to megatron, which goes by the DP size.


class DataParallel(DistributedDataParallel):
    """Exchanges whole buffers in place, after backward and after the update.

    That suits gloo, whose reduce-scatter and all-gather would copy the model, and a lone replica.
    """

    overlaps = False

    def __init__(self, stage: Stage) -> None:
        config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=self.overlaps,
            overlap_param_gather=self.overlaps,
            bucket_size=BUCKET_ELEMENTS,
        )
        super().__init__(stage.config, config, stage)

    @property
    def all_buffers(self) -> list[Any]:
        return self.buffers + self.expert_parallel_buffers

    def _make_backward_post_hook(self, parameter: Any) -> Callable[..., None]:
        """Unlike megatron's hook, it needs no `grad` from a layer that has filled `main_grad`."""

        def hook(*unused: Any) -> None:
            if parameter.grad is not None and not parameter.grad_added_to_main_grad:
                parameter.main_grad.add_(parameter.grad)
            parameter.grad = None
            if self.overlaps:
                self.param_to_bucket_group[parameter].register_grad_ready(parameter)

        return hook

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        for buffer in self._shared_buffers():
            dist.all_reduce(buffer.grad_data, group=buffer.data_parallel_group)

    def start_gathering(self) -> None:
        """Call when this rank has changed its shard of the weights."""
        for buffer in self._shared_buffers():
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                for owner, shard in enumerate(bucket.param_data.chunk(group.size())):
                    dist.broadcast(shard, group=group, group_src=owner)

    def finish_gathering(self) -> None:
        """Afterwards all weights are whole and current."""

    def _shared_buffers(self) -> list[Any]:
        return [buffer for buffer in self.all_buffers if buffer.data_parallel_group.size() > 1]


class OverlappedDataParallel(DataParallel):
    """Reduces each bucket during the last backward pass, and gathers it during the next forward."""

    overlaps = True
    finish_grad_sync = DistributedDataParallel.finish_grad_sync

    def enable_forward_pre_hook(self) -> None:
        """A module waits for the buckets of its own weights, and starts on the next bucket."""
        for module in self.module.modules():
            if any(weight.requires_grad for weight in module.parameters(recurse=False)):
                module.register_forward_pre_hook(self._make_forward_pre_hook())
        # The LM head's weight is used after the stage, and by no module.
        self.module.register_forward_hook(lambda *_: self.finish_gathering())

    def start_gathering(self) -> None:
        # The buckets are in the order of the backward pass.
        for buckets in (self.bucket_groups, self.expert_parallel_bucket_groups):
            for bucket in buckets:
                bucket.param_gather_dispatched = False
            if buckets:
                buckets[-1].start_param_sync()

    def finish_gathering(self) -> None:
        for bucket in reversed(self.bucket_groups + self.expert_parallel_bucket_groups):
            bucket.finish_param_sync()


def wrap(stage: Stage) -> DataParallel:
    topology = stage.topology
    replicas = topology.replicas.size()
    if stage.architecture.experts:
        replicas = max(replicas, topology.expert_replicas.size())
    overlaps = topology.device.type == "cuda" and replicas > 1
    return OverlappedDataParallel(stage) if overlaps else DataParallel(stage)
