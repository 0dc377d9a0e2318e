"""Where a run starts from: the beginning, or a checkpoint that fits the job."""

import logging
import secrets
from dataclasses import replace
from pathlib import Path

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config.fields import settings
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.tasks.job import Job

logger = logging.getLogger(__name__)


def starting_state(job: Job, checkpoint: Path | None) -> RunState:
    fresh = RunState(
        data_fingerprint=job.corpus.train.fingerprint,
        model_fingerprint=from_all_ranks(job.source.fingerprint() if own_rank() == 0 else "")[0],
        model_locator=job.source.locator,
        settings={key: value for key, value, _ in settings(job.config) if key != "run_dir"},
        run_id=from_all_ranks(secrets.token_hex(8))[0],
    )
    if checkpoint is None:
        return fresh
    saved = read_state(checkpoint)
    changes = {
        key: f"{key}: {saved.settings[key]} -> {value}"
        for key, value in fresh.settings.items()
        if saved.settings.get(key, value) != value
    }

    def refuse(what: str, key: str, *prefixes: str) -> UserError:
        related = [text for name, text in changes.items() if name.startswith(prefixes)]
        return UserError(
            f"{key}={fresh.settings[key]} is not the {what} that {checkpoint} was trained with "
            f"({'; '.join(related) or 'its content has changed'}). Restore it, or use a new "
            "run_dir; to build on this run, give its export as model.name."
        )

    if saved.model_fingerprint != fresh.model_fingerprint:
        raise refuse("model", "model.name", "model.")
    if saved.data_fingerprint != fresh.data_fingerprint:
        raise refuse("data", "data.train", "data.", "algorithm.name")
    for key in changes.keys() & {"lora.rank", "lora.targets"}:
        raise refuse("set of trained weights", key, key)
    logger.info("Resuming from step %d.", saved.step)
    for text in changes.values():
        logger.info("  Changed %s", text)
    if {"seed", "data.shuffle"} & changes.keys() and saved.position % len(job.corpus.train):
        logger.info("  The order has changed in mid-epoch: this epoch repeats and skips some rows.")
    best = saved.best
    if best and not judged_by(job).items() <= best.items():
        logger.info("  The metric or its data has changed: step %d is not the best.", best["step"])
        best = {}
    return replace(saved, settings=fresh.settings, model_locator=fresh.model_locator, best=best)


def judged_by(job: Job) -> dict[str, str | None]:
    """A best value means nothing against another metric or other validation data."""
    data = job.corpus.validation
    return {
        "metric": job.config.checkpoint.best,
        "data": None if data is None else data.fingerprint,
    }
