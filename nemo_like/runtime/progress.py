"""A progress bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


def headline(row: Mapping[str, float]) -> str:
    shown = {
        "train/loss": "loss {:z.4f}",
        "reward/mean": "reward {:.3f}",
        "val/loss": "val/loss {:.4f}",
        "val/reward": "val/reward {:.3f}",
        "train/tokens_per_s": "{:,.0f} tokens/s",
        "train/mfu": "{:.0%} of peak",
    }
    return "  ".join(form.format(row[name]) for name, form in shown.items() if name in row)


class ProgressDisplay:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._started = done, total, time.monotonic()
        self._bar = None
        if sys.stdout.isatty():
            text = TextColumn("{task.description}")
            self._bar = Progress(BarColumn(20), MofNCompleteColumn(), text, refresh_per_second=1)
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def show(self, row: Mapping[str, float]) -> None:
        step, text = int(row["step"]), headline(row)
        if step > self._first:
            pace = (time.monotonic() - self._started) / (step - self._first)
            text += f"  {timedelta(seconds=round(pace * (self._total - step)))} left"
        else:
            self._started = time.monotonic()
        if self._bar is None or any(name.startswith("val/") for name in row):
            print(f"step {step}/{self._total}  {text}", flush=True)
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=text, refresh=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
