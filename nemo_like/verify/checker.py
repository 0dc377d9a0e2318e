"""Rank 0's side of `task=verify`: repeat what the job did with transformers, and compare.

Each comparison prints a line. A mismatch does not stop the steps, because the lines after it help
to tell what is wrong.
"""

import logging
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from nemo_like.algorithms.plain import (
    BySample,
    PlainCompletion,
    PlainFormulas,
    PlainLoss,
    PlainStep,
    PlainUpdate,
)
from nemo_like.config import Config
from nemo_like.config.algorithm import REFERENCE
from nemo_like.errors import RunError
from nemo_like.interfaces import Request
from nemo_like.models.source import ModelSource
from nemo_like.sample import IGNORE, Sample, Trajectory
from nemo_like.verify import limits
from nemo_like.verify.plain_model import PlainModel, PlainTrainer
from nemo_like.verify.records import BatchRecord, UpdateRecord
from nemo_like.verify.whole_batch import SKIP_HINT, SPLIT_HINT, WholeBatchObjective

logger = logging.getLogger(__name__)

POLICY = "policy"  # The name of the model that is being trained, beside those of the frozen ones.
_FAULTS_SHOWN = 3


class Checker:
    def __init__(
        self,
        config: Config,
        source: ModelSource,
        formulas: PlainFormulas | None,
        device: torch.device,
        teacher: ModelSource | None = None,
    ) -> None:
        self._config = config
        self._formulas = formulas
        self._device = device
        self._plain = PlainTrainer(config, source, teacher)
        self._models = {POLICY: self._plain.exact}
        needs = config.algorithm.needs
        if REFERENCE in needs.frozen_models or needs.reference_logprobs:
            self._models[REFERENCE] = PlainModel(config, source, torch.float32)
            self._models[REFERENCE].round_weights()
        # With formulas: what this step has sampled, and the updates that it has yet to make.
        self._groups: list[list[PlainCompletion]] = []
        self._expected: deque[PlainUpdate] = deque()

        self._updates = 0
        self._has_seen_a_gradient = False
        self._faults: list[str] = []
        self._hint = ""

    def check_rollout(
        self,
        requests: Sequence[Request],
        groups: Sequence[Sequence[Trajectory]],
        temperature: float,
    ) -> None:
        """The sampler's logprobs come through the KV cache, and transformers' do not."""
        if self._formulas:
            temperature = self._formulas.temperature
        temperature = temperature or 1.0  # Greedy decoding gives the model's own logprobs.
        completions = []
        samples = []
        for request, group in zip(requests, groups, strict=True):
            plain_group = []
            for trajectory in group:
                samples.append(_completed(request, trajectory))
                plain_group.append(self._plain_completion(samples[-1], trajectory, temperature))
            completions += plain_group
            if self._formulas:
                self._groups.append(plain_group)
        sampled = dict(enumerate(completion.sampler for completion in completions))
        exact = dict(enumerate(completion.policy for completion in completions))
        error = limits.logprob_error(sampled, exact)
        limit = self._logprob_limit(samples, temperature, exact)
        faults = limits.fault("the sampled logprobs", error, limit)
        self._report(f"      sampled logprobs differ by {error:.1e}", faults)

    def check_logprobs(
        self,
        model: str,
        batch: BatchRecord,
        temperature: float,
        logprobs: BySample,
        sums: Sequence[float],
    ) -> None:
        """A call of `Model.logprobs`."""
        if self._formulas:  # They say which logprobs each update should get, which is stricter.
            return
        logprobs = dict(logprobs)
        for number in batch.needed:
            logprobs.setdefault(number, torch.zeros(batch.samples[number].target_count))
        expected = self._models[model].logprobs(batch.samples, temperature)
        error = limits.logprob_error(logprobs, expected)
        limit = self._logprob_limit(batch.samples, temperature)
        faults = limits.fault(f"the {model} logprobs", error, limit)
        # The sums are held to these logprobs, as a limit on sums of bf16 values would be very wide.
        sum_error = limits.sum_error(sums, logprobs)
        faults += limits.fault(f"the sums of the {model} logprobs", sum_error, limits.LOGPROBS)
        self._report(f"      {model} logprobs differ by {error:.1e}", faults)

    def begin_updates(self, rows: Sequence[int]) -> None:
        """Call between the algorithm's `collect` and its `update`."""
        if self._formulas:
            step = PlainStep(rows, self._groups, self._reference_logprobs)
            self._expected = deque(self._formulas.updates(step))
            self._groups = []

    def _reference_logprobs(self, samples: Sequence[Sample]) -> BySample:
        assert self._formulas
        return self._models[REFERENCE].logprobs(samples, self._formulas.temperature)

    def check_update(self, update: UpdateRecord) -> None:
        if self._formulas:
            self._check_by_formulas(update, self._formulas.temperature)
        else:
            self._check_by_objective(update)

    def end_updates(self) -> None:
        if self._expected:
            self._report("      a step", [f"{len(self._expected)} of its updates were not made"])

    def raise_unless_verified(self) -> None:
        if self._faults:
            faults = "; ".join(self._faults[:_FAULTS_SHOWN])
            raise RunError(
                f"Mismatch with transformers in {self._config.precision}. It began with: {faults}."
                f"\n{self._hint}".rstrip()
            )
        if not self._has_seen_a_gradient:
            raise RunError(
                "No step had a gradient, so nothing was compared. Raise verify.steps. In GRPO, set "
                "algorithm.mask_truncated=false, and sample so that completions differ."
            )

    def _check_by_formulas(self, update: UpdateRecord, temperature: float) -> None:
        expected = self._expected.popleft() if self._expected else None
        if expected is None or _contents(update.batch.samples) != _contents(expected.samples):
            origin = "rollout" if self._config.algorithm.needs.sampling else "step's rows"
            self._report("      an update", [f"its samples are not those of the {origin}"])
            return
        if not _has_targets(update):
            return
        inputs = {}
        input_errors = {}
        for name, values in expected.expected_inputs().items():
            if name in update.inputs:
                inputs[name] = update.inputs[name]
                input_errors[name] = limits.logprob_error(inputs[name], values)
        loss = expected.loss(update.logprobs, inputs)
        self._report(*self._repeat_update(update, loss, temperature, input_errors))

    def _check_by_objective(self, update: UpdateRecord) -> None:
        if not _has_targets(update):
            return
        objective = WholeBatchObjective(update, self._plain.exact, self._device)
        if objective_faults := objective.split_faults():
            self._hint = SPLIT_HINT
        elif objective_faults := objective.skip_faults():
            self._hint = SKIP_HINT
        temperature = update.objective.temperature
        line, faults = self._repeat_update(update, objective.loss(), temperature, {})
        self._report(line, objective_faults + faults)

    def _repeat_update(
        self,
        update: UpdateRecord,
        loss: PlainLoss,
        temperature: float,
        input_errors: dict[str, float],
    ) -> tuple[str, list[str]]:
        """The update's line and its faults. `input_errors` are held to the limit for logprobs."""
        plain = self._plain
        exact = plain.exact.differentiate(update.batch.samples, loss, temperature)
        rounded = plain.inexact_results(update.batch.samples, loss, temperature)

        faults = []
        limit = limits.for_logprobs(exact.logprobs, [result.logprobs for result in rounded])
        errors = {"new": limits.logprob_error(update.logprobs, exact.logprobs), **input_errors}
        for name, error in errors.items():
            faults += limits.fault(f"the {name} logprobs", error, limit)

        gradients = plain.adopt_gradients(update.gradients)
        clip = self._config.optim.clip_grad
        figures, gradient_faults = limits.compare(update.metrics, gradients, clip, exact, rounded)
        faults += gradient_faults

        change = plain.distance(update.weights)
        plain.update(self._config.optim.peak_lr)
        limit = limits.for_weights(change, [values for _, _, values in update.weights])
        faults += limits.fault("the updated weights", plain.distance(update.weights), limit)

        self._has_seen_a_gradient |= any(gradient.any() for gradient in exact.gradients.values())
        self._updates += 1
        return f"{self._updates:4}{figures}", faults

    def _plain_completion(
        self, sample: Sample, trajectory: Trajectory, temperature: float
    ) -> PlainCompletion:
        assert trajectory.sample is not None
        reference = None
        if self._formulas and REFERENCE in self._models:
            reference = self._reference_logprobs([sample])[0]
        return PlainCompletion(
            prompt=sample.input_ids[sample.labels == IGNORE].tolist(),
            tokens=trajectory.completion_ids,
            truncated=trajectory.truncated,
            sampler=torch.tensor(trajectory.sample.sampler_logprobs),
            policy=self._plain.exact.logprobs([sample], temperature)[0],
            reference=reference,
        )

    def _logprob_limit(
        self, samples: Sequence[Sample], temperature: float, exact: BySample | None = None
    ) -> float:
        """Pass the policy's `exact` logprobs if they have been computed already."""
        if self._plain.rounded is None:
            return limits.LOGPROBS
        exact = exact or self._plain.exact.logprobs(samples, temperature)
        return limits.for_logprobs(exact, [self._plain.rounded.logprobs(samples, temperature)])

    def _report(self, line: str, faults: list[str]) -> None:
        self._faults += faults
        logger.info("%s%s", line, "  MISMATCH" if faults else "")


def _completed(request: Request, trajectory: Trajectory) -> Sample:
    """The prompt is the request's, and not the sampler's copy of it."""
    tokens = trajectory.completion_ids
    input_ids = np.array([*request.prompt, *tokens], np.int32)
    labels = np.array([IGNORE] * len(request.prompt) + tokens, np.int32)
    return Sample(input_ids, labels)


def _has_targets(update: UpdateRecord) -> bool:
    return any(sample.target_count for sample in update.batch.samples)


def _contents(samples: Sequence[Sample]) -> list[tuple[list[int], list[int]]]:
    return [(sample.input_ids.tolist(), sample.labels.tolist()) for sample in samples]
