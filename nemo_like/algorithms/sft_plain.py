"""SFT written a second time, for `task=verify`. It must share no code with `sft.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_like.algorithms.plain import (
    BySample,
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


def sft_formulas(dataset: Dataset) -> PlainFormulas:
    def updates(step: PlainStep) -> list[PlainUpdate]:
        return [_CrossEntropyUpdate([dataset.sample(row) for row in step.rows])]

    return PlainFormulas(updates)


@dataclass
class _CrossEntropyUpdate(PlainUpdate):
    samples: Sequence[Sample]

    def loss(self, job_logprobs: BySample, job_inputs: Mapping[str, BySample]) -> PlainLoss:
        count = sum(int((sample.labels[1:] != IGNORE).sum()) for sample in self.samples)

        def cross_entropy(number: int, scores: PlainScores) -> Tensor:
            return -scores.logprobs / count

        return cross_entropy
