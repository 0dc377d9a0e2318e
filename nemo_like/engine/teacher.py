"""A teacher: a frozen model in the policy's layout, which hands over its last hidden states.

It runs the very microbatches that the policy is about to, so each rank of the last stage ends up
with the states of its own targets. `layers/divergence.py` makes both models' logits from there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.layers.divergence import HeadInput
from nemo_like.engine.layers.lm_head import LogitTransform, unpadded_rows
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.microbatches import ProcessedTargets
from nemo_like.engine.passes import Terms, run_passes
from nemo_like.engine.scheduling import PlacedBatch


class Teacher:
    """All ranks call each method."""

    def __init__(self, stages: Sequence[Stage], student: Stage, reverse: bool) -> None:
        """`student` is the policy's last stage on this rank."""
        self.stages = stages
        self.reverse = reverse
        for stage in stages:
            stage.requires_grad_(False)
            stage.eval()
        self.head: tuple[Tensor, LogitTransform] | None = None  # Only the last stage has one.
        if student.post_process:
            self.head = _head_like_students(stages[-1], student)

    @torch.no_grad()
    def head_inputs(self, batch: PlacedBatch) -> Iterator[HeadInput]:
        """On the last stage, one for each of this rank's microbatches, in their order.

        The states wait on the host, so that the GPU's memory does not grow with the batch.
        """
        states: list[Tensor] = []

        def keep(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            rows = hidden.index_select(0, targets.rows)
            on_host = torch.empty(rows.shape, dtype=rows.dtype, pin_memory=rows.is_cuda)
            # The copy back is queued behind this one, so the host need not wait for either.
            states.append(on_host.copy_(rows, non_blocking=True))
            return {}

        if batch.global_valid_toks:
            interruptible = heartbeat.is_interruptible()
            run_passes(self.stages, batch, keep, interruptible=interruptible, replays_routing=False)
        raise_if_interrupted()
        return map(self._on_device, states)

    def _on_device(self, hidden: Tensor) -> HeadInput:
        assert self.head is not None
        return HeadInput(hidden.to(self.stages[-1].topology.device, non_blocking=True), *self.head)


def _head_like_students(stage: Stage, student: Stage) -> tuple[Tensor, LogitTransform]:
    """The teacher's rows for this TP rank's tokens of the student, as far as both models have them.

    If their vocabularies are padded to different sizes, TP has cut them at different tokens.
    """
    tp = stage.topology.tp
    share = len(student.head_weight)
    vocab = min(stage.architecture.vocab, student.architecture.vocab)
    count = unpadded_rows(student.head_weight, vocab, tp.rank())

    def students_rows(own: Tensor) -> Tensor:
        if tp.size() == 1 or len(own) == share:
            return own.detach()[:count]
        shares = [torch.empty_like(own) for _ in range(tp.size())]
        dist.all_gather(shares, own.detach(), tp)
        return torch.cat(shares)[tp.rank() * share :][:count].clone()

    transform = stage.logit_transform
    if transform.bias is not None:
        transform = replace(transform, bias=students_rows(transform.bias))
    return students_rows(stage.head_weight), transform
