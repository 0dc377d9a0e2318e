"""Where each step's metrics go: metrics.jsonl, the loggers and the console.

They all get the same values from this one place. A step's line is written as soon as the step
ends, and its validation is added to that line later, so that a crash in between loses neither.
"""

import json
import logging
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import wandb

from nemo_like.collectives import own_rank
from nemo_like.config import Config
from nemo_like.metrics import Metric
from nemo_like.runtime.durable import replace_text, writing
from nemo_like.runtime.metrics_file import MetricsFile, Row, json_ready
from nemo_like.runtime.other_loggers import OtherLoggers
from nemo_like.runtime.progress import ProgressDisplay
from nemo_like.runtime.rank import on_abort
from nemo_like.runtime.run_dir import set_aside
from nemo_like.runtime.run_state import RunState
from nemo_like.runtime.wandb_run import as_table, run_id, start_wandb

logger = logging.getLogger(__name__)

Records = Sequence[Mapping[str, Any]]

ROLLOUTS_TABLE = "rollouts"  # The name under which wandb shows completions.
# How long a failed run waits for the other loggers. The launcher will not wait much longer.
_ABORT_WAIT_S = 2


def _completion_files(run_dir: Path) -> dict[Path, int]:
    """Those that a run wrote, each with its step. The folder may hold the user's files too."""
    files = {}
    for path in run_dir.glob("completions/*.jsonl"):
        if name := re.fullmatch(r"(?:train|validation)-step-(\d{6,})", path.stem):
            files[path] = int(name[1])
    return files


def _set_earlier_results_aside(run_dir: Path) -> None:
    """Without a checkpoint the run starts again, and they would pass for its own."""
    paths = [run_dir / name for name in ("metrics.jsonl", "completions.jsonl", "evaluation.json")]
    paths = [path for path in paths if path.is_file() and path.stat().st_size]
    paths += _completion_files(run_dir)
    paths += [path.parent for path in run_dir.glob("eval-*/metrics.jsonl")]
    if paths:
        with writing(run_dir / "metrics.jsonl"):
            folder = set_aside(run_dir, paths)
        logger.info("There is no checkpoint to resume from. Earlier results are now in %s.", folder)


def write_records(path: Path, rows: Records) -> None:
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps(json_ready(row), ensure_ascii=False, default=str) for row in rows)
    text = "".join(f"{line}\n" for line in lines)
    replace_text(path, text.encode(errors="backslashreplace").decode())  # Lone surrogates.


