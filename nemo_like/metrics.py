"""Metrics that say for themselves how they are combined, compared and shown.

Whoever produces a metric declares these things, so that the training loop and the loggers need to
know none by name.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

Metrics = dict[str, float]

LOSS = "train/loss"  # The term of an objective that is minimised.

# How the values of a step's several updates become one. "target_mean" weighs each update by the
# targets that it needed, and "mean" weighs all alike.
Reduction = Literal["mean", "target_mean", "sum", "max"]


@dataclass(frozen=True)
class Metric:
    """A metric that is not declared is logged all the same, with these defaults."""

    name: str
    reduction: Reduction = "mean"
    # A validation metric with a direction can be named by checkpoint.best.
    better: Literal["lower", "higher"] | None = None
    headline: str | None = None  # How the console shows it, such as "reward {:.3f}".
    # The console warns once in a job, when the value first reaches `warn_at`. The text is formatted
    # like the headline, and should name the cure.
    warn_at: float = math.inf
    warning: str | None = None


def plain_numbers(metrics: Metrics) -> Metrics:
    """Users' code also gives NumPy's and torch's scalars, which JSON cannot hold."""
    plain: Metrics = {}
    for name, value in metrics.items():
        plain[name] = value if isinstance(value, int) else float(value)
    return plain


def renamed_if_taken(metrics: Metrics, taken: Collection[str]) -> Metrics:
    """For metrics that users' code names. A name that is one of ours gets `logged/` before it."""
    renamed = {}
    for name, value in metrics.items():
        # Validation adds the names that start with "val/", and wandb those that start with "_".
        if name in taken or name.startswith(("val/", "_")):
            name = f"logged/{name}"
        renamed[name] = value
    return renamed


class MetricLog:
    """Collects the values of one step, and reduces each metric's to one."""

    def __init__(self) -> None:
        self._values: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._reductions: dict[str, Reduction] = {}

    def add(self, metrics: Metrics, reduction: Reduction, weight: float = 1) -> None:
        for name, value in metrics.items():
            self._values[name].append((value, weight))
            self._reductions[name] = reduction

    def extend(self, other: "MetricLog") -> None:
        for name, values in other._values.items():
            self._values[name] += values
        self._reductions |= other._reductions

    def reduced(self) -> Metrics:
        metrics = {}
        for name, weighted_values in self._values.items():
            metrics[name] = _reduce(weighted_values, self._reductions[name])
        return metrics


def _reduce(weighted_values: list[tuple[float, float]], reduction: Reduction) -> float:
    values = [value for value, _ in weighted_values]
    if len(values) == 1:
        return values[0]
    if reduction == "sum":
        return sum(values)
    if reduction == "max":
        return max(values)
    total = total_weight = 0.0
    for value, weight in weighted_values:
        if weight:  # A value without weight may be NaN, which would spoil the total.
            total += value * weight
            total_weight += weight
    if not total_weight:
        return sum(values) / len(values)
    return total / total_weight


class Stopwatch:
    """Adds up the time that is spent in each of several phases."""

    def __init__(self) -> None:
        self.seconds: Metrics = {}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - started
