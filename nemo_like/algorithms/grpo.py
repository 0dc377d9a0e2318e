"""GRPO: sample a group for each prompt, and move towards the completions that beat their group."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.algorithms.advantages import group_advantages, has_signal
from nemo_like.algorithms.base import Phases
from nemo_like.algorithms.clipped_loss import clipped_objective, has_gradient, token_weights
from nemo_like.config import GrpoConfig
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import Metrics, Policy
from nemo_like.rollout.rollouts import Rollouts
from nemo_like.rollout.scoring import Group, logged_metrics
from nemo_like.sample import IGNORE, Sample

logger = logging.getLogger(__name__)

_GROUPS_SHOWN = 2
_FLAT_STEPS_BEFORE_WARNING = 3


class Grpo:
    def __init__(self, config: GrpoConfig, rollouts: Rollouts) -> None:
        self._config, self._rollouts = config, rollouts
        self._flat_steps = 0
        self.records: list[dict[str, Any]] = []

    def step(self, policy: Policy, rows: Sequence[int], step: int, lr: float) -> Metrics:
        phases = Phases()
        with heartbeat.interruptible():  # Up to here, giving up the step leaves no trace.
            rollout = self._rollouts.for_training(policy, rows, step, phases)
        groups = rollout.groups
        self.records = [row for group in groups[:_GROUPS_SHOWN] for row in group.records()]
        self._warn_if_flat(groups)
        metrics = rollout.metrics | update(policy, self._config, groups, lr, phases)
        metrics |= phases.metrics
        return logged_metrics(rollout.own_groups, ours=metrics) | metrics

    def validate(self, policy: Policy, dataset: Dataset, step: int) -> Metrics:
        metrics, self.records = self._rollouts.evaluate(policy, dataset, step)
        return metrics

    def _warn_if_flat(self, groups: Sequence[Group]) -> None:
        flat = not any(has_signal(group.rewards) for group in groups)
        self._flat_steps = self._flat_steps + 1 if flat else 0
        if self._flat_steps == _FLAT_STEPS_BEFORE_WARNING:
            logger.info(
                "Warning: for %d steps every group's rewards have been equal, so nothing is "
                "learnt. Check algorithm.rewards and algorithm.max_new_tokens.\n"
                "  completion: %r\n  expected:   %r\n  reward:     %s",
                self._flat_steps,
                *(self.records[0][key] for key in ("completion", "answer", "reward")),
            )


def update(
    policy: Policy, config: GrpoConfig, groups: Sequence[Group], lr: float, phases: Phases
) -> Metrics:
    """All the updates of one rollout."""
    parts = np.array_split(np.arange(len(groups)), min(config.minibatches, len(groups)))
    minibatches = [_Minibatch(config, [groups[index] for index in part]) for part in parts]
    with phases.timed("logprobs"):
        for batch in minibatches:
            # The first update is on-policy: its old logprobs are its new ones.
            if config.epochs > 1 or batch is not minibatches[0]:
                batch.inputs["old"] = batch.logprobs(policy)
            if config.kl_coef:
                batch.inputs["reference"] = batch.logprobs(policy, reference=True)
    with phases.timed("train"):
        updates = [batch.train(policy, lr) for _ in range(config.epochs) for batch in minibatches]
    computed = [batch.computed_targets for batch in minibatches] * config.epochs
    names = dict.fromkeys(name for metrics in updates for name in metrics)
    combined = {name: _combine(name, updates, computed, config.epochs) for name in names}
    return combined | {"train/skipped_updates": sum(map(_was_skipped, updates))}


def _was_skipped(metrics: Metrics) -> bool:
    return not math.isfinite(metrics["train/grad_norm"])


def _combine(name: str, updates: Sequence[Metrics], computed: Sequence[int], epochs: int) -> float:
    values = [metrics.get(name, 0.0) for metrics in updates]
    if name.startswith("max_seq"):
        return max(values)
    if name.endswith(("/tokens", "_tokens")) or name.startswith("tokens/"):
        return sum(values) // epochs
    if name.startswith(("compute_s/", "time/")) or name == "train/flops":
        return sum(values)
    # The rest are means over the updates that were made.
    made = [index for index, metrics in enumerate(updates) if not _was_skipped(metrics)]
    if not made:
        return math.nan if name == "train/grad_norm" else sum(values) / len(values)
    values, computed = [values[index] for index in made], [computed[index] for index in made]
    if name in ("train/clip_fraction", "train/logprob_gap", "train/kl") and any(computed):
        return float(np.average(values, weights=computed))
    return sum(values) / len(values)


class _Minibatch:
    """Whole groups, as samples with one value a target for the loss."""

    def __init__(self, config: GrpoConfig, groups: Sequence[Group]) -> None:
        self._config = config
        self._samples: list[Sample] = []
        self._counts: list[int] = []
        sampler: list[float] = []
        for number, group in enumerate(groups):
            prompt = group.prompt.input_ids
            for completion in group.completions:
                # The sampled ids themselves are trained; their text is never tokenised again.
                input_ids = np.concatenate([prompt, completion.tokens]).astype(np.int32)
                masked = config.mask_truncated and completion.truncated
                count = 0 if masked else len(completion.tokens)
                labels = input_ids.copy()
                labels[: len(labels) - count] = IGNORE
                self._samples.append(Sample(input_ids, labels, group=number, prefix=len(prompt)))
                self._counts.append(count)
                sampler += completion.logprobs[:count]
        advantages = np.concatenate([self._advantages(group) for group in groups])
        matters = has_gradient(config, torch.from_numpy(advantages)).numpy()
        self._needed = np.flatnonzero(matters & (np.array(self._counts) > 0)).tolist()
        self.computed_targets = sum(self._counts[index] for index in self._needed)
        inputs = {
            "advantage": advantages.repeat(self._counts),
            "weight": token_weights(config, self._counts).repeat(self._counts),
            "sampler": sampler,
        }
        self.inputs = {name: torch.tensor(x, dtype=torch.float32) for name, x in inputs.items()}

    def logprobs(self, policy: Policy, reference: bool = False) -> Tensor:
        temperature = self._config.temperature
        return policy.logprobs(self._samples, temperature, reference=reference, needed=self._needed)

    def train(self, policy: Policy, lr: float) -> Metrics:
        objective = clipped_objective(self._config, self._counts, self.computed_targets)
        return policy.train_step(self._samples, objective, lr, self.inputs, needed=self._needed)

    def _advantages(self, group: Group) -> NDArray[np.float64]:
        config, rewards = self._config, group.rewards
        if ramp := config.overlong_fraction * config.max_new_tokens:
            room = config.max_new_tokens - np.array([len(one.tokens) for one in group.completions])
            rewards = rewards + np.minimum(room / ramp - 1, 0)
        return group_advantages(rewards, config.scale_advantages)
