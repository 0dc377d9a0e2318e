"""The loggers of `logger.also`, each fed by a thread of its own.

A server may be slow or gone, and training must neither wait for it nor fail with it. metrics.jsonl
is the record: each job begins by bringing its loggers into line with that file.
"""

import importlib.util
import logging
import math
import os
import pkgutil
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from nemo_like.config import Config
from nemo_like.config.outputs import LoggerConfig
from nemo_like.errors import UserError
from nemo_like.runtime.metrics_file import Row
from nemo_like.runtime.redaction import without_secrets

logger = logging.getLogger(__name__)


class StepValues(NamedTuple):
    step: int
    values: dict[str, float]
    time: float


class MetricWriter(Protocol):
    """Made from the config, the run directory, and what metrics.jsonl holds so far."""

    def write(self, steps: Sequence[StepValues]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


# By the name of the package that each needs. The thread imports it, as that takes seconds.
_WRITERS = {
    "tensorboard": "nemo_like.runtime.tensorboard_run:TensorBoardRun",
    "mlflow": "nemo_like.runtime.mlflow_run:MlflowRun",
}


def check_installed(config: LoggerConfig) -> None:
    for name in config.also:
        if importlib.util.find_spec(name) is None:
            raise UserError(
                f"logger.also lists {name}, which is not installed. Install nemo-like with its "
                f"extra, as in pip install 'nemo-like[{name}]', or remove it from the list."
            )


class OtherLoggers:
    def __init__(self, config: Config, run_dir: Path, rows: Mapping[int, Row]) -> None:
        """`rows` are the lines of metrics.jsonl, by step."""
        self._threads: list[_Feeder] = []
        self._last_row = rows[max(rows)] if rows else {}
        if not config.logger.also:
            return
        # MLflow reads these when it is imported.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        # Only a user who names a file: store gets one.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        history = [_step_values(step, row) for step, row in rows.items()]
        for name in dict.fromkeys(config.logger.also):
            thread = _Feeder(name, config, run_dir, history)
            thread.start()
            self._threads.append(thread)

    def log(self, row: Row) -> None:
        """A step's line comes again if a later job adds its validation. Only that is passed on."""
        new = row
        if row["step"] == self._last_row.get("step"):
            new = {name: value for name, value in row.items() if name not in self._last_row}
        self._last_row = row
        for thread in self._threads:
            if thread.is_alive():
                thread.waiting.put(_step_values(int(row["step"]), new))

    def close(self, has_failed: bool, wait_s: float) -> None:
        threads, self._threads = self._threads, []
        deadline = time.monotonic() + wait_s
        for thread in threads:
            thread.has_failed = has_failed
            thread.waiting.put(None)
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                logger.warning(
                    "%s has not finished after %g s, and may lack steps that metrics.jsonl has.",
                    thread.name,
                    wait_s,
                )


def _step_values(step: int, row: Row) -> StepValues:
    values = {}
    for name, value in row.items():
        if name != "step":
            values[name] = math.nan if value is None else value
    return StepValues(step, values, time.time())


class _Feeder(threading.Thread):
    def __init__(self, name: str, config: Config, run_dir: Path, history: list[StepValues]) -> None:
        super().__init__(name=name, daemon=True)
        self._config = config
        self._run_dir = run_dir
        self._history = history
        self.waiting: queue.SimpleQueue[StepValues | None] = queue.SimpleQueue()  # None ends it.
        self.has_failed = False

    def run(self) -> None:
        try:
            writer_class = pkgutil.resolve_name(_WRITERS[self.name])
            self._feed(writer_class(self._config, self._run_dir, self._history))
        except Exception as error:  # The type depends on the library, and on its store.
            logger.warning(
                "%s has stopped (%.500s). metrics.jsonl still gets every step, and a resume "
                "sends those that are missing.",
                self.name,
                without_secrets(repr(error), self._config),
            )

    def _feed(self, writer: MetricWriter) -> None:
        """All the steps that are waiting go together, so that a slow server can catch up."""
        while True:
            items = [self.waiting.get()]
            while not self.waiting.empty():
                items.append(self.waiting.get())
            writer.write([item for item in items if item is not None])
            if None in items:
                writer.close(self.has_failed)
                return
