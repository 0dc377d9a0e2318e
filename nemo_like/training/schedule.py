"""The learning rate of each step: a linear warm-up, and then one of transformers' schedules.

It is a function of the step alone, so that a resumed run has no scheduler state to restore.
"""

import math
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
    "wsd": ("cosine", {}),  # Over its last steps only.
}


def learning_rate(
    config: OptimConfig, step: int, total_steps: int, from_zero: bool = True
) -> float:
    """`step` counts from 1. RL does not warm up `from_zero`, which would waste a whole rollout."""
    steps_done = step - 1
    floor = config.peak_lr * config.min_lr_ratio
    warmup_steps = config.warmup_steps or math.ceil(total_steps * config.warmup_ratio)
    if steps_done < warmup_steps:
        start = floor if config.schedule == "wsd" else 0.0
        if from_zero:
            return start + (config.peak_lr - start) * steps_done / warmup_steps
        return start + (config.peak_lr - start) * step / (warmup_steps + 1)

    decay_start = warmup_steps
    if config.schedule == "wsd":
        decay_start = max(warmup_steps, total_steps - math.ceil(total_steps * config.decay_ratio))
    decay = _decay(config.schedule, max(1, total_steps - decay_start))
    return floor + (config.peak_lr - floor) * decay(max(0, steps_done - decay_start))


@cache
def _decay(schedule: str, decay_steps: int) -> Callable[[int], float]:
    """It falls from 1 to 0, as a function of the steps since the decay began."""
    name, options = _SCHEDULES[schedule]
    # transformers builds a schedule only around a torch optimizer, which ours is not.
    placeholder = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return get_scheduler(name, placeholder, 0, decay_steps, options).lr_lambdas[0]
