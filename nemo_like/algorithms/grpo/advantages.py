"""How much better each completion is than the others of its group.

The group's own mean stands in for a value model, which is why GRPO needs none.
"""

import numpy as np

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.rollout.groups import Group, Scores, rewards_differ

_EPSILON = 1e-4  # As in TRL. It bounds the advantage when rewards barely differ.
_ROUNDING = 1e-5  # Of an advantage. Rewards that are computed in fp32 differ by less.


def advantages_of(config: GrpoConfig, group: Group) -> Scores:
    rewards = group.rewards
    if config.overlong_fraction:
        # DAPO's penalty grows from 0 to 1 over the last `ramp` tokens that are allowed.
        lengths = np.array([one.completion_length for one in group.trajectories])
        room = np.array([config.room_after(one.prompt_length) for one in group.trajectories])
        ramp = config.overlong_fraction * room
        rewards = rewards + np.minimum((room - lengths) / ramp - 1, 0)
    return group_advantages(rewards, config.scale_advantages, config.baseline)


def group_advantages(rewards: Scores, scale: bool = True, baseline: str = "mean") -> Scores:
    """A reward that is not finite is unscored, and gets no advantage."""
    advantages = np.zeros_like(rewards)
    # Equal rewards give exactly zero, where subtracting their mean would leave rounding noise.
    if rewards_differ(rewards):
        is_scored = np.isfinite(rewards)
        scored = rewards[is_scored]
        if baseline == "mean":
            advantages[is_scored] = _compared(scored, scored, scale)
        else:
            for place, index in enumerate(np.flatnonzero(is_scored)):
                advantages[index] = _compared(rewards[index], np.delete(scored, place), scale)
    return advantages


def _compared(rewards: Scores, peers: Scores, scale: bool) -> Scores:
    """The advantages of `rewards` over the mean of `peers`.

    Equal peers have no deviation to divide by, so as in NeMo RL the advantage stays unscaled. Nor
    may a rounding error, as between 0.1 + 0.2 and 0.3, make it 1 / `_EPSILON` times as large.
    """
    advantages = rewards - peers.mean()
    if scale and np.ptp(peers) > _ROUNDING * np.abs(advantages).max():
        return advantages / (peers.std(ddof=1) + _EPSILON)
    return advantages
