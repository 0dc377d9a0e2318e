"""GRPO's step: divide the scored groups into minibatches, and make an update from each.

All the old logprobs are computed before the first update, because the clip measures how far the
policy has moved from the one that sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nemo_like.algorithms.grpo.advantages import advantages_of
from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.algorithms.grpo.loss import clipped_objective, has_gradient, token_weights
from nemo_like.algorithms.grpo.plain import grpo_formulas
from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.algorithms.rollout_algorithm import RolloutAlgorithm
from nemo_like.config.algorithm import REFERENCE
from nemo_like.interfaces import Batch, Models, Objective, Trainer
from nemo_like.metrics import Metrics, Stopwatch
from nemo_like.rollout.groups import Group
from nemo_like.sample import SampleSet, Trajectory


class Grpo(RolloutAlgorithm):
    Config = GrpoConfig

    def update(self, groups: Sequence[Group], models: Models, trainer: Trainer) -> Metrics:
        return make_updates(self.config, groups, models, trainer)

    def plain_formulas(self) -> PlainFormulas:
        return grpo_formulas(self.config)


@dataclass(frozen=True)
class Minibatch:
    """All that one update takes."""

    batch: Batch
    objective: Objective
    inputs: dict[str, Any]


def make_updates(
    config: GrpoConfig, groups: Sequence[Group], models: Models, trainer: Trainer
) -> Metrics:
    stopwatch = Stopwatch()
    minibatches = []
    with stopwatch.timing("time/train_s"):
        for indices in np.array_split(range(len(groups)), min(config.minibatches, len(groups))):
            part = [groups[index] for index in indices]
            minibatches.append(place_minibatch(config, part, trainer))
    with stopwatch.timing("time/logprobs_s"):
        for number, minibatch in enumerate(minibatches):
            batch, inputs = minibatch.batch, minibatch.inputs
            # The very first update is on-policy: its old logprobs are its new ones.
            if number > 0 or config.epochs > 1:
                inputs["old"] = models.policy.logprobs(batch, config.temperature)
            if config.kl_coef:
                inputs["reference"] = models.frozen[REFERENCE].logprobs(batch, config.temperature)
    with stopwatch.timing("time/train_s"):
        for _ in range(config.epochs):
            for minibatch in minibatches:
                trainer.update(minibatch.batch, minibatch.objective, minibatch.inputs)
    return stopwatch.seconds


def place_minibatch(config: GrpoConfig, groups: Sequence[Group], trainer: Trainer) -> Minibatch:
    sets = []
    target_counts = []
    for group in groups:
        trajectories = [_as_trained(config, trajectory) for trajectory in group.trajectories]
        sets.append(SampleSet(trajectories, prefix=group.prompt_length))
        target_counts += [trajectory.target_count for trajectory in trajectories]
    advantages = np.concatenate([advantages_of(config, group) for group in groups])
    needed_targets = has_gradient(config, torch.from_numpy(advantages)).numpy() * target_counts
    batch = trainer.place(sets, needed=np.flatnonzero(needed_targets).tolist())
    inputs = {
        "advantage": advantages,
        "weight": token_weights(config, batch),
        "sampler": batch.sampler_logprobs,
    }
    return Minibatch(batch, clipped_objective(config, int(needed_targets.sum())), inputs)


def _as_trained(config: GrpoConfig, trajectory: Trajectory) -> Trajectory:
    if config.mask_truncated and trajectory.truncated:
        return trajectory.without_targets()
    return trajectory
