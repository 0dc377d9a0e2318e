"""The learning rate of each step: a linear warm-up, and then one of transformers' schedules.

It is a function of the step alone, so that a resumed run has no scheduler state to restore.
"""

from collections.abc import Callable
from functools import cache

import torch
from transformers import get_scheduler

from nemo_like.config.training import OptimConfig

# For each optim.schedule, transformers' name and options. Linear decay is a polynomial of power 1.
_SCHEDULES: dict[str, tuple[str, dict[str, float]]] = {
    "constant": ("constant", {}),
    "linear": ("polynomial", {"power": 1, "lr_end": 0}),
    "cosine": ("cosine", {}),
}


def learning_rate(
    config: OptimConfig, step: int, total_steps: int, from_zero: bool = True
) -> float:
    """`step` counts from 1. RL does not warm up `from_zero`, which would waste a whole rollout."""
    steps_done = step - 1
    if steps_done < config.warmup_steps:
        if from_zero:
            return config.peak_lr * steps_done / config.warmup_steps
        return config.peak_lr * step / (config.warmup_steps + 1)
    decay = _decay(config.schedule, max(1, total_steps - config.warmup_steps))
    return config.peak_lr * decay(steps_done - config.warmup_steps)


@cache
def _decay(schedule: str, decay_steps: int) -> Callable[[int], float]:
    """The share of the peak rate, as a function of the steps since the warm-up."""
    name, options = _SCHEDULES[schedule]
    # transformers builds a schedule only around a torch optimizer, which ours is not.
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return get_scheduler(name, placeholder, 0, decay_steps, options).lr_lambdas[0]
