"""A progress bar on a terminal, and plain lines elsewhere.

A bar that redraws itself would fill a job's log file with control characters.
"""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from nemo_like.metrics import Metric
from nemo_like.runtime import train_log

logger = logging.getLogger(__name__)


class ProgressDisplay:
    def __init__(self, done: int, total: int, metrics: Sequence[Metric]) -> None:
        self._first = done
        self._total = total
        self._metrics = metrics
        self._started = time.monotonic()
        self._warned: set[str] = set()
        self._bar = None
        if sys.stdout.isatty():
            text = TextColumn("{task.description}")
            self._bar = Progress(BarColumn(20), MofNCompleteColumn(), text, refresh_per_second=1)
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def show(self, row: Mapping[str, float], stays_on_screen: bool) -> None:
        step = int(row["step"])
        text = self._headline(row)
        if step > self._first:
            pace = (time.monotonic() - self._started) / (step - self._first)
            text += f"  {timedelta(seconds=round(pace * (self._total - step)))} left"
        else:
            self._started = time.monotonic()
        line = f"step {step}/{self._total}  {text}"
        if self._bar is None or stays_on_screen:
            print(line, flush=True)
        else:
            train_log.note(line)
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        self._warn(row)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _warn(self, row: Mapping[str, float]) -> None:
        for metric in self._metrics:
            value = row.get(metric.name, math.nan)
            if metric.warning and value >= metric.warn_at and metric.name not in self._warned:
                self._warned.add(metric.name)
                logger.warning("Step %d: %s", row["step"], metric.warning.format(value))

    def _headline(self, row: Mapping[str, float]) -> str:
        parts = []
        for metric in self._metrics:
            if metric.headline and metric.name in row:
                parts.append(metric.headline.format(row[metric.name]))
        return "  ".join(parts)
