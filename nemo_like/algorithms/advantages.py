"""How much better each completion is than the others of its group."""

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-4  # As in TRL. It bounds the advantage when rewards barely differ.


def has_signal(rewards: NDArray[np.float64]) -> bool:
    scored = rewards[np.isfinite(rewards)]
    return bool(len(scored) and scored.min() < scored.max())


def group_advantages(rewards: NDArray[np.float64], scale: bool = True) -> NDArray[np.float64]:
    """For one group. A reward that is not finite is unscored, and gets no advantage."""
    advantages, scored = np.zeros_like(rewards), np.isfinite(rewards)
    # Equal rewards give exactly zero, where subtracting their mean would leave rounding noise.
    if has_signal(rewards):
        values = rewards[scored]
        advantages[scored] = (values - values.mean()) / (
            values.std(ddof=1) + _EPSILON if scale else 1
        )
    return advantages
