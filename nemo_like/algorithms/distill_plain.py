"""Distillation written a second time, for `task=verify`. It must share no code with `distill.py`.

The divergence itself comes from transformers' whole logits, in `verify/plain_model.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nemo_like.algorithms.plain import (
    BySample,
    PlainCompletion,
    PlainFormulas,
    PlainLoss,
    PlainScores,
    PlainStep,
    PlainUpdate,
)
from nemo_like.data.store.dataset import Dataset
from nemo_like.sample import IGNORE, Sample

if TYPE_CHECKING:
    from torch import Tensor


def distill_formulas(dataset: Dataset, temperature: float) -> PlainFormulas:
    def updates(step: PlainStep) -> list[PlainUpdate]:
        samples = [_as_sample(completion) for group in step.groups for completion in group]
        return [_DivergenceUpdate(samples or [dataset.sample(row) for row in step.rows])]

    return PlainFormulas(updates, temperature)


def _as_sample(completion: PlainCompletion) -> Sample:
    input_ids = completion.prompt + completion.tokens
    labels = [IGNORE] * len(completion.prompt) + completion.tokens
    return Sample(np.array(input_ids, np.int32), np.array(labels, np.int32))


@dataclass
class _DivergenceUpdate(PlainUpdate):
    samples: Sequence[Sample]

    def loss(self, job_logprobs: BySample, job_inputs: Mapping[str, BySample]) -> PlainLoss:
        count = sum(sample.target_count for sample in self.samples)

        def mean_divergence(number: int, scores: PlainScores) -> Tensor:
            return scores.divergence / count

        return mean_divergence
