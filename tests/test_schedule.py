"""The learning rate's schedules, against transformers' own."""

import numpy as np
import pytest
import torch
from transformers import TrainingArguments, get_scheduler

from nemo_like.config.training import OptimConfig
from nemo_like.training.schedule import learning_rate
from tests.command_line import refusal_of

PEAK = 3e-4


def transformers_rates(name, total, warmup, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    scheduler = get_scheduler(name, optimizer, warmup, total, options)
    rates = []
    for _ in range(total):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("schedule", ["linear", "cosine", "wsd"])
def test_each_rate_equals_transformers(schedule, tmp_path):
    rng = np.random.default_rng(0)
    arguments = TrainingArguments(tmp_path, use_cpu=True)
    # In floating point, 7% of 100 steps is a little over 7, which transformers rounds up to 8.
    for total in [100, *rng.integers(10, 200, 20).tolist()]:
        for ratio, floor in [(0.07, 0.1), (0.3, 0.0), (0.0, 0.5)]:
            arguments.warmup_steps = ratio
            name, options = {
                "linear": ("polynomial", {"lr_end": floor * PEAK}),
                "cosine": ("cosine_with_min_lr", {"min_lr_rate": floor}),
                "wsd": (
                    "warmup_stable_decay",
                    {"num_decay_steps": (total + 3) // 4, "min_lr_ratio": floor},
                ),
            }[schedule]
            expected = transformers_rates(name, total, arguments.get_warmup_steps(total), options)
            config = OptimConfig(
                PEAK, schedule=schedule, warmup_ratio=ratio, min_lr_ratio=floor, decay_ratio=0.25
            )
            got = [learning_rate(config, step + 1, total) for step in range(total)]
            np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_the_decay_of_wsd_takes_no_step_from_the_warm_up():
    wsd = OptimConfig(PEAK, schedule="wsd", warmup_steps=4, decay_ratio=0.9)
    got = [learning_rate(wsd, step + 1, 10) for step in range(10)]
    np.testing.assert_allclose(got, transformers_rates("cosine", 10, 4, {}))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("optim=adamw_cosine optim.warmup_ratio=0.1", "Set one of them to 0"),
        ("optim.min_lr_ratio=0.1", "optim.schedule=constant has none"),
        ("optim.decay_ratio=0.2", "applies to optim.schedule=wsd"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(capsys, settings, complaint):
    assert complaint in refusal_of(capsys, *settings.split())
