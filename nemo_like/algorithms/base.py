"""What the training loop needs from an algorithm, and what algorithms share."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Metrics, Policy


class Algorithm(Protocol):
    records: list[dict[str, Any]]  # Completions worth keeping from the latest call, if any.

    def step(self, policy: Policy, rows: Sequence[int], step: int, lr: float) -> Metrics:
        """Train on these rows of the training data."""

    def validate(self, policy: Policy, dataset: Dataset, step: int) -> Metrics: ...


class Phases:
    """Where the time of a step goes."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        name, started = f"time/{phase}_s", time.perf_counter()
        yield
        self.metrics[name] = self.metrics.get(name, 0.0) + time.perf_counter() - started


def validation_batches(dataset: Dataset) -> Iterator[range]:
    for start in range(0, len(dataset), VALIDATION_ROWS):
        yield range(start, min(start + VALIDATION_ROWS, len(dataset)))


def with_parts(metric: str, parts: Mapping[str, range]) -> dict[str, slice]:
    """The rows behind a validation metric, and behind its version for each source."""
    by_source = {f"{metric}/{name}": slice(rows.start, rows.stop) for name, rows in parts.items()}
    return {metric: slice(None), **by_source}
