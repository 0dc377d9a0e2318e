"""One job of a --multirun: outputs of its own, and an end to the sweep when it is stopped."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from nemo_like import heartbeat
from nemo_like.cli import folders
from nemo_like.cli.loader import origins_of
from nemo_like.config import Config
from nemo_like.runtime import signals
from nemo_like.runtime.world import SWEEP_JOB, find_world

logger = logging.getLogger(__name__)

_Task = Callable[[Config], None]


def run_job(config: Config, composed: DictConfig, task: _Task) -> None:
    hydra = HydraConfig.get()
    name, digest = folders.job_name(config, composed), folders.digest(config, composed)
    folder = Path(hydra.runtime.output_dir)
    marker = Path(config.trainer.stop_marker or folder / f".stopped-{digest}")
    if not _reads_one_run(config):
        if hydra.sweep.subdir == ".":  # Otherwise the user has named the jobs' folders.
            folder = folders.find_job(folder, config, composed) or folder / name
        config.run_dir = str(folder)
        if config.task == "train" and folder.name.endswith(digest):
            name = folder.name  # Its export keeps its name when the sweep gets another key.
    _choose_export_dir(config, composed, name)
    config.trainer.stop_marker = str(marker)
    choices = " ".join(f"{key}={value}" for key, value in origins_of(composed).swept.items())
    logger.info("Job %d of the sweep: %s", hydra.job.num + 1, choices or name)

    environment = {SWEEP_JOB: str(hydra.job.num)}
    if shared_id := os.environ.get("WANDB_RUN_ID"):
        environment["WANDB_RUN_ID"] = f"{shared_id}-{digest}"
    marker.unlink(missing_ok=True)
    _end_if_stopped(marker)
    with _with_environment(environment):
        if find_world() is None:
            task(config)
        else:
            from nemo_like.runtime.launch import run_in_new_process  # It imports torch.

            run_in_new_process(partial(_run_as_rank, task, config))
    _end_if_stopped(marker)


def _run_as_rank(task: _Task, config: Config) -> None:
    task(config)
    _end_if_stopped(Path(str(config.trainer.stop_marker)))


def _end_if_stopped(marker: Path) -> None:
    """A signal may have gone to this process, or only to a rank, which then left the marker."""
    if heartbeat.stop_requested() and not marker.exists():
        signals.mark_stopped(str(marker))
    if marker.exists():
        sys.exit(0)


def _reads_one_run(config: Config) -> bool:
    """Whether the job reads the checkpoints of the very run that the user named."""
    if config.task not in ("eval", "export"):
        return False
    if config.run_dir is None:
        return config.task == "export" or config.checkpoint.load is not None
    return Path(config.run_dir, "checkpoints").expanduser().is_dir()


def _choose_export_dir(config: Config, composed: DictConfig, name: str) -> None:
    swept = set(origins_of(composed).swept)
    if config.export.dir:
        written = folders.as_written(composed)["export.dir"]
        not_in_name = {key for key in swept - {"export.dir"} if f"${{{key}}}" not in written}
        if not_in_name or not swept:
            config.export.dir = str(Path(config.export.dir, name))
    elif config.task == "export" and any(key.startswith("export.") for key in swept):
        config.export.dir = str(Path(config.run_dir or ".", f"hf-{name}"))


@contextmanager
def _with_environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
