"""The run's one MLflow run, which lasts across resumes. MLflow's own variables say where it is.

MLflow cannot take values back, as a resume takes back the steps since its checkpoint. So a tag
records what was sent. If metrics.jsonl no longer begins with that, it fills a new MLflow run.
"""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.other_loggers import StepValues
from nemo_like.runtime.redaction import without_secrets

_RUN_DIR_TAG = "nemo_like.run_dir"  # Only the folder that made an MLflow run may delete it.
_SENT_TAG = "nemo_like.sent"  # The number of values so far, and their checksum.
_BATCH_VALUES = 900  # MLflow would split a larger batch, and part it from its tag.


class MlflowRun:
    def __init__(self, config: Config, run_dir: Path, history: Sequence[StepValues]) -> None:
        self._config = config
        self._run_dir = run_dir
        self._is_local = not os.environ.get("MLFLOW_TRACKING_URI")
        database = f"sqlite:///{quote(str(run_dir / 'mlflow.db'))}"
        self._client = MlflowClient(database if self._is_local else None)
        id_file = run_dir / ".mlflow_id"
        metrics = _metrics(history)
        run = self._earlier_run(id_file)
        if run is None or not _is_start_of(metrics, run):
            run = self._new_run(replaced=run)
        self._id = run.info.run_id
        self._count, self._checksum = _sent(run)
        replace_text(id_file, self._id)
        self._client.update_run(self._id, status="RUNNING")
        self._log_settings(run)
        self._send(metrics[self._count :])

    def write(self, steps: Sequence[StepValues]) -> None:
        self._send(_metrics(steps))

    def close(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED")

    def _send(self, metrics: list[Metric]) -> None:
        for start in range(0, len(metrics), _BATCH_VALUES):
            batch = metrics[start : start + _BATCH_VALUES]
            self._count += len(batch)
            self._checksum = _checksum(batch, self._checksum)
            tag = RunTag(_SENT_TAG, f"{self._count} {self._checksum}")
            self._client.log_batch(self._id, batch, tags=[tag], synchronous=True)

    def _earlier_run(self, id_file: Path) -> Run | None:
        if not id_file.exists():
            named = os.environ.get("MLFLOW_RUN_ID")
            return self._client.get_run(named) if named else None
        try:
            run = self._client.get_run(id_file.read_text())
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":  # The store is another one now.
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self, replaced: Run | None) -> Run:
        tags = {_RUN_DIR_TAG: str(self._run_dir)}
        name = self._config.logger.name or self._run_dir.name
        run = self._client.create_run(self._experiment_id(), tags=tags, run_name=name)
        if replaced and replaced.data.tags.get(_RUN_DIR_TAG) == str(self._run_dir):
            self._client.delete_run(replaced.info.run_id)  # MLflow can still restore it.
        return run

    def _experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (named_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return named_id
        name = name or self._config.logger.project or "nemo-like"
        artifacts = str(self._run_dir / "mlruns") if self._is_local else None
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name, artifacts)
        except MlflowException:  # Another job of a sweep may just have made it.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise

    def _log_settings(self, run: Run) -> None:
        """MLflow never changes a parameter, so a setting that a resume has changed is a tag."""
        params, tags = [], []
        for key, value, _ in settings(self._config):
            text = str(without_secrets(value, self._config, key))
            if key not in run.data.params:
                params.append(Param(key, text))
            elif run.data.params[key] != text or f"changed.{key}" in run.data.tags:
                tags.append(RunTag(f"changed.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _metrics(steps: Sequence[StepValues]) -> list[Metric]:
    metrics = []
    for step, values, wall_time in steps:
        for name, value in values.items():
            metrics.append(Metric(_valid_name(name), float(value), int(wall_time * 1000), step))
    return metrics


def _sent(run: Run) -> tuple[int, int]:
    count, checksum = run.data.tags.get(_SENT_TAG, "0 0").split()
    return int(count), int(checksum)


def _is_start_of(metrics: list[Metric], run: Run) -> bool:
    count, checksum = _sent(run)
    return _checksum(metrics[:count]) == checksum


def _checksum(metrics: list[Metric], checksum: int = 0) -> int:
    for metric in metrics:
        checksum = zlib.crc32(f"{metric.step} {metric.key} {metric.value}\n".encode(), checksum)
    return checksum


def _valid_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that has other characters, or is an odd path."""
    name = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))[:250]
    parts = [part if part.strip(".") else "_" for part in name.split("/")]
    return "/".join(parts).replace("..", "__")
