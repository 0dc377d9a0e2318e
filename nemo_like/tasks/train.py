"""`task=train`: begin a run, resume it, or find that it is finished."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import Config
from nemo_like.errors import UserError
from nemo_like.runtime import signals
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.run_dir import default_run_dir, enter_run_dir
from nemo_like.runtime.run_state import read_state
from nemo_like.runtime.world import find_world
from nemo_like.tasks import TaskFolders
from nemo_like.training.export import export, exported_step, has_weights_of
from nemo_like.training.export_folder import check_destination
from nemo_like.training.job import Job, prepare_job
from nemo_like.training.loop import Loop, require_rewards
from nemo_like.training.ranks import on_all_ranks
from nemo_like.training.resume import starting_state
from nemo_like.training.run_settings import for_resume, note_own_rewards

logger = logging.getLogger(__name__)


def run(config: Config) -> TaskFolders:
    run_dir = Path(config.run_dir or default_run_dir()).expanduser().absolute()
    config = _with_saved_defaults(replace(config, run_dir=str(run_dir)), run_dir)
    job = prepare_job(config)
    if (world := find_world()) is None or world.rank == 0:
        job.source.fingerprint()  # It is remembered. The first one is too slow for the watchdog.
    on_all_ranks(job, partial(train, job))
    model_dir = _model_dir(config, run_dir)
    last_step = max(Checkpoints(run_dir).steps(), default=0)
    if exported_step(model_dir) != last_step:  # The run was stopped before its end.
        return TaskFolders(run_dir)
    return TaskFolders(run_dir, model_dir)


def _model_dir(config: Config, run_dir: Path) -> Path:
    return Path(config.export.dir or run_dir / "hf").expanduser().absolute()


def _with_saved_defaults(config: Config, run_dir: Path) -> Config:
    """The settings are needed before the ranks start, and so before they look for damage."""
    checkpoints = Checkpoints(run_dir)
    for step in reversed(checkpoints.steps()):
        with suppress(UserError, KeyError):
            return for_resume(config, read_state(checkpoints.folder(step)))
    return config


def train(job: Job, device: torch.device) -> None:
    config = job.config
    if own_rank() == 0:
        signals.announce_stops()
    run_dir = enter_run_dir(config.run_dir)
    config.run_dir = str(run_dir)
    model_dir = _model_dir(config, run_dir)
    checkpoint, exported = (
        Checkpoints(run_dir).newest(),
        from_all_ranks(exported_step(model_dir))[0],
    )
    if checkpoint is None and exported is not None:
        raise UserError(
            f"{model_dir} holds a trained model, and there is no checkpoint to resume from. "
            "Choose another run_dir, or move the model."
        )
    state = starting_state(job, checkpoint)
    total = job.total_steps(state.step, state.position)
    check_destination(model_dir, state.run_id, checkpoint, job.source)
    if state.step >= total and not state.validation_due:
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
    elif state.step >= (config.trainer.stop_after or total) and not state.validation_due:
        logger.info("This run has already reached trainer.stop_after. Remove it to go on.")
    else:
        if own_rank() == 0:
            note_own_rewards(config, state)
        Loop(job, state, total, run_dir, device).run(model_dir)
