"""Where a run starts from: the beginning, or a checkpoint that fits the job.

Most settings may change at a resume, and the changes are listed. What would make it another run,
such as other data or another model, is refused.
"""

import logging
import os
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.data.store.order import EpochOrder
from nemo_like.engine.state.checkpoint import SavedWeights
from nemo_like.errors import UserError
from nemo_like.models.adapters import adapter_shapes
from nemo_like.rewards.digests import code_digests
from nemo_like.runtime.redaction import holds_secret
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.training.format_1_data import (
    has_cached_rows,
    is_respelled,
    may_have_moved,
    require_older_files,
    with_new_samples,
)
from nemo_like.training.job import Job
from nemo_like.training.run_settings import TEACHER_REVISION, is_algorithm_of

logger = logging.getLogger(__name__)

# The other `data` keys decide what the training samples are.
_FREE_DATA_KEYS = ("data.shuffle", "data.workers", "data.validation", "data.bad_rows")
# So do these. The length of a completion decides which prompts are too long.
_ALGORITHM_DATA_KEYS = (
    *("algorithm.name", "algorithm.tools", "algorithm.environment"),
    *("algorithm.on_policy", "algorithm.max_new_tokens"),
)


@dataclass(frozen=True)
class _Comparison:
    """A checkpoint's state, beside the one that this job would begin a new run with."""

    checkpoint: Path
    saved: RunState
    fresh: RunState
    changes: dict[str, str]  # By key, in words for the user.

    def changed_keys(self, *prefixes: str) -> list[str]:
        return [key for key in self.changes if key.startswith(prefixes)]

    def refusal(self, what: str, key: str, changed: list[str], otherwise: str = "") -> UserError:
        """The cause that it gives is the `changed` keys or, if there are none, `otherwise`."""
        cause = "; ".join(self.changes[name] for name in changed) or otherwise
        return UserError(
            f"{key}={self.fresh.settings[key]} is not the {what} that {self.checkpoint} was "
            f"trained with ({cause}). Restore it, or use a new run_dir; to build on this run, give "
            "its export as model.name."
        )


def starting_state(job: Job, checkpoint: Path | None) -> RunState:
    """All ranks call this."""
    # Only one rank reads the whole model.
    fresh = from_all_ranks(_fresh_state(job) if own_rank() == 0 else None)[0]
    assert fresh is not None
    if checkpoint is None:
        return fresh
    saved = read_state(checkpoint)
    if saved.model_commit and job.config.model.revision == saved.model_commit:
        fresh.settings["model.revision"] = saved.settings["model.revision"]  # As it was typed.
    if saved.teacher_commit and fresh.settings.get(TEACHER_REVISION) == saved.teacher_commit:
        fresh.settings[TEACHER_REVISION] = saved.settings[TEACHER_REVISION]
    changes = _changes(saved, fresh)
    saved = _require_same_run(job, _Comparison(checkpoint, saved, fresh, changes))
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
        teacher_fingerprint=fresh.teacher_fingerprint,
        teacher_commit=fresh.teacher_commit,
        settings=fresh.settings,
        given=fresh.given,
        work_dir=fresh.work_dir,
        reward_code=fresh.reward_code,
        algorithm_code=fresh.algorithm_code,
        begun_epoch=_begun_epoch(saved, len(job.corpus.train)),
    )


def _require_same_run(job: Job, comparison: _Comparison) -> RunState:
    """Refuse another model, data set, algorithm or set of adapters.

    Returns the saved state, with its place in the data as this release counts it.
    """
    saved, fresh = comparison.saved, comparison.fresh
    if not from_all_ranks(own_rank() == 0 and job.source.matches(saved.model_fingerprint))[0]:
        changed = comparison.changed_keys("model.")
        raise comparison.refusal("model", "model.name", changed, "its content has changed")
    if saved.data_fingerprint != fresh.data_fingerprint:
        _require_same_rows(job, comparison)
        saved = with_new_samples(job, saved)
    if not is_algorithm_of(saved, job.config.algorithm.name):
        raise comparison.refusal("algorithm", "algorithm.name", ["algorithm.name"])
    for key in ("lora.rank", "lora.targets", "lora.tokens"):
        if key in comparison.changes:
            raise comparison.refusal("set of trained weights", key, [key])
    _require_same_tensors(job, comparison)
    return saved


