"""Where a run starts from: the beginning, or a checkpoint that fits the job."""

import logging
import os
import secrets
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config.fields import settings
from nemo_like.data.store.order import EpochOrder
from nemo_like.errors import UserError
from nemo_like.rewards.digests import code_digests
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.training.format_1_data import has_cached_rows, require_older_files, with_new_samples
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

# The other `data` keys decide what the training samples are.
_FREE_DATA_KEYS = ("data.shuffle", "data.workers", "data.validation", "data.bad_rows")


def starting_state(job: Job, checkpoint: Path | None) -> RunState:
    # Only one rank reads the whole model.
    fresh = from_all_ranks(_fresh_state(job) if own_rank() == 0 else None)[0]
    assert fresh is not None
    if checkpoint is None:
        return fresh
    saved = read_state(checkpoint)
    if saved.model_commit and job.config.model.revision == saved.model_commit:
        fresh.settings["model.revision"] = saved.settings["model.revision"]  # As it was typed.
    changes = _changes(saved, fresh)

    def refusal(what: str, key: str, changed: list[str], otherwise: str = "") -> UserError:
        return UserError(
            f"{key}={fresh.settings[key]} is not the {what} that {checkpoint} was trained with "
            f"({'; '.join(changes[name] for name in changed) or otherwise}). Restore it, or use a "
            "new run_dir; to build on this run, give its export as model.name."
        )

    if not from_all_ranks(own_rank() == 0 and job.source.matches(saved.model_fingerprint))[0]:
        changed = [key for key in changes if key.startswith("model.")]
        raise refusal("model", "model.name", changed, "its content has changed")
    if saved.data_fingerprint != fresh.data_fingerprint:
        changed = [key for key in changes if key.startswith(("data.", "algorithm.name"))]
        changed = [key for key in changed if key not in _FREE_DATA_KEYS]
        is_format_1 = saved.data_files_digest is None
        has_same_rows = is_format_1 and has_cached_rows(job, saved)
        if is_format_1:
            changed = [key for key in changed if not _is_respelled(key, saved, fresh)]
        if has_same_rows or (is_format_1 and _has_moved(saved, fresh)):
            changed = [key for key in changed if key != "data.train"]
        if changed or not is_format_1:
            same_files = saved.data_files_digest == fresh.data_files_digest
            cause = "its files now give other tokens" if same_files else "its content has changed"
            raise refusal("data", "data.train", changed, cause)
        if not has_same_rows:
            require_older_files(job, checkpoint)
        saved = with_new_samples(job, saved)
    for key in ("lora.rank", "lora.targets", "lora.tokens"):
        if key in changes:
            raise refusal("set of trained weights", key, [key])
    logger.info("Resuming from step %d.", saved.step)
    for text in changes.values():
        logger.info("  Changed %s", text)
    return replace(
        saved,
        data_fingerprint=fresh.data_fingerprint,
        data_files_digest=fresh.data_files_digest,
        model_fingerprint=fresh.model_fingerprint,
        model_locator=fresh.model_locator,
        model_commit=fresh.model_commit,
        settings=fresh.settings,
        given=fresh.given,
        work_dir=fresh.work_dir,
        reward_code=fresh.reward_code,
        begun_epoch=_begun_epoch(saved, len(job.corpus.train)),
    )


def _fresh_state(job: Job) -> RunState:
    config = job.config
    return RunState(
        data_fingerprint=job.corpus.train.fingerprint,
        data_files_digest=job.corpus.train_files_digest,
        model_fingerprint=job.source.fingerprint(),
        model_locator=job.source.locator,
        model_commit=job.source.commit,
        settings={key: value for key, value, _ in settings(config) if key != "run_dir"},
        given=sorted(config.given),
        work_dir=os.getcwd(),
        reward_code=code_digests(config.algorithm.user_functions),
        run_id=secrets.token_hex(8),
    )


def _changes(saved: RunState, fresh: RunState) -> dict[str, str]:
    changes = {}
    for key, value in fresh.settings.items():
        if saved.settings.get(key, value) != value:
            changes[key] = f"{key}: {saved.settings[key]} -> {value}"
    for spec, code in fresh.reward_code.items():
        if saved.reward_code.get(spec, code) != code:
            changes[f"code of {spec}"] = f"the code of the reward {spec}"
    return changes


def _has_moved(saved: RunState, fresh: RunState) -> bool:
    """Whether data.train may be the saved one under another path."""
    before, now = (Path(str(state.settings["data.train"])) for state in (saved, fresh))
    if os.path.exists(before):
        return before.resolve() == now.resolve()
    return before.name == now.name


def _is_respelled(key: str, saved: RunState, fresh: RunState) -> bool:
    r"""The same command now gives a new line, where format 1 recorded the two characters `\n`."""
    before, now = (repr(state.settings[key]).replace("\\\\", "\\") for state in (saved, fresh))
    return before == now


def _begun_epoch(saved: RunState, size: int) -> dict[str, Any] | None:
    epoch, taken = divmod(saved.position, size)
    if not taken:
        return None
    if saved.begun_epoch and saved.begun_epoch["epoch"] == epoch:
        return saved.begun_epoch
    return asdict(EpochOrder(epoch, saved.settings["data.shuffle"], saved.settings["seed"]))
