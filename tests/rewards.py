"""Reward functions that the tests name on the command line."""

import json
import os
import random


def mean_id(completion_ids):
    return sum(completion_ids) / len(completion_ids) / 100


def recorded(completion_ids, row, trainer_state, **_):
    """A dense reward that writes each rollout down, for the reference to replay."""
    with open(f"rollouts-{os.getpid()}.jsonl", "a") as file:
        for number, ids in zip(row, completion_ids, strict=True):
            print(
                json.dumps({"step": trainer_state.global_step, "row": number, "ids": ids}),
                file=file,
            )
    return [mean_id(ids) for ids in completion_ids]


def too_few(completions, **_):
    return [1.0]


def noise(completions, **_):
    return [random.random() for _ in completions]


def flat_for_early_rows(completion_ids, row):
    return [mean_id(ids) * (row[0] >= 3) for ids in completion_ids]


def constant(completions):
    return [0.35] * len(completions)


def broken(completions):
    return [1 / 0]
