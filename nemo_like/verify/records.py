"""What the job did, put together from all its ranks so that rank 0 can check it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_like.algorithms.plain import BySample
from nemo_like.interfaces import Objective
from nemo_like.metrics import Metrics
from nemo_like.sample import Sample

# A parameter's name on disk, a region of it, and the values in that region.
Pieces = Sequence[tuple[str, tuple[slice, ...], Tensor]]


@dataclass(frozen=True)
class BatchRecord:
    samples: Sequence[Sample]  # With their tokens.
    inseparable: Sequence[range]  # The runs of samples that no layout divides between microbatches.
    needed: Sequence[int]  # The samples that the engine may not skip.


@dataclass(frozen=True)
class UpdateRecord:
    batch: BatchRecord
    objective: Objective
    # What the loss was given:
    inputs: Mapping[str, BySample]
    logprobs: BySample
    entropies: BySample  # Empty unless the objective needs them.
    divergences: BySample  # Likewise.
    # What came of it:
    metrics: Metrics
    gradients: Pieces  # They are clipped.
    weights: Pieces  # The master weights after the update.
