"""One job of a --multirun.

Hydra gives all of the jobs the same settings for their outputs, so this gives each job folders of
its own. It also sees to it that a signal ends the whole sweep, and not only the running job.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig

from nemo_like import heartbeat
from nemo_like.cli import jobs, sweep_metric
from nemo_like.cli.folders import as_written, digest, find_job, job_name
from nemo_like.cli.origins import origins_of
from nemo_like.config import Config
from nemo_like.errors import RunError, UserError
from nemo_like.runtime import signals
from nemo_like.runtime.world import SWEEP_JOB, find_world, is_first_rank
from nemo_like.tasks import TaskFolders

logger = logging.getLogger(__name__)


def run_job(composed: DictConfig) -> float | None:
    """Run the job, and let whoever waits for it know how it ended."""
    hydra = HydraConfig.get()
    if not hydra.launcher._target_.endswith(".BasicLauncher"):
        return _run_submitted_job(composed)
    try:
        return _run_job(composed)
    except RunError as error:
        if sweep_metric.needs_values(hydra.sweeper):
            raise  # The sweeper decides how many failures it accepts.
        raise jobs.EndOfCommand(error) from None


def _run_submitted_job(composed: DictConfig) -> float | None:
    """A launcher such as submitit hears only of a value or an exception, and not of an exit."""
    jobs.configure_console()
    try:
        with signals.deferring_earlier_handlers(), _exit_as_error():
            return _run_job(composed)
    except _JobStopped:
        if not is_first_rank():
            sys.exit(0)  # An error from this rank would count even if rank 0 requeues the job.
        raise RunError(f"Job {_job_number()} was stopped by a signal before its end.") from None


class _JobStopped(Exception):
    """A signal has ended a submitted job."""


@contextmanager
def _exit_as_error() -> Iterator[None]:
    try:
        yield
    except SystemExit as ending:
        message = f"Job {_job_number()} failed. The launcher's log of it says why."
        if ending.code == UserError.exit_status:
            raise UserError(message) from None
        if ending.code == RunError.exit_status:
            raise RunError(message) from None
        raise _JobStopped from None


def _job_number() -> int:
    return HydraConfig.get().job.num + 1


def _run_job(composed: DictConfig) -> float | None:
    config = jobs.to_config(composed)
    needs_value = sweep_metric.needs_values(HydraConfig.get().sweeper)
    if needs_value:
        sweep_metric.check_job_has_value(config, composed)
    environment = _job_environment(config, composed)
    choices = " ".join(f"{key}={value}" for key, value in origins_of(composed).swept.items())
    logger.info("Job %d of the sweep: %s", _job_number(), choices or job_name(config, composed))
    config = _with_own_outputs(config, composed)

    _stop_marker(config).unlink(missing_ok=True)
    _exit_if_stopped(config)
    with env_override(environment):
        if find_world() is None:
            folders = jobs.run_task(config)
        else:
            from nemo_like.runtime.launch import run_in_new_process  # It imports torch.

            folders = run_in_new_process(partial(_run_as_rank, config))
    _exit_if_stopped(config)
    if needs_value:
        return sweep_metric.required_value(config, folders)
    return sweep_metric.final_value(config, folders)


def _run_as_rank(config: Config) -> TaskFolders | None:
    jobs.configure_console()
    folders = jobs.run_task(config)
    _exit_if_stopped(config)
    return folders


def _stop_marker(config: Config) -> Path:
    return Path(str(config.trainer.stop_marker))


def _exit_if_stopped(config: Config) -> None:
    """A signal may have gone to this process, or only to a rank, which then left the marker."""
    marker = _stop_marker(config)
    if heartbeat.stop_requested() and not marker.exists():
        signals.mark_stopped(str(marker))
    if marker.exists():
        sys.exit(0)


def _with_own_outputs(config: Config, composed: DictConfig) -> Config:
    """The config with this job's run directory, export folder and stop marker."""
    hydra = HydraConfig.get()
    name = job_name(config, composed)
    job_digest = digest(config, composed)
    folder = Path(hydra.runtime.output_dir)
    marker = config.trainer.stop_marker or str(folder / f".{job_digest}.stopped")
    if not _reads_one_run(config):
        if hydra.sweep.subdir == ".":  # Otherwise the user has named the jobs' folders.
            folder = find_job(folder, config, composed) or folder / name
        config = replace(config, run_dir=str(folder))
        if config.task == "train" and folder.name.endswith(job_digest):
            name = folder.name  # Its export keeps its name when the sweep gets another key.
    return replace(
        config,
        export=replace(config.export, dir=_export_dir(config, composed, name)),
        trainer=replace(config.trainer, stop_marker=marker),
    )


def _reads_one_run(config: Config) -> bool:
    """Whether the job reads the checkpoints of the very run that the user named."""
    if config.task not in ("eval", "export"):
        return False
    if config.run_dir is None:
        return config.task == "export" or config.checkpoint.load is not None
    return Path(config.run_dir, "checkpoints").expanduser().is_dir()


def _export_dir(config: Config, composed: DictConfig, name: str) -> str | None:
    """A folder that no other job of the sweep exports to. None is the one in the job's run_dir."""
    swept = set(origins_of(composed).swept)
    if config.export.dir:
        written = as_written(composed, ["export.dir"])["export.dir"]
        names_every_key = all(f"${{{key}}}" in written for key in swept - {"export.dir"})
        if swept and names_every_key:
            return config.export.dir
        return str(Path(config.export.dir, name))
    if config.task == "export" and any(key.startswith("export.") for key in swept):
        return str(Path(config.run_dir or ".", f"hf-{name}"))
    return None


def _job_environment(config: Config, composed: DictConfig) -> dict[str, str]:
    environment = {SWEEP_JOB: str(HydraConfig.get().job.num)}
    if shared_id := os.environ.get("WANDB_RUN_ID"):
        environment["WANDB_RUN_ID"] = f"{shared_id}-{digest(config, composed)}"
    return environment
