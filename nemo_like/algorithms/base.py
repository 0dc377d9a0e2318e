"""What an algorithm consists of. This is all that the training loop knows about any of them.

A step has two halves: `collect` gathers what there is to learn from, and `update` learns from it.
Only the second is given the trainer, so a signal can cut the first one short and leave no trace.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.algorithms.reference import ReferenceLogprobs
from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.errors import UserError
from nemo_like.interfaces import Models, Trainer
from nemo_like.metrics import Metrics, plain_numbers
from nemo_like.rollout.groups import finite_mean

if TYPE_CHECKING:  # Reading a config imports its algorithm, and should not have to wait for these.
    from nemo_like.config.data import DataConfig
    from nemo_like.data.corpus import Corpus
    from nemo_like.data.store.dataset import Dataset
    from nemo_like.models.source import ModelSource


@dataclass(frozen=True)
class RunContext:
    """What an algorithm knows of its run. It is built from this before any weights load."""

    corpus: Corpus
    data_config: DataConfig
    source: ModelSource
    seed: int
    total_steps: int
    batch_size: int
    longest_sample: int  # The most tokens that the job can train in one sample.
    # It is filled before the first step, if the algorithm needs `reference_logprobs`.
    reference: ReferenceLogprobs = field(default_factory=ReferenceLogprobs)


@dataclass
class Experience:
    """What `collect` has gathered for one step."""

    data: Any  # What `update` is given.
    metrics: Metrics = field(default_factory=dict)
    # Metrics from users' code. One whose name is taken gets `logged/` before it.
    logged: Metrics = field(default_factory=dict)
    records: Sequence[dict[str, Any]] = ()  # Completions for people to read, on rank 0.
    is_unscored: bool = False  # There were completions to score, and none got a reward.

    def __post_init__(self) -> None:
        self.metrics = plain_numbers(self.metrics)


@dataclass
class Validation:
    """What `validate` has found. The fields are as in `Experience`."""

    metrics: Metrics
    records: Sequence[dict[str, Any]] = ()
    is_unscored: bool = False

    def __post_init__(self) -> None:
        self.metrics = plain_numbers(self.metrics)
        for name in self.metrics:
            if not name.startswith("val/"):  # It could overwrite a metric in the step's line.
                raise UserError(f"The algorithm's validation metric {name} must start with val/.")


class Algorithm(ABC):
    """The base of every algorithm. Each rank builds one, and calls it with the same arguments."""

    # The schema of its `algorithm.*` keys, whose `needs` declares all that it asks of the job.
    Config: ClassVar[type[AlgorithmConfig]]

    def __init__(self, config: Any, context: RunContext) -> None:
        self.config = config
        self.context = context

    @abstractmethod
    def collect(self, rows: Sequence[int], step: int, models: Models) -> Experience:
        """Gather what there is to learn from these rows of the training data."""

    @abstractmethod
    def update(self, data: Any, models: Models, trainer: Trainer) -> Metrics | None:
        """Make the step's updates. What it returns is logged beside the trainer's own metrics."""

    @abstractmethod
    def validate(self, dataset: Dataset, step: int, models: Models) -> Validation:
        """Score the policy on every row of `dataset`."""

    def plain_formulas(self) -> PlainFormulas | None:
        """Optional: a second, independent version of `update`, for `task=verify` to compare with.

        Without one it checks all but the loss formula. A subclass does not inherit its parent's.
        """
        return None

    def validation_rows(self, metric: str) -> dict[str, slice]:
        """The rows behind a validation metric, and behind its version for each named source."""
        rows = {metric: slice(None)}
        for source, part in self.context.corpus.validation_parts.items():
            rows[f"{metric}/{source}"] = slice(part.start, part.stop)
        return rows

    def validation_means(self, values: Mapping[str, NDArray[np.float64]]) -> Metrics:
        """From each metric's value for each row, or NaN, to its means over `validation_rows`."""
        metrics = {}
        for metric, by_row in values.items():
            for name, rows in self.validation_rows(metric).items():
                metrics[name] = finite_mean(by_row[rows])
        return metrics