def _require_same_tensors(job: Job, comparison: _Comparison) -> None:
    """transformers' layers stack the experts, and megatron's keep them apart."""
    key = "model.implementation"
    before = comparison.saved.settings.get(key, "auto")
    if before == job.config.model.implementation:
        return
    model = job.source.architecture
    needed = adapter_shapes(model, job.config.lora) or model.tensor_shapes()
    if absent := sorted(needed.keys() - SavedWeights(comparison.checkpoint).shapes.keys()):
        cause = f"{key}={before}, which has no tensor {absent[0]}"
        raise comparison.refusal("implementation", key, [], cause)


def _require_same_rows(job: Job, comparison: _Comparison) -> None:
    """The tokens differ. Only a run of format 1 may go on then, if its rows are the same."""
    saved, fresh = comparison.saved, comparison.fresh
    changed = comparison.changed_keys("data.", *_ALGORITHM_DATA_KEYS)
    changed = [key for key in changed if key not in _FREE_DATA_KEYS]
    cause = "its content has changed"
    if saved.data_files_digest == fresh.data_files_digest:
        cause = "its files now give other tokens"
        if job.corpus.tools:
            cause += ", as they do if a tool's name, hints or docstring have changed"
    is_format_1 = saved.data_files_digest is None
    if not is_format_1:
        raise comparison.refusal("data", "data.train", changed, cause)

    changed = [key for key in changed if not is_respelled(key, saved, fresh)]
    has_same_rows = has_cached_rows(job, saved)
    if "data.train" in changed and (has_same_rows or may_have_moved(saved, fresh)):
        changed.remove("data.train")
    if changed:
        raise comparison.refusal("data", "data.train", changed)
    if not has_same_rows:
        require_older_files(job, comparison.checkpoint)


def _fresh_state(job: Job) -> RunState:
    config = job.config
    algorithm_name = config.algorithm.name
    return RunState(
        data_fingerprint=job.corpus.train.fingerprint,
        data_files_digest=job.corpus.train_files_digest,
        model_fingerprint=job.source.fingerprint(),
        model_locator=job.source.locator,
        model_commit=job.source.commit,
        teacher_fingerprint=job.teacher.fingerprint() if job.teacher else None,
        teacher_commit=job.teacher.commit if job.teacher else None,
        settings=_settings_to_save(config),
        given=sorted(config.given),
        work_dir=os.getcwd(),
        reward_code=code_digests(config.algorithm.user_functions),
        algorithm_code=code_digests([algorithm_name]).get(algorithm_name),
        run_id=secrets.token_hex(8),
    )


def _settings_to_save(config: Config) -> dict[str, Any]:
    """Checkpoints get shared, so an algorithm's or a server's setting with a secret is left out."""
    saved = {}
    for key, value, _ in settings(config):
        may_be_secret = key.startswith(("algorithm.", "rollout.")) and key != "algorithm.name"
        if key != "run_dir" and not (may_be_secret and holds_secret(key, value, config)):
            saved[key] = value
    return saved


def _changes(saved: RunState, fresh: RunState) -> dict[str, str]:
    changes = {}
    for key, value in fresh.settings.items():
        if saved.settings.get(key, value) != value:
            changes[key] = f"{key}: {saved.settings[key]} -> {value}"
        elif key not in saved.settings and key in fresh.given and value is not None:
            changes[key] = f"{key}: unset -> {value}"  # The key is newer than the run.
    for spec, code in fresh.reward_code.items():
        if saved.reward_code.get(spec, code) != code:
            changes[f"code of {spec}"] = f"the code of the reward {spec}"
    if saved.algorithm_code not in (None, fresh.algorithm_code):
        changes["code"] = f"the code of the algorithm {fresh.settings['algorithm.name']}"
    if saved.teacher_fingerprint != fresh.teacher_fingerprint:
        changes["teacher"] = "the teacher's weights or config"
    return changes


def _begun_epoch(saved: RunState, size: int) -> dict[str, Any] | None:
    """The order of the epoch that is under way, which a new seed must not change."""
    epoch, taken = divmod(saved.position, size)
    if not taken:
        return None
    if saved.begun_epoch and saved.begun_epoch["epoch"] == epoch:
        return saved.begun_epoch
    return asdict(EpochOrder(epoch, saved.settings["data.shuffle"], saved.settings["seed"]))
