"""Learning-rate schedules, step for step those of transformers' `get_scheduler`."""

import math

from nemo_like.config import OptimConfig


def learning_rate(
    config: OptimConfig, step: int, total_steps: int, from_zero: bool = True
) -> float:
    """`step` counts from 1. RL does not warm up `from_zero`, which would waste a whole rollout."""
    done = step - 1
    if done < config.warmup_steps:
        if from_zero:
            return config.peak_lr * done / config.warmup_steps
        return config.peak_lr * step / (config.warmup_steps + 1)
    progress = (done - config.warmup_steps) / max(1, total_steps - config.warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return config.peak_lr * factors[config.schedule]
