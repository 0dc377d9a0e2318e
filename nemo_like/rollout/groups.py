"""A prompt's scored completions, which is what an algorithm learns from.

Every rank has every group, so a group holds only numbers. Its text stays where it was scored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_like.metrics import Metrics
from nemo_like.rollout.episodes.counts import EpisodeCounts
from nemo_like.sample import Trajectory

Scores = NDArray[np.float64]  # One for each completion, with NaN where there is none.

# In a request's identity. No resampling gets this far, so validation has random streams of its own.
VALIDATION_ATTEMPT = 2**31


@dataclass
class GroupScores:
    """What the reward functions found for one group. Every rank gets this."""

    by_reward: dict[str, Scores] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # Why a reward gave no scores at all.
    refusals: dict[str, str] = field(default_factory=dict)  # What it returned in place of scores.
    logged: list[tuple[str, float]] = field(default_factory=list)  # The rewards' own metrics.
    episodes: list[EpisodeCounts] = field(default_factory=list)  # If the completions are episodes.


@dataclass(frozen=True)
class Group:
    """The completions of one prompt, with one reward for each."""

    row: int  # The prompt's row in its data set.
    trajectories: Sequence[Trajectory]
    rewards: Scores  # The weighted sum of the reward functions.
    scores: GroupScores = field(default_factory=GroupScores)
    records: Sequence[dict[str, object]] = ()  # Its completions as text, on their owner only.

    @property
    def prompt_length(self) -> int:
        """The tokens that all its prompts begin with. An environment may add others to each."""
        return self.trajectories[0].prompt_length - self.trajectories[0].unshared_length

    @property
    def has_signal(self) -> bool:
        return rewards_differ(self.rewards)


def completion_metrics(groups: Sequence[Group]) -> Metrics:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    lengths = [trajectory.completion_length for trajectory in trajectories]
    entropy = sum(trajectory.entropy for trajectory in trajectories)
    return {
        "rollout/length_mean": finite_mean(lengths),
        "rollout/length_max": max(lengths),
        "rollout/truncated": finite_mean([trajectory.truncated for trajectory in trajectories]),
        "rollout/entropy": entropy / sum(trajectory.target_count for trajectory in trajectories),
    }


def validation_lengths(trajectories: Sequence[Trajectory]) -> dict[str, NDArray[np.float64]]:
    """Each metric's value for each completion."""
    return {
        "val/length_mean": np.array([one.completion_length for one in trajectories], np.float64),
        "val/truncated": np.array([one.truncated for one in trajectories], np.float64),
    }


def episodes_of(groups: Sequence[Group]) -> list[EpisodeCounts]:
    return [episode for group in groups for episode in group.scores.episodes]


def rewards_differ(rewards: Scores) -> bool:
    scored = rewards[np.isfinite(rewards)]
    return bool(len(scored) and scored.min() < scored.max())


def finite_mean(values: Sequence[float] | NDArray[np.float64]) -> float:
    """The mean of the finite values, or NaN if there is none."""
    finite = np.asarray(values, dtype=np.float64)[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else np.nan
