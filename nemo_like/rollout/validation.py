"""GRPO's validation metrics, by which a model never looks better for being unscorable.

A completion that a reward could not score counts as wrong, and gets the worst score so far. Only
rows that have no answer for a built-in reward are left out, as that is the same for every model.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_like.config import GrpoConfig
from nemo_like.rollout.rewards import Reward
from nemo_like.rollout.scoring import Group

ByRow = NDArray[np.float64]  # NaN for a row that is left out.


class Judge:
    def __init__(self, config: GrpoConfig, rewards: Mapping[str, Reward]) -> None:
        self._config, self._rewards = config, rewards
        self._weights = dict(zip(rewards, config.weights, strict=True))
        self._worst: dict[str, float] = defaultdict(float)  # By metric. Never better than 0.

    def note_scores(self, groups: Sequence[Group]) -> None:
        """Learn how bad a score can be."""
        totals = np.concatenate([group.rewards for group in groups])
        self._worst["val/reward"] = np.fmin.reduce(totals, initial=self._worst["val/reward"])
        for name, weight in self._weights.items():
            metric, worse = f"val/rewards/{name}", np.fmax if weight < 0 else np.fmin
            scores = np.concatenate([group.scores(name) for group in groups])
            self._worst[metric] = worse.reduce(scores, initial=self._worst[metric])

    def greedy(self, groups: Sequence[Group]) -> dict[str, ByRow]:
        """For groups of one completion."""
        self.note_scores(groups)
        totals = np.concatenate([group.rewards for group in groups])
        left_out = {name: self._left_out(name, groups) for name in self._rewards}
        left_out_by_all = np.all(list(left_out.values()), axis=0)
        values = {
            "val/reward": self._filled("val/reward", totals, left_out_by_all),
            "val/accuracy": self._share_passed(groups),
            "val/unscored": np.isnan(totals).astype(np.float64),
        }
        for name in self._rewards:
            metric = f"val/rewards/{name}"
            scores = np.concatenate([group.scores(name) for group in groups])
            values[metric] = self._filled(metric, scores, left_out[name])
        return values

    def sampled(self, groups: Sequence[Group]) -> dict[str, ByRow]:
        shares = self._share_passed(groups)
        return {"val/pass@1": shares, f"val/pass@{self._config.pass_at}": np.ceil(shares)}

    def _share_passed(self, groups: Sequence[Group]) -> ByRow:
        """By the first reward alone, unweighted."""
        first = next(iter(self._rewards))
        shares = [np.mean(group.scores(first) >= self._config.pass_reward) for group in groups]
        return np.where(self._left_out(first, groups), np.nan, shares)

    def _left_out(self, name: str, groups: Sequence[Group]) -> NDArray[np.bool_]:
        if not self._rewards[name].reads_answers:
            return np.zeros(len(groups), dtype=bool)
        return np.array([name in x.scored and np.isnan(x.scores(name)).all() for x in groups])

    def _filled(self, metric: str, scores: ByRow, left_out: NDArray[np.bool_]) -> ByRow:
        if np.isnan(scores).all():  # With nothing to go by, there is no figure.
            return scores
        return np.where(np.isnan(scores) & ~left_out, self._worst[metric], scores)
