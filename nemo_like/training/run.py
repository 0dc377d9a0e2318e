"""What a training job does with its run directory: begin, resume, or find the run finished.

The same command does all three, so that a job which a scheduler starts again needs no changes.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from nemo_like.collectives import from_all_ranks, own_rank, wait_for_all
from nemo_like.config import Config
from nemo_like.config.outputs import ExportConfig
from nemo_like.errors import UserError
from nemo_like.runtime import signals, train_log
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.run_dir import enter_run_dir
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.runtime.world import find_world
from nemo_like.training.best import BEST_DIR, export_best
from nemo_like.training.config_file import write_config
from nemo_like.training.export import export, exported_step, has_weights_of
from nemo_like.training.export_folder import check_destination
from nemo_like.training.inputs import note_dropout
from nemo_like.training.job import Job
from nemo_like.training.loop import Loop, require_rewards
from nemo_like.training.ranks import rollout_servers
from nemo_like.training.resume import starting_state
from nemo_like.training.run_settings import for_resume
from nemo_like.training.trusted_code import trust_code

logger = logging.getLogger(__name__)


def with_saved_defaults(requested: Config, run_dir: Path) -> Config:
    """The config for resuming the newest checkpoint that can be read, if there is one.

    The settings are needed before the ranks start, and so before they look for damage.
    """
    checkpoints = Checkpoints(run_dir)
    for step in reversed(checkpoints.steps()):
        with suppress(UserError, KeyError):
            return for_resume(requested, read_state(checkpoints.folder(step)))
    return requested


def train(
    job: Job, config_text: str, check_model: Callable[[torch.device], None], device: torch.device
) -> None:
    """All ranks call this. `check_model` runs only if the job has something to compute."""
    config = job.config
    if own_rank() == 0:
        signals.announce_stops()
    run_dir = enter_run_dir(config.run_dir)
    _begin_log(run_dir)
    model_dir = _model_dir(config.export, run_dir)
    checkpoint = Checkpoints(run_dir).newest()
    if checkpoint is None:
        _refuse_earlier_model(model_dir, "export.dir" if config.export.dir else "run_dir")
        if config.checkpoint.best:
            _refuse_earlier_model(run_dir / BEST_DIR, "run_dir")
    state = starting_state(job, checkpoint)
    total_steps = job.total_steps(state.step, state.position)
    check_destination(model_dir, state.run_id, checkpoint, job.source)
    if config.checkpoint.best:
        _check_best_destination(run_dir / BEST_DIR, model_dir)
        check_destination(run_dir / BEST_DIR, state.run_id, checkpoint, job.source)

    last_step = min(total_steps, config.trainer.stop_after or total_steps)
    if state.step < last_step or state.validation_due:
        if checkpoint is None and own_rank() == 0:
            write_config(run_dir, config_text)
        note_dropout(job.source)
        check_model(device)
        if own_rank() == 0:
            trust_code(config.algorithm, state, config.cache_dir)
        with rollout_servers(job, run_dir) as fleet:
            loop = Loop(job, state, total_steps, run_dir, device, fleet)
            if checkpoint is not None and own_rank() == 0:  # Only now is the resume sure to run.
                write_config(run_dir, config_text)
            loop.run(model_dir)
    elif state.step < total_steps:
        logger.info("This run has already reached trainer.stop_after. Remove it to go on.")
        _deliver_best(state, run_dir, config)
    else:
        assert checkpoint is not None
        require_rewards(state)
        # The last job may have ended between its checkpoint and its export.
        is_exported = from_all_ranks(has_weights_of(checkpoint, model_dir))[0]
        if not is_exported or "export.dtype" in config.given:
            export(checkpoint, model_dir, config)
        logger.info(
            "This run is already finished, at step %d. Its model is in %s. To train on, raise "
            "trainer.max_steps or trainer.epochs.",
            state.step,
            model_dir,
        )
        _deliver_best(state, run_dir, config)


def _refuse_earlier_model(folder: Path, key: str) -> None:
    """`key` is the setting that chose the folder."""
    if from_all_ranks(exported_step(folder))[0] is not None:
        raise UserError(
            f"{folder} holds a trained model, and there is no checkpoint to resume from. "
            f"Choose another {key}, or move the model."
        )


def _deliver_best(state: RunState, run_dir: Path, config: Config) -> None:
    if folder := export_best(state, run_dir, config):
        logger.info("Its best step, %d, is in %s.", state.best["step"], folder)


def _begin_log(run_dir: Path) -> None:
    """Rank 0 goes first, as its lines begin with the command. Local ranks share its log."""
    if own_rank() == 0:
        train_log.write_to(run_dir)
    wait_for_all()
    if own_rank() > 0 and find_world():
        train_log.write_to(run_dir)


def _check_best_destination(best_dir: Path, model_dir: Path) -> None:
    if best_dir.resolve() == model_dir.resolve():
        raise UserError(
            f"export.dir={model_dir} is where checkpoint.best puts the best step. Choose another "
            "folder for the last one."
        )


def final_model_dir(config: ExportConfig, run_dir: Path) -> Path | None:
    """The folder with the run's last weights. None if the run was stopped before its end."""
    model_dir = _model_dir(config, run_dir)
    last_step = max(Checkpoints(run_dir).steps(), default=0)
    return model_dir if exported_step(model_dir) == last_step else None


def _model_dir(config: ExportConfig, run_dir: Path) -> Path:
    return Path(config.dir or run_dir / "hf").expanduser().absolute()