class Reporter:
    """All ranks call it, and only rank 0 writes."""

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        state: RunState,
        total_steps: int,
        results: Sequence[Metric],
        speeds: Sequence[Metric],
        resumes: bool,
    ) -> None:
        """The console shows the `results` and `speeds` that have a headline, and ends with how
        those results have changed. `resumes` says that there is a checkpoint, maybe of step 0.
        """
        self._writes = own_rank() == 0
        if not self._writes:
            return
        self._run_dir = run_dir
        self._state = state
        self._file = MetricsFile(run_dir)
        self._summarised = [metric.name for metric in results if metric.headline]
        self._rollouts_every = config.logger.rollouts_every
        if not (resumes or state.step):
            _set_earlier_results_aside(run_dir)
        self._file.rewind(state.step, state.last_metrics)
        for path, step in _completion_files(run_dir).items():
            if step > state.step:
                path.unlink()
        state.wandb_id = state.wandb_id or run_id(run_dir)
        self._wandb = start_wandb(config, run_dir, state.wandb_id)
        self._wandb_is_gone = False
        self._others = OtherLoggers(config, run_dir, self._file.rows())
        self._others_wait_s = 3 * config.logger.timeout_s
        self._rollouts: Records = []
        self._unshown: Row = {}  # A step that wandb and the console get once it is complete.
        self._progress = ProgressDisplay(state.step, total_steps, [*results, *speeds])
        self._started = time.monotonic()
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}
        self._best_lines: dict[str, str] = {}
        on_abort(lambda: self._close(exit_code=1))

    def keep(self, kind: str, step: int, records: Records) -> None:
        """Save "train" or "validation" completions. Call before the step's `log`."""
        if not (self._writes and records):
            return
        if kind == "train":
            if not self._rollouts_every or (step - 1) % self._rollouts_every:
                return
            self._show()
            self._rollouts = list(records)
        write_records(self._run_dir / f"completions/{kind}-step-{step:06}.jsonl", records)

    def log(self, row: Mapping[str, float], more_follows: bool = False) -> None:
        """Write a step's line. If `more_follows`, wandb and the console wait for `amend`."""
        if not self._writes:
            return
        self._show()
        self._state.last_metrics = json_ready(row)
        self._file.append(json_ready(row))
        self._unshown = dict(row)
        if not more_follows:
            self._show()

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to a step's line, which an earlier job of the run may have written."""
        if not self._writes:
            return
        if self._unshown.get("step") != step:
            self._show()
        row = self._file.amend(step, json_ready(metrics))
        self._state.last_metrics = row
        self._unshown = {name: math.nan if value is None else value for name, value in row.items()}
        self._show(stays_on_screen=True)

    def name_best(self, best: Mapping[str, Any], folder: Path | None) -> None:
        """For the summary. `best` is that of `RunState`, and `folder` holds its export."""
        if not self._writes:
            return
        self._best_lines["best"] = f"step {best['step']}, {best['metric']} {best['value']:z.4f}"
        if folder:
            self._best_lines["best model"] = str(folder)
        values = {"best/step": best["step"], f"best/{best['metric']}": best["value"]}
        self._tell_wandb(lambda run: run.summary.update(values))

    def finish(self, outcome: str, tokens_per_s: float) -> None:
        if not self._writes:
            return
        where = "disabled"
        if self._wandb is not None:
            where = "offline" if self._wandb.offline else str(self._wandb.url)
        self._close(exit_code=0)
        elapsed = timedelta(seconds=round(time.monotonic() - self._started))
        lines = {"time": f"{elapsed}, {tokens_per_s:,.0f} tokens/s"}
        for name in self._summarised:
            if name in self._last:
                lines[name] = f"{self._first[name]:z.4f} -> {self._last[name]:z.4f}"
        lines |= self._best_lines | {"metrics": str(self._file.path), "wandb": where}
        width = max(12, 1 + max(map(len, lines)))
        summary = [f"  {name:<{width}}{text}" for name, text in lines.items()]
        logger.info("\n".join([outcome, *summary]))

    def _show(self, stays_on_screen: bool = False) -> None:
        row, self._unshown = self._unshown, {}
        if not row:
            return
        self._tell_wandb(lambda run: run.log(json_ready(row) | self._tables()))
        self._others.log(json_ready(row))
        self._progress.show(row, stays_on_screen)
        self._first = {**row, **self._first}
        self._last |= row

    def _tables(self) -> dict[str, wandb.Table]:
        records, self._rollouts = self._rollouts, []
        return {ROLLOUTS_TABLE: as_table(records)} if records else {}

    def _close(self, exit_code: int) -> None:
        self._show()
        self._progress.close()
        self._tell_wandb(lambda run: run.finish(exit_code))
        self._others.close(bool(exit_code), _ABORT_WAIT_S if exit_code else self._others_wait_s)

    def _tell_wandb(self, call: Callable[[wandb.Run], None]) -> None:
        """Its service is a process, which dies when a scheduler signals the whole job."""
        if self._wandb is None or self._wandb_is_gone:
            return
        try:
            call(self._wandb)
        except Exception as error:  # The type depends on what wandb was doing at the time.
            self._wandb_is_gone = True
            logger.warning(
                "wandb has stopped (%r). %s still gets every step.", error, self._file.path
            )
