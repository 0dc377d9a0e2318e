"""The policy of `task=verify`: each rollout and update is repeated on rank 0, and compared."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.collectives import own_rank, rank_count, wait_for_all
from nemo_like.config import Config
from nemo_like.engine.policy import MegatronPolicy
from nemo_like.interfaces import Completion, Metrics, Objective, Request, Sampling, Targets
from nemo_like.models.source import ModelSource
from nemo_like.sample import IGNORE, Sample
from nemo_like.verify import limits as verify_limits
from nemo_like.verify import plain_losses
from nemo_like.verify.plain_losses import Episode, Loss
from nemo_like.verify.plain_trainer import PlainModel, PlainTrainer

logger = logging.getLogger(__name__)

Pieces = list[tuple[str, tuple[slice, ...], Tensor]]


class ComparedPolicy:
    def __init__(self, policy: MegatronPolicy, config: Config, source: ModelSource) -> None:
        self._policy = policy
        self.checker = Checker(config, source) if own_rank() == 0 else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def generate(
        self, requests: Sequence[Request], count: int, sampling: Sampling
    ) -> list[list[Completion]]:
        groups = self._policy.generate(requests, count, sampling)
        if self.checker is not None:
            self.checker.check_rollout(requests, groups)
        wait_for_all()
        return groups

    def train_step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        lr: float,
        inputs: Mapping[str, Tensor] | None = None,
        needed: Sequence[int] | None = None,
    ) -> Metrics:
        count = sum(len(sample.target_positions) for sample in samples)
        seen: list[tuple[Tensor, Tensor]] = []

        def noting(targets: Targets) -> dict[str, Tensor]:
            seen.append((targets.inputs["target_index"], targets.logprobs.detach()))
            return objective.terms(targets)

        inputs = {**(inputs or {}), "target_index": torch.arange(count).float()}
        noted = replace(objective, terms=noting)
        metrics = self._policy.train_step(samples, noted, lr, inputs, needed)
        logprobs = torch.full((count,), torch.nan)  # It stays so for samples that were left out.
        for indices, values in _on_rank_0([(i.cpu(), x.cpu()) for i, x in seen]):
            logprobs[indices.long()] = values
        gradients, weights = self._gathered("grad"), self._gathered("weight")
        if self.checker is not None:
            inputs["new"] = logprobs
            self.checker.check_update(samples, inputs, metrics, gradients, weights, lr)
        wait_for_all()
        return metrics

    def _gathered(self, kind: str) -> Pieces:
        pieces = self._policy.optimizer.pieces(kind)
        return _on_rank_0([(p.name, p.region, p.data.cpu().clone()) for p, _ in pieces])


def _on_rank_0(own: list[Any]) -> list[Any]:
    ranks = [own] * rank_count()
    dist.gather_object(own, ranks if own_rank() == 0 else None)
    return [item for rank in ranks for item in rank]


class Checker:
    def __init__(self, config: Config, source: ModelSource) -> None:
        self._config, self._plain = config, PlainTrainer(config, source)
        self._grpo = config.algorithm if isinstance(config.algorithm, GrpoConfig) else None
        self._temperature = self._grpo.temperature if self._grpo else 1.0
        self._starting_model = None
        if self._grpo and self._grpo.kl_coef:
            self._starting_model = PlainModel(config, source, torch.float32)
            self._starting_model.round_weights()
        self._expected: deque[list[Episode]] = deque()  # The rollout's remaining updates.
        self._on_policy = True
        self.updates, self.has_seen_a_gradient = 0, False
        self.mismatches: list[str] = []

    def check_rollout(self, requests: Sequence[Request], groups: list[list[Completion]]) -> None:
        """The sampler's logprobs come through the KV cache, and the reference's do not."""
        assert self._grpo
        sampled, samples, by_group = [], [], []
        for request, group in zip(requests, groups, strict=True):
            by_group.append(plain_losses.episodes_of(self._grpo, request, group))
            for one, episode in zip(group, by_group[-1], strict=True):
                sampled += one.logprobs
                labels = np.array([IGNORE] * len(request.prompt) + one.tokens, np.int32)
                samples.append(Sample(episode.sample.input_ids, labels))
        exact, rounded = self._logprobs(self._plain.exact, samples), None
        if self._plain.rounded:
            rounded = torch.cat(self._logprobs(self._plain.rounded, samples))
        limit = verify_limits.for_logprobs(torch.cat(exact), rounded)
        error = verify_limits.root_mean_square(torch.tensor(sampled) - torch.cat(exact))
        faults = verify_limits.fault("the sampled logprobs", error, limit)
        self._report(f"      sampled logprobs differ by {error:.1e}", faults)

        episodes = [episode for group in by_group for episode in group]
        for episode, logprobs in zip(episodes, exact, strict=True):
            episode.old = logprobs[: len(episode.sampler)]
            if self._starting_model:
                [episode.reference] = self._logprobs(self._starting_model, [episode.sample])
        self._expected = deque(plain_losses.updates_of(self._grpo, by_group))
        self._on_policy = True

    def check_update(
        self,
        samples: Sequence[Sample],
        logprobs: Mapping[str, Tensor],
        metrics: Metrics,
        pieces: Pieces,
        weights: Pieces,
        lr: float,
    ) -> None:
        """`logprobs` has the job's "new" ones, and in GRPO maybe "old" and "reference" ones."""
        loss, episodes = plain_losses.cross_entropy(samples), []
        if self._grpo:
            episodes = self._expected.popleft() if self._expected else []
            if list(map(_content, samples)) != [_content(one.sample) for one in episodes]:
                self._report("      an update", ["its samples are not those of the rollout"])
                return
        if not metrics["train/target_tokens"]:
            return
        if self._grpo:
            loss = self._grpo_loss(episodes, logprobs)
        exact, rounded = self._plain.exact.differentiate(samples, loss, self._temperature), None
        if self._plain.rounded:
            rounded = self._plain.rounded.differentiate(samples, loss, self._temperature)

        plain = {"new": exact.logprobs}
        for name in ("old", "reference"):
            if name in logprobs:
                plain[name] = torch.cat([getattr(episode, name) for episode in episodes])
        limit = verify_limits.for_logprobs(exact.logprobs, rounded.logprobs if rounded else None)
        faults, computed = [], ~logprobs["new"].isnan()
        for name, expected in plain.items():
            error = verify_limits.root_mean_square((logprobs[name] - expected)[computed])
            faults += verify_limits.fault(f"the {name} logprobs", error, limit)
        gradients, clip = self._plain.assemble(pieces), self._config.optim.clip_grad
        figures, more = verify_limits.compare(metrics, gradients, clip, exact, rounded)
        change = self._plain.distance(weights)
        self._plain.update(lr)
        limit = verify_limits.for_weights(change, [values for _, _, values in weights])
        more += verify_limits.fault("the updated weights", self._plain.distance(weights), limit)
        self.has_seen_a_gradient |= any(gradient.any() for gradient in exact.gradients.values())
        self.updates, self._on_policy = self.updates + 1, False
        self._report(f"{self.updates:4}{figures}", faults + more)

    def check_step_is_complete(self) -> None:
        if self._expected:
            self._report("      a step", [f"{len(self._expected)} of its updates were not made"])

    def _grpo_loss(self, episodes: Sequence[Episode], jobs: Mapping[str, Tensor]) -> Loss:
        """It is evaluated at the job's logprobs, which are themselves compared apart.

        The clip is a step in the gradient, so rounding alone could otherwise put a ratio on the
        other side of it.
        """
        assert self._grpo
        if self._on_policy:
            jobs = {"old": jobs["new"], **jobs}
        counts = [len(episode.sampler) for episode in episodes]
        parts = {name: values.split(counts) for name, values in jobs.items()}
        adopted, new = list(episodes), {}
        for index, episode in enumerate(episodes):
            if not parts["new"][index].isnan().any():
                new[index] = parts["new"][index]
                given = {name: parts[name][index] for name in ("old", "reference") if name in parts}
                adopted[index] = replace(episode, **given)
        loss = plain_losses.policy_loss(self._grpo, adopted)

        def at_the_jobs_logprobs(index: int, logprobs: Tensor, entropy: Tensor) -> Tensor:
            if index in new:
                logprobs = new[index] + (logprobs - logprobs.detach())
            return loss(index, logprobs, entropy)

        return at_the_jobs_logprobs

    @torch.no_grad()
    def _logprobs(self, model: PlainModel, samples: Sequence[Sample]) -> list[Tensor]:
        return [model.score(sample, self._temperature)[0] for sample in samples]

    def _report(self, line: str, faults: list[str]) -> None:
        self.mismatches += faults
        logger.info("%s%s", line, "  MISMATCH" if faults else "")


def _content(sample: Sample) -> tuple[list[int], list[int]]:
    return sample.input_ids.tolist(), sample.labels.tolist()
