"""AdamW on this rank's shard of megatron-core's buffers, with fp32 master weights.

megatron's own distributed optimizer shards the same way, but builds all its state on the GPU,
which a job that offloads it has no room for.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from nemo_like.config import OptimConfig
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.state.data_parallel import DataParallel, wrap
from nemo_like.engine.state.snapshot import Snapshot
from nemo_like.engine.state.weights import Piece, Placement
from nemo_like.engine.transfer import wait_for_compute

MOMENTS = ("exp_avg", "exp_avg_sq")
# The unit in which the state is offloaded and saved. Pinned memory comes in powers of two.
SEGMENT_ELEMENTS = 2**24
_NORM_BLOCK = {"cpu": 2**16, "cuda": SEGMENT_ELEMENTS}  # A longer sum loses digits on the CPU.


@dataclass(frozen=True)
class _Segment:
    """Consecutive elements of one parameter, which this rank updates."""

    placement: Placement
    start: int
    weight: Tensor  # The model's own, in its dtype.
    grad: Tensor
    state: dict[str, Tensor]  # In fp32: the master "weight" and the moments.

    @property
    def decays(self) -> bool:
        return self.placement.parameter.dim() > 1  # Norms and biases do not.


def _own_ranges(model: DataParallel) -> dict[Tensor, tuple[int, int]]:
    """Each bucket is cut into one shard a replica. This is what ours holds of each parameter."""
    ranges = {}
    for buffer in model.all_buffers:
        group = buffer.data_parallel_group
        for parameter, (start, stop, bucket) in buffer.param_index_map.items():
            bucket_start, bucket_stop = buffer.bucket_indices[bucket]
            size = (bucket_stop - bucket_start) // group.size()
            shard_start = bucket_start + group.rank() * size
            first, end = max(start, shard_start), min(stop, shard_start + size)
            if first < end:
                ranges[parameter] = first - start, end - start
    return ranges


def _segments(placement: Placement, first: int, end: int, offload: bool) -> Iterator[_Segment]:
    parameter = placement.parameter
    width = parameter[0].numel()
    size = max(1, SEGMENT_ELEMENTS // width) * width  # Whole rows make one piece of a checkpoint.
    device = torch.device("cpu") if offload else parameter.device
    pinned = offload and parameter.is_cuda
    for start, stop in pairwise([first, *range(first - first % size + size, end, size), end]):
        weight = parameter.detach().view(-1)[start:stop]
        state = {"weight": weight}
        for name in MOMENTS if weight.dtype == torch.float32 else ("weight", *MOMENTS):
            state[name] = torch.zeros(stop - start, device=device, pin_memory=pinned)
        grad = vars(parameter)["main_grad"].view(-1)[start:stop]
        yield _Segment(placement, start, weight, grad, state)


class ShardedOptimizer:
    """In bf16 the master weights start as zeros: the caller fills them through `pieces`."""

    def __init__(
        self, stages: Sequence[Stage], placements: Sequence[Placement], config: OptimConfig
    ) -> None:
        self._config, self._device = config, stages[0].topology.device
        self.models = [wrap(stage) for stage in stages]
        self.updates = 0
        self.is_updating = False  # If a failure leaves it set, only some weights were updated.
        self.snapshot: Snapshot | None = None  # What a save in the background is still reading.
        self.snapshot_wait_s = 0.0
        ranges: dict[Tensor, tuple[int, int]] = {}
        for model in self.models:
            ranges |= _own_ranges(model)
        self._segments: list[_Segment] = []
        for placement in placements:
            if own := ranges.get(placement.parameter):
                self._segments += _segments(placement, own[0], own[1], config.offload)
        self._norm_blocks = [torch.zeros(1, device=self._device)]  # A rank may hold nothing.
        for segment in self._segments:
            if not segment.placement.is_copy:
                self._norm_blocks += segment.grad.split(_NORM_BLOCK[self._device.type])

    def zero_grad(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()

    def no_sync(self) -> ExitStack:
        """Within it, a backward pass starts no reduction."""
        stack = ExitStack()
        for model in self.models:
            stack.enter_context(model.no_sync())
        return stack

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip and update, unless the gradient is not finite. Returns its norm before clipping."""
        squares = torch.stack(torch._foreach_norm(self._norm_blocks)).double().square().sum()
        dist.all_reduce(squares)
        norm, clip = math.sqrt(squares.item()), self._config.clip_grad
        if not math.isfinite(norm):
            return norm
        if 0 < clip < norm and self._segments:
            torch._foreach_mul_([segment.grad for segment in self._segments], clip / (norm + 1e-6))
        self._release_snapshot()
        self.is_updating = True
        for batch in self._batches():
            self._update(batch, lr)
        self.updates += 1
        self.is_updating = False
        for model in self.models:
            model.start_gathering()
        return norm

    def finish_gathering(self) -> None:
        for model in self.models:
            model.finish_gathering()

    def pieces(self, kind: str) -> Iterator[tuple[Piece, bool]]:
        """This rank's share of "weight", "grad" or a moment, and whether another rank has it."""
        wait_for_compute(self._device)  # The last update may still be writing to them.
        for segment in self._segments:
            values = segment.grad if kind == "grad" else segment.state[kind]
            for piece in segment.placement.pieces(values, segment.start):
                yield piece, segment.placement.is_copy

    @torch.no_grad()
    def restored(self, updates: int) -> None:
        """Call after writing into `pieces`: the model takes the master weights."""
        self.updates = updates
        for segment in self._segments:
            segment.weight.copy_(segment.state["weight"])
        for model in self.models:
            model.start_gathering()

    def _release_snapshot(self) -> None:
        if self.snapshot is not None:
            started = time.perf_counter()
            self.snapshot.release()
            self.snapshot, self.snapshot_wait_s = None, time.perf_counter() - started

    def _batches(self) -> Iterator[list[_Segment]]:
        """The segments that one fused call updates. Offloaded ones visit the device one by one."""
        if self._config.offload:
            yield from ([segment] for segment in self._segments)
            return
        batches: dict[tuple[bool, float], list[_Segment]] = {}
        for segment in self._segments:
            batches.setdefault((segment.decays, segment.placement.lr_factor), []).append(segment)
        yield from batches.values()

    def _update(self, batch: list[_Segment], lr: float) -> None:
        config, on_device = self._config, {}
        for name in batch[0].state:
            on_device[name] = [one.state[name].to(self._device, non_blocking=True) for one in batch]
        steps = torch.full((len(batch),), float(self.updates), device=self._device)
        adamw(
            on_device["weight"],
            [segment.grad for segment in batch],
            on_device["exp_avg"],
            on_device["exp_avg_sq"],
            [],
            list(steps.unbind()),
            fused=True,
            amsgrad=False,
            maximize=False,
            lr=lr * batch[0].placement.lr_factor,
            beta1=config.betas[0],
            beta2=config.betas[1],
            eps=config.eps,
            weight_decay=config.weight_decay if batch[0].decays else 0.0,
        )
        if batch[0].weight.dtype != torch.float32:
            torch._foreach_copy_([segment.weight for segment in batch], on_device["weight"])
        for name, tensors in on_device.items():
            for segment, updated in zip(batch, tensors, strict=True):
                if updated is not segment.state[name]:
                    segment.state[name].copy_(updated, non_blocking=True)
