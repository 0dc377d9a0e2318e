"""The `Model`, `Trainer` and `Sampler` that an algorithm is given under `task=verify`.

Each does what the real one does, and then gathers the result on rank 0, the only rank that has a
`Checker`. They gather tokens straight from their owners, because the engine's own delivery is one
of the things being checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.algorithms.plain import BySample
from nemo_like.collectives import gather_on_rank_0, on_any_rank, own_rank, wait_for_all
from nemo_like.engine.scheduling import PlacedBatch
from nemo_like.engine.trainer import MegatronTrainer
from nemo_like.errors import UserError
from nemo_like.interfaces import (
    Batch,
    Divergences,
    Episodes,
    FrozenModels,
    Logprobs,
    LossInputs,
    Model,
    Models,
    Objective,
    Policy,
    Request,
    Sampler,
    Sampling,
    Targets,
    TargetValues,
)
from nemo_like.metrics import Metrics
from nemo_like.sample import Sample, Samples, SampleSet, Trajectory
from nemo_like.verify.checker import POLICY, Checker
from nemo_like.verify.records import BatchRecord, Pieces, UpdateRecord


class ComparedTrainer:
    def __init__(self, trainer: MegatronTrainer, checker: Checker | None) -> None:
        self._trainer = trainer
        self.checker = checker
        # The records have their samples on rank 0 only.
        self.batches: WeakKeyDictionary[Batch, BatchRecord] = WeakKeyDictionary()

    def place(self, samples: Samples, needed: Sequence[int] | None = None) -> Batch:
        batch = self._trainer.place(samples, needed)
        self.batches[batch] = _gather_batch(samples, needed)
        return batch

    def update(
        self, batch: Batch, objective: Objective, inputs: LossInputs | None = None
    ) -> Metrics:
        logprobs: dict[int, Tensor] = {}
        entropies: dict[int, Tensor] = {}
        divergences: dict[int, Tensor] = {}

        def recording_terms(targets: Targets) -> dict[str, Tensor]:
            logprobs.update(_split_by_sample(targets.logprobs, targets))
            if targets.entropy is not None:
                entropies.update(_split_by_sample(targets.entropy, targets))
            if targets.divergence is not None:
                divergences.update(_split_by_sample(targets.divergence, targets))
            return objective.terms(targets)

        metrics = self._trainer.update(batch, replace(objective, terms=recording_terms), inputs)
        record = UpdateRecord(
            batch=self.batches[batch],
            objective=objective,
            inputs=self._gather_inputs(batch, inputs or {}),
            logprobs=_gather_by_sample(logprobs),
            entropies=_gather_by_sample(entropies),
            divergences=_gather_by_sample(divergences),
            metrics=metrics,
            gradients=self._gather_pieces("grad"),
            weights=self._gather_pieces("weight"),
        )
        if self.checker:
            self.checker.check_update(record)
        wait_for_all()
        return metrics

    def _gather_inputs(self, batch: Batch, inputs: LossInputs) -> dict[str, BySample]:
        samples = self.batches[batch].samples
        gathered: dict[str, BySample] = {}
        for name, values in inputs.items():
            by_sample = {}
            if not isinstance(values, TargetValues):
                for number, sample in enumerate(samples):
                    by_sample[number] = torch.full((sample.target_count,), float(values[number]))
            elif _are_sampler_logprobs(values):  # Take them as they were before their delivery.
                for number, sample in enumerate(samples):
                    by_sample[number] = torch.tensor(sample.sampler_logprobs)
            else:
                by_sample = _gather_held(values)
            gathered[name] = by_sample
        return gathered

    def _gather_pieces(self, kind: str) -> Pieces:
        """They travel one by one, because pickling would hold several copies of the model."""
        pieces = [piece for piece, _ in self._trainer.optimizer.pieces(kind)]
        places = [(piece.name, piece.region, piece.data.shape) for piece in pieces]
        places_by_rank = gather_on_rank_0(places)
        if own_rank():
            for piece in pieces:
                dist.send(piece.data.cpu(), dst=0)
            return []
        gathered = [(piece.name, piece.region, piece.data.cpu()) for piece in pieces]
        for rank, places in enumerate(places_by_rank[1:], 1):
            for name, region, shape in places:
                values = torch.empty(shape)
                dist.recv(values, src=rank)
                gathered.append((name, region, values))
        return gathered


def compared_models(models: Models, trainer: ComparedTrainer) -> Models:
    frozen = FrozenModels()
    for name, model in models.frozen.items():
        frozen[name] = _ComparedModel(model, name, trainer)
    policy = _ComparedPolicy(models.policy, POLICY, trainer)
    return Models(policy, _ComparedSampler(models.sampler, trainer.checker), frozen)


@dataclass(frozen=True)
class _ComparedModel:
    model: Model
    name: str
    trainer: ComparedTrainer

    def logprobs(self, samples: Batch | Samples, temperature: float = 1.0) -> Logprobs:
        logprobs = self.model.logprobs(samples, temperature)
        if isinstance(samples, Sequence):
            self.trainer.batches[logprobs.batch] = _gather_batch(samples)
        batch = self.trainer.batches[logprobs.batch]
        held = _gather_held(logprobs)
        if checker := self.trainer.checker:
            checker.check_logprobs(self.name, batch, temperature, held, logprobs.sums.tolist())
        wait_for_all()
        return logprobs


@dataclass(frozen=True)
class _ComparedPolicy(_ComparedModel):
    model: Policy

    def divergences(self, samples: Batch | Samples, temperature: float = 1.0) -> Divergences:
        """Only those that a loss reads from its targets are compared."""
        return self.model.divergences(samples, temperature)


@dataclass(frozen=True)
class _ComparedSampler:
    sampler: Sampler
    checker: Checker | None

    def sample(
        self,
        requests: Sequence[Request],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None = None,
    ) -> list[list[Trajectory]]:
        if episodes is not None:
            raise UserError(
                "task=verify checks completions of one turn. Have the algorithm's `for_verify` "
                "turn its tools off."
            )
        groups = self.sampler.sample(requests, count, sampling)
        with_tokens = []
        for group in groups:
            samples = _gather_samples(group)
            if self.checker:
                pairs = zip(group, samples, strict=True)
                with_tokens.append([replace(drawn, sample=sample) for drawn, sample in pairs])
        if self.checker:
            self.checker.check_rollout(requests, with_tokens, sampling.temperature)
        wait_for_all()
        return groups

    def update_weights(self, version: int) -> None:
        self.sampler.update_weights(version)


def _gather_batch(items: Samples, needed: Sequence[int] | None = None) -> BatchRecord:
    samples: list[Sample | Trajectory] = []
    inseparable = []
    for item in items:
        sample_set = item if isinstance(item, SampleSet) else SampleSet([item])
        numbers = range(len(samples), len(samples) + len(sample_set.samples))
        samples += sample_set.samples
        if sample_set.together:
            inseparable.append(numbers)
        else:
            inseparable += [range(number, number + 1) for number in numbers]
    if needed is None:
        needed = range(len(samples))
    return BatchRecord(_gather_samples(samples), inseparable, needed)


def _gather_samples(items: Sequence[Sample | Trajectory]) -> list[Sample]:
    """All of them with their tokens on rank 0, and an empty list on the other ranks."""
    owned = {}
    for number, item in enumerate(items):
        if isinstance(item, Sample):
            if own_rank() == 0:
                owned[number] = item
        elif item.owner == own_rank():
            assert item.sample is not None
            owned[number] = item.sample
    samples: dict[int, Sample] = {}
    for of_rank in gather_on_rank_0(owned):
        samples |= of_rank
    return [samples[number] for number in sorted(samples)]


def _are_sampler_logprobs(values: TargetValues) -> bool:
    """Whether these are `Batch.sampler_logprobs`. All ranks give the same answer."""
    assert isinstance(values.batch, PlacedBatch)
    delivered = values.batch.data.samples
    matches = []
    for number, array in values.held.items():
        matches.append(number in delivered and array is delivered[number].sampler_logprobs)
    some_match, some_differ = on_any_rank(any(matches), not all(matches))
    return some_match and not some_differ


def _gather_held(values: TargetValues) -> dict[int, Tensor]:
    held = {number: torch.tensor(array).float() for number, array in values.held.items()}
    return _gather_by_sample(held)


def _gather_by_sample(values: BySample) -> dict[int, Tensor]:
    gathered: dict[int, Tensor] = {}
    for of_rank in gather_on_rank_0(values):
        gathered.update(of_rank)
    return gathered


def _split_by_sample(values: Tensor, targets: Targets) -> dict[int, Tensor]:
    values = values.detach().cpu()
    sample_of_target = targets.sample_of_target.cpu()
    by_sample = {}
    for position, number in enumerate(targets.samples.tolist()):
        by_sample[number] = values[sample_of_target == position]
    return by_sample
