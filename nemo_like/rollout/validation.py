"""Validation metrics from rewards, by which a model never looks better for being unscorable.

A completion that a reward could not score counts as wrong, and gets the worst score so far. Only
rows that have no answer for a built-in reward are left out, as that is the same for every model.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes.counts import validation_values
from nemo_like.rollout.groups import Group, episodes_of, validation_lengths
from nemo_like.rollout.rewards import Reward
from nemo_like.rollout.scoring import scores_of

ByRow = NDArray[np.float64]  # NaN for a row that is left out.


class ValidationScores:
    def __init__(
        self, config: RolloutConfig, rewards: Mapping[str, Reward], weights: Sequence[float]
    ) -> None:
        self._config = config
        self._rewards = rewards
        self._weights = dict(zip(rewards, weights, strict=True))
        self._worst: dict[str, float] = defaultdict(float)  # By metric. Never better than 0.

    def note_scores(self, groups: Sequence[Group]) -> None:
        """Learn how bad a score can be."""
        totals = np.concatenate([group.rewards for group in groups])
        self._worst["val/reward"] = np.fmin.reduce(totals, initial=self._worst["val/reward"])
        for name, weight in self._weights.items():
            metric = f"val/rewards/{name}"
            worse = np.fmax if weight < 0 else np.fmin
            self._worst[metric] = worse.reduce(scores_of(name, groups), initial=self._worst[metric])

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
            values[metric] = self._filled(metric, scores_of(name, groups), left_out[name])
        values |= validation_lengths([group.trajectories[0] for group in groups])
        return values | validation_values(episodes_of(groups))

    def sampled(self, groups: Sequence[Group]) -> dict[str, ByRow]:
        shares = self._share_passed(groups)
        return {"val/pass@1": shares, f"val/pass@{self._config.pass_at}": np.ceil(shares)}

    def _share_passed(self, groups: Sequence[Group]) -> ByRow:
        """Each group's share of right answers, by the first reward alone and unweighted."""
        first = next(iter(self._rewards))
        scores = scores_of(first, groups).reshape(len(groups), -1)
        shares = np.mean(scores >= self._config.pass_reward, axis=1)
        return np.where(self._left_out(first, groups), np.nan, shares)

    def _left_out(self, name: str, groups: Sequence[Group]) -> NDArray[np.bool_]:
        """A built-in reward that works, and yet scores nothing, has found no answer in the row."""
        left_out = np.zeros(len(groups), dtype=bool)
        if self._rewards[name].reads_answers:
            for index, group in enumerate(groups):
                has_no_score = np.isnan(group.scores.by_reward[name]).all()
                left_out[index] = has_no_score and name not in group.scores.failures
        return left_out

    def _filled(self, metric: str, scores: ByRow, left_out: NDArray[np.bool_]) -> ByRow:
        if np.isnan(scores).all():  # With nothing to go by, there is no figure.
            return scores
        return np.where(np.isnan(scores) & ~left_out, self._worst[metric], scores)
