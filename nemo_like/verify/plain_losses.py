"""The losses of `task=verify`, written from their formulas. They share no code with the job's.

A loss takes one sample's index, logprobs and entropies, and gives each target's part of the total.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.interfaces import Completion, Request
from nemo_like.rewards.arbitrary import arbitrary_reward
from nemo_like.sample import IGNORE, Sample

Loss = Callable[[int, Tensor, Tensor], Tensor]


def cross_entropy(samples: Sequence[Sample]) -> Loss:
    count = sum(int((sample.labels[1:] != IGNORE).sum()) for sample in samples)
    return lambda index, logprobs, entropy: -logprobs / count


@dataclass
class Episode:
    """One completion. Each tensor has a logprob for each of its trained tokens."""

    sample: Sample
    advantage: float
    sampler: Tensor
    old: Tensor  # Before the rollout's first update.
    reference: Tensor | None = None  # Of the starting model.


def episodes_of(config: GrpoConfig, request: Request, group: Sequence[Completion]) -> list[Episode]:
    """`old` is the sampler's, until the caller has computed it."""
    rewards = arbitrary_reward([one.tokens for one in group])
    buffer = config.overlong_fraction * config.max_new_tokens
    for index, one in enumerate(group):
        # DAPO's soft punishment grows from 0 to 1 over the last tokens that are allowed.
        excess = len(one.tokens) - (config.max_new_tokens - buffer)
        if excess > 0:
            rewards[index] -= excess / buffer
    mean = statistics.mean(rewards)
    spread = statistics.stdev(rewards) + 1e-4 if config.scale_advantages else 1.0  # 1: Dr. GRPO.
    episodes = []
    for one, reward in zip(group, rewards, strict=True):
        ids = np.array([*request.prompt, *one.tokens], np.int32)
        labels, sampler = np.full_like(ids, IGNORE), torch.empty(0)
        if not (config.mask_truncated and one.truncated):
            labels[len(request.prompt) :], sampler = one.tokens, torch.tensor(one.logprobs)
        episodes.append(Episode(Sample(ids, labels), (reward - mean) / spread, sampler, sampler))
    return episodes


def updates_of(config: GrpoConfig, groups: Sequence[list[Episode]]) -> list[list[Episode]]:
    """Runs of whole groups, the longer runs first, once for each epoch."""
    count = min(config.minibatches, len(groups))
    size, longer = divmod(len(groups), count)
    minibatches, start = [], 0
    for number in range(count):
        stop = start + size + (number < longer)
        minibatches.append([episode for group in groups[start:stop] for episode in group])
        start = stop
    return minibatches * config.epochs


def policy_loss(config: GrpoConfig, episodes: Sequence[Episode]) -> Loss:
    """The papers' objective is to be maximised, and this is its negative."""
    lengths = [len(episode.sampler) for episode in episodes if len(episode.sampler)]

    def loss(index: int, logprobs: Tensor, entropy: Tensor) -> Tensor:
        episode = episodes[index]
        objective = _surrogate(config, logprobs - episode.old, episode.advantage)
        if config.importance_cap:  # Truncated importance sampling.
            correction = torch.exp(episode.old - episode.sampler)
            objective = objective * correction.clamp(max=config.importance_cap)
        if episode.reference is not None:  # The k3 estimate, as in DeepSeekMath.
            ratio = torch.exp(episode.reference - logprobs)
            objective = objective - config.kl_coef * (ratio - 1 - (episode.reference - logprobs))
        objective = objective + config.entropy_coef * entropy
        if config.average == "token":  # DAPO.
            return -objective / sum(lengths)
        if config.average == "constant":  # Dr. GRPO.
            return -objective / config.max_new_tokens / len(lengths)
        return -objective / len(logprobs) / len(lengths)

    return loss


def _surrogate(config: GrpoConfig, log_ratios: Tensor, advantage: float) -> Tensor:
    """PPO's clipped objective, written by the sign of the advantage."""
    if config.ratio == "sequence":  # GSPO: the geometric mean of the tokens' ratios.
        log_ratios = log_ratios.mean().expand_as(log_ratios)
    ratios = log_ratios.exp()
    if advantage >= 0:
        return advantage * ratios.clamp(max=1 + config.clip_high)
    return advantage * ratios.clamp(min=1 - config.clip_low, max=config.dual_clip)
