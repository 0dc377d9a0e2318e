"""Where each step's metrics go: metrics.jsonl, wandb and the console."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from nemo_like.config import Config
from nemo_like.runtime.durable import replace_text, writing
from nemo_like.runtime.progress import ProgressDisplay
from nemo_like.runtime.rank import on_abort
from nemo_like.runtime.run_state import RunState
from nemo_like.runtime.wandb_run import as_table, run_id, start_wandb

logger = logging.getLogger(__name__)

Records = Sequence[Mapping[str, Any]]

_SUMMARISED = ("train/loss", "reward/mean", "val/loss", "val/reward")


def _forget_after(run_dir: Path, step: int) -> None:
    """Drop what a resume from `step` will write again."""
    path, kept = run_dir / "metrics.jsonl", []
    for line in path.read_text(errors="replace").splitlines() if step and path.exists() else []:
        with suppress(ValueError):  # A kill may have torn the last line.
            if json.loads(line)["step"] <= step:
                kept.append(line + "\n")
    replace_text(path, "".join(kept))
    for later in run_dir.glob("completions/*-step-*.jsonl"):
        if int(later.stem.rpartition("-")[2]) > step:
            later.unlink()


def _json_ready(row: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def write_records(path: Path, rows: Records) -> None:
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps(_json_ready(row), ensure_ascii=False, default=str) for row in rows)
    replace_text(path, "".join(f"{line}\n" for line in lines))


class Report:
    """Does nothing except on the one rank that `writes`."""

    def __init__(
        self, config: Config, run_dir: Path, state: RunState, total_steps: int, writes: bool
    ) -> None:
        self._writes = writes
        if not writes:
            return
        self._path = run_dir / "metrics.jsonl"
        self._rollouts_every = config.logger.rollouts_every
        self._tables: dict[str, Any] = {}
        _forget_after(run_dir, state.step)
        state.wandb_id = state.wandb_id or run_id(run_dir)
        self._wandb = start_wandb(config, run_dir, state.wandb_id)
        self._wandb_is_gone = False
        self._progress = ProgressDisplay(state.step, total_steps)
        self._started = time.monotonic()
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}
        self._tokens = self._seconds = 0.0
        on_abort(lambda: self._close(exit_code=1))

    def keep(self, kind: str, step: int, records: Records) -> None:
        """Save "train" or "validation" completions. Call before the step's `log`."""
        if not (self._writes and records):
            return
        if kind == "train":
            if not self._rollouts_every or (step - 1) % self._rollouts_every:
                return
            self._tables["rollouts"] = as_table(records)
        write_records(self._path.parent / f"completions/{kind}-step-{step:06}.jsonl", records)

    def log(self, row: Mapping[str, float]) -> None:
        if not self._writes:
            return
        values = _json_ready(row)
        with writing(self._path), self._path.open("a") as file:
            print(json.dumps(values), file=file, flush=True)
            os.fsync(file.fileno())  # No checkpoint may reach the disk before its step's line.
        self._tell_wandb(lambda: self._wandb.log(values | self._tables))
        self._tables = {}
        self._progress.show(row)
        self._first = {**row, **self._first}
        self._last |= row
        self._tokens += row.get("train/tokens", 0)
        self._seconds += row.get("time/step_s", 0)

    def finish(self, outcome: str) -> None:
        if not self._writes:
            return
        where = "disabled" if self._wandb.disabled else "offline"
        if not (self._wandb.disabled or self._wandb.offline):
            where = str(self._wandb.url)
        self._close(exit_code=0)
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        lines = {"time": f"{elapsed}, {self._tokens / (self._seconds or 1):,.0f} tokens/s"}
        for name in _SUMMARISED:
            if name in self._last:
                lines[name] = f"{self._first[name]:z.4f} -> {self._last[name]:z.4f}"
        lines |= {"metrics": str(self._path), "wandb": where}
        logger.info("\n".join([outcome, *(f"  {name:<12}{text}" for name, text in lines.items())]))

    def _close(self, exit_code: int) -> None:
        self._progress.close()
        self._tell_wandb(lambda: self._wandb.finish(exit_code))

    def _tell_wandb(self, call: Callable[[], None]) -> None:
        """Its service is a process, which dies when a scheduler signals the whole job."""
        if self._wandb_is_gone:
            return
        try:
            call()
        except Exception as error:  # The type depends on what wandb was doing at the time.
            self._wandb_is_gone = True
            logger.warning("wandb has stopped (%r). %s still gets every step.", error, self._path)
