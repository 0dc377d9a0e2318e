"""GRPO written a second time, from the papers' formulas, for `task=verify`.

It works out the rewards, advantages, minibatches and loss from the sampled tokens alone. It must
share no code with the other files here but the config, or both sides would make the same mistakes.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.algorithms.plain import (
    BySample,
    PlainCompletion,
    PlainFormulas,
    PlainLoss,
    PlainScores,
    PlainStep,
    PlainUpdate,
)
from nemo_like.rewards.arbitrary import arbitrary_reward
from nemo_like.sample import IGNORE, Sample


def grpo_formulas(config: GrpoConfig) -> PlainFormulas:
    return PlainFormulas(partial(_updates, config), config.temperature)


@dataclass(frozen=True)
class _TrainedCompletion:
    """Each tensor has a logprob for each of its trained tokens."""

    sample: Sample
    advantage: float
    sampler: Tensor
    old: Tensor  # Before the step's first update.
    reference: Tensor | None  # Of the starting model.


def _updates(config: GrpoConfig, step: PlainStep) -> list[PlainUpdate]:
    updates: list[PlainUpdate] = []
    is_on_policy = True
    for minibatch in _minibatches(config, step.groups) * config.epochs:
        updates.append(_ClippedUpdate(config, minibatch, is_on_policy))
        if any(len(completion.sampler) for completion in minibatch):  # Else no weight moves.
            is_on_policy = False
    return updates


def _minibatches(
    config: GrpoConfig, groups: Sequence[Sequence[PlainCompletion]]
) -> list[list[_TrainedCompletion]]:
    """Runs of whole groups, the longer runs first."""
    count = min(config.minibatches, len(groups))
    size, longer_runs = divmod(len(groups), count)
    minibatches = []
    start = 0
    for number in range(count):
        stop = start + size + (number < longer_runs)
        minibatch = []
        for group in groups[start:stop]:
            for completion, advantage in zip(group, _advantages(config, group), strict=True):
                minibatch.append(_as_trained(config, completion, advantage))
        minibatches.append(minibatch)
        start = stop
    return minibatches


def _advantages(config: GrpoConfig, group: Sequence[PlainCompletion]) -> list[float]:
    rewards = arbitrary_reward([completion.tokens for completion in group])
    for index, completion in enumerate(group):
        # DAPO's soft punishment grows from 0 to 1 over the last tokens that are allowed.
        allowed = _length_limit(config)
        if config.max_new_tokens is None:
            allowed -= len(completion.prompt)
        buffer = config.overlong_fraction * allowed
        excess = len(completion.tokens) - (allowed - buffer)
        if excess > 0:
            rewards[index] -= excess / buffer
    advantages = []
    for index, reward in enumerate(rewards):
        baseline = list(rewards)
        if config.baseline == "leave_one_out":  # As in RLOO.
            del baseline[index]
        spread = 1.0  # As in Dr. GRPO.
        if config.scale_advantages and len(set(baseline)) > 1:
            spread = statistics.stdev(baseline) + 1e-4
        advantages.append((reward - statistics.mean(baseline)) / spread)
    return advantages


def _length_limit(config: GrpoConfig) -> int:
    """That of a completion or, if it has none of its own, that of a whole sample."""
    limit = config.sample_limit if config.max_new_tokens is None else config.max_new_tokens
    assert limit
    return limit


def _as_trained(
    config: GrpoConfig, completion: PlainCompletion, advantage: float
) -> _TrainedCompletion:
    ids = np.array(completion.prompt + completion.tokens, np.int32)
    labels = np.full_like(ids, IGNORE)
    sample = Sample(ids, labels)
    if config.mask_truncated and completion.truncated:
        nothing = torch.empty(0)
        return _TrainedCompletion(sample, advantage, nothing, nothing, nothing)
    labels[len(completion.prompt) :] = completion.tokens
    return _TrainedCompletion(
        sample, advantage, completion.sampler, completion.policy, completion.reference
    )


class _ClippedUpdate(PlainUpdate):
    def __init__(
        self, config: GrpoConfig, completions: Sequence[_TrainedCompletion], is_on_policy: bool
    ) -> None:
        self._config = config
        self._completions = completions
        self._is_on_policy = is_on_policy
        self.samples = [completion.sample for completion in completions]

    def expected_inputs(self) -> Mapping[str, BySample]:
        old = {}
        reference = {}
        for number, completion in enumerate(self._completions):
            old[number] = completion.old
            if completion.reference is not None:
                reference[number] = completion.reference
        if self._config.kl_coef:
            return {"old": old, "reference": reference}
        return {"old": old}

    def loss(self, job_logprobs: BySample, job_inputs: Mapping[str, BySample]) -> PlainLoss:
        """It is evaluated at the job's logprobs, and differentiated through transformers' own.

        The clip is a step in the gradient, so rounding alone could otherwise put a ratio on the
        other side of it.
        """
        job_old = job_inputs.get("old", {})
        if self._is_on_policy and not job_old:
            job_old = job_logprobs
        job_reference = job_inputs.get("reference", {})

        def clipped_loss(number: int, scores: PlainScores) -> Tensor:
            logprobs = scores.logprobs
            completion = self._completions[number]
            if number in job_logprobs:
                logprobs = job_logprobs[number] + (logprobs - logprobs.detach())
                completion = replace(
                    completion,
                    old=job_old.get(number, completion.old),
                    reference=job_reference.get(number, completion.reference),
                )
            # The papers maximise their objective.
            objective = _objective(self._config, completion, logprobs, scores.entropy)
            return -objective / self._denominator(completion)

        return clipped_loss

    def _denominator(self, completion: _TrainedCompletion) -> int:
        lengths = [len(other.sampler) for other in self._completions if len(other.sampler)]
        if self._config.average == "token":  # DAPO.
            return sum(lengths)
        if self._config.average == "constant":  # Dr. GRPO.
            return _length_limit(self._config) * len(lengths)
        return len(completion.sampler) * len(lengths)


def _objective(
    config: GrpoConfig, completion: _TrainedCompletion, logprobs: Tensor, entropy: Tensor
) -> Tensor:
    objective = _surrogate(config, logprobs - completion.old, completion.advantage)
    if config.importance_cap:  # Truncated importance sampling.
        correction = torch.exp(completion.old - completion.sampler)
        objective = objective * correction.clamp(max=config.importance_cap)
    if completion.reference is not None:  # The k3 estimate, as in DeepSeekMath.
        log_ratio = completion.reference - logprobs
        kl = torch.exp(log_ratio) - 1 - log_ratio
        if config.kl_correction:  # Importance sampling, from the old policy to the new.
            kl = kl * torch.exp(logprobs - completion.old)
        objective = objective - config.kl_coef * kl
    return objective + config.entropy_coef * entropy


def _surrogate(config: GrpoConfig, log_ratios: Tensor, advantage: float) -> Tensor:
    """PPO's clipped objective, written by the sign of the advantage."""
    if config.ratio == "sequence":  # GSPO: the geometric mean of the tokens' ratios.
        log_ratios = log_ratios.mean().expand_as(log_ratios)
    ratios = log_ratios.exp()
    if advantage >= 0:
        return advantage * ratios.clamp(max=1 + config.clip_high)
    return advantage * ratios.clamp(min=1 - config.clip_low, max=config.dual_clip)
