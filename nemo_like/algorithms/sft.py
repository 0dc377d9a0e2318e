"""Supervised fine-tuning: minimise the mean cross-entropy of the global batch's target tokens.

Every target weighs the same, whichever sample or microbatch it is in. This is also the shortest
example of a whole algorithm.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nemo_like.algorithms.base import Algorithm, Experience, Validation
from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.algorithms.sft_plain import sft_formulas
from nemo_like.config.algorithm import AlgorithmConfig, Needs
from nemo_like.config.fields import setting
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Batch, Models, Objective, Targets, Trainer
from nemo_like.metrics import LOSS, Metric
from nemo_like.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SftConfig(AlgorithmConfig):
    """Supervised fine-tuning has nothing to set. See docs/data.md for what it trains on."""

    name: str = setting("sft", "The algorithm's name, which the group `algorithm=` sets.")

    @property
    def needs(self) -> Needs:
        return Needs("samples", [Metric("val/loss", better="lower", headline="val/loss {:.4f}")])


class Sft(Algorithm):
    Config = SftConfig

    def collect(self, rows: Sequence[int], step: int, models: Models) -> Experience:
        dataset = self.context.corpus.train
        return Experience([dataset.sample(row) for row in rows])

    def update(self, data: Sequence[Sample], models: Models, trainer: Trainer) -> None:
        batch = trainer.place(data)
        trainer.update(batch, cross_entropy(batch))

    def validate(self, dataset: Dataset, step: int, models: Models) -> Validation:
        losses = np.zeros(len(dataset))
        for rows in dataset.row_ranges(VALIDATION_ROWS):
            samples = [dataset.sample(row) for row in rows]
            losses[rows] = -models.policy.logprobs(samples).sums
        metrics = {}
        for name, part in self.validation_rows("val/loss").items():
            metrics[name] = float(losses[part].sum() / max(dataset.target_counts[part].sum(), 1))
        return Validation(metrics)

    def plain_formulas(self) -> PlainFormulas:
        return sft_formulas(self.context.corpus.train)


def cross_entropy(batch: Batch) -> Objective:
    def terms(targets: Targets) -> dict[str, Tensor]:
        return {LOSS: -targets.logprobs.sum() / batch.global_valid_toks}

    return Objective(terms)
