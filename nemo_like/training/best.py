"""Which step of a run is the best by `checkpoint.best`."""

import logging
import math
from typing import Any

from nemo_like.interfaces import Metrics
from nemo_like.runtime.run_state import RunState
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

# The `algorithm` keys that change what a validation of the same model gives.
_SCORING_KEYS = (
    *("rewards", "reward_weights", "format_regex", "pass_reward"),
    *("max_new_tokens", "stop", "temperature", "top_p", "top_k"),
)


class BestStep:
    """Keeps `state.best` and `state.kept_steps`."""

    def __init__(self, job: Job, state: RunState) -> None:
        self._metric, self._state = job.config.checkpoint.best, state
        self._judge = _judge(job, state)

    def needs_starting_score(self) -> bool:
        """Whether the comparison begins here. A score means nothing under another judge."""
        best = self._state.best
        if self._metric is None:
            return False
        if best and any(best.get(name) != value for name, value in self._judge.items()):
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
        sign, best = -1 if self._metric == "val/loss" else 1, self._state.best
        if not sign * metrics[self._metric] > (sign * best["value"] if best else -math.inf):
            return False
        self._state.best = {**self._judge, "value": metrics[self._metric], "step": self._state.step}
        return True


def _judge(job: Job, state: RunState) -> dict[str, Any]:
    data = job.corpus.validation
    judge: dict[str, Any] = {
        "metric": job.config.checkpoint.best,
        "data": None if data is None else data.fingerprint,
    }
    if job.config.new_tokens:
        judge["scoring"] = {key: getattr(job.config.algorithm, key) for key in _SCORING_KEYS}
        judge["reward_code"] = state.reward_code
    return judge
