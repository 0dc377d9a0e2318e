"""Which step of a run is the best by `checkpoint.best`, and its export.

A resume may change the validation data or the rewards, and scores from before and after cannot be
compared. So the best score is stored together with everything that it depends on.
"""

import logging
import math
from pathlib import Path
from typing import Any

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import Config
from nemo_like.errors import UserError
from nemo_like.metrics import Metrics
from nemo_like.runtime.checkpoints import Checkpoints, find_damage
from nemo_like.runtime.run_state import RunState
from nemo_like.training.export import export, has_weights_of
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

BEST_DIR = "hf-best"


class BestStep:
    """Keeps `state.best` and `state.kept_steps`."""

    def __init__(self, job: Job, state: RunState) -> None:
        self._metric = job.config.checkpoint.best
        self._directions = job.config.algorithm.needs.directions
        self._state = state
        self._conditions = _conditions(job, state)

    def needs_starting_score(self) -> bool:
        """Whether the comparison begins at the current step."""
        best = self._state.best
        if self._metric is None:
            return False
        before = {name: best.get(name) for name in self._conditions}
        if best and _without_folders(before) != _without_folders(self._conditions):
            logger.info(
                "The metric, its data or its rewards have changed, so the comparison for "
                "checkpoint.best starts again. Step %d, the best so far, is kept.",
                best["step"],
            )
            self._state.kept_steps.append(best["step"])
            self._state.best = {}
        return not self._state.best

    def compare(self, metrics: Metrics) -> bool:
        """Whether the current step has become the best."""
        if self._metric is None:
            return False
        if self._metric not in metrics:
            raise UserError(
                f"checkpoint.best={self._metric} is not among the metrics that the algorithm's "
                f"`validate` returned: {', '.join(metrics)}. Return it under its declared name."
            )
        sign = 1 if self._directions[self._metric] == "higher" else -1
        to_beat = sign * self._state.best["value"] if self._state.best else -math.inf
        if not sign * metrics[self._metric] > to_beat:  # NaN beats nothing.
            return False
        self._state.best = {
            **self._conditions,
            "value": metrics[self._metric],
            "step": self._state.step,
        }
        return True


def export_best(state: RunState, run_dir: Path, config: Config) -> Path | None:
    """Returns the folder that now holds the best step, if there is one. All ranks call this."""
    if not (config.checkpoint.best and state.best):
        return None
    checkpoint = Checkpoints(run_dir).folder(state.best["step"])
    folder = run_dir / BEST_DIR
    if damage := find_damage(checkpoint):
        if own_rank() == 0:
            logger.warning("The best step is not exported, as in %s, %s.", checkpoint, damage)
        return None
    is_exported = from_all_ranks(has_weights_of(checkpoint, folder))[0]
    if not is_exported or "export.dtype" in config.given:
        export(checkpoint, folder, config)
    return folder


def _without_folders(value: Any) -> Any:
    """A `path/file.py:name` stays the same code when it is named from another folder."""
    if isinstance(value, dict):
        return sorted((_without_folders([*item]) for item in value.items()), key=str)
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if isinstance(value, str) and ".py:" in value:
        return Path(value).name
    return value


def _conditions(job: Job, state: RunState) -> dict[str, Any]:
    data = job.corpus.validation
    conditions: dict[str, Any] = {
        "metric": job.config.checkpoint.best,
        "data": None if data is None else data.fingerprint,
    }
    if scoring := job.config.algorithm.scoring_settings:
        conditions["scoring"] = scoring
        conditions["reward_code"] = state.reward_code
    if state.algorithm_code:  # A user's own algorithm may compute the metric itself.
        conditions["algorithm_code"] = state.algorithm_code
    if state.teacher_fingerprint:
        conditions["teacher"] = state.teacher_fingerprint
    return conditions
