"""Supervised fine-tuning: the mean cross-entropy of the global batch's target tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nemo_like.algorithms.base import validation_batches, with_parts
from nemo_like.data.corpus import Corpus
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import Metrics, Objective, Policy
from nemo_like.sample import Sample


def cross_entropy(samples: Sequence[Sample]) -> Objective:
    count = sum(len(sample.target_positions) for sample in samples)
    return Objective(lambda targets: {"train/loss": -targets.logprobs.sum() / count})


class Sft:
    def __init__(self, corpus: Corpus) -> None:
        self.dataset, self._parts = corpus.train, corpus.validation_parts
        self.records: list[dict[str, Any]] = []

    def step(self, policy: Policy, rows: Sequence[int], step: int, lr: float) -> Metrics:
        samples = [self.dataset.sample(row) for row in rows]
        return policy.train_step(samples, cross_entropy(samples), lr)

    def validate(self, policy: Policy, dataset: Dataset, step: int) -> Metrics:
        losses, counts = np.zeros(len(dataset)), dataset.target_counts
        for rows in validation_batches(dataset):
            logprobs = policy.logprobs([dataset.sample(row) for row in rows])
            np.subtract.at(losses, np.repeat(rows, counts[rows]), logprobs.numpy())
        parts = with_parts("val/loss", self._parts).items()
        return {
            name: float(losses[rows].sum() / max(counts[rows].sum(), 1)) for name, rows in parts
        }
