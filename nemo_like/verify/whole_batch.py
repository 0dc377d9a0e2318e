"""The loss of an algorithm that has no plain formulas: its own objective, on the whole batch.

This cannot tell whether the formula is the one that its author meant. It does tell whether the
result depends on how the batch is cut into microbatches, which is the easiest mistake to make.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nemo_like.algorithms.plain import BySample, PlainLoss, PlainScores
from nemo_like.interfaces import Targets
from nemo_like.metrics import LOSS
from nemo_like.verify import limits
from nemo_like.verify.plain_model import PlainModel
from nemo_like.verify.records import UpdateRecord

SPLIT_HINT = (
    "The algorithm's objective depends on how the batch is cut into microbatches. Divide sums by a "
    "count of the whole batch, such as batch.global_valid_toks, and take no mean of a microbatch, "
    "which may even be empty. Put samples that the loss compares in a SampleSet with together=True."
)
SKIP_HINT = (
    "Some samples add to the algorithm's loss, though it let the engine skip them. "
    "Name them in `needed` when it calls trainer.place."
)


@dataclass(frozen=True)
class _Evaluation:
    """The loss, and its derivatives by each sample's logprobs, entropies and divergences."""

    loss: float
    by_logprobs: Sequence[Tensor]
    by_entropies: Sequence[Tensor]
    by_divergences: Sequence[Tensor]

    @property
    def derivatives(self) -> Tensor:
        return torch.cat([*self.by_logprobs, *self.by_entropies, *self.by_divergences])


class WholeBatchObjective:
    """It is evaluated at the job's logprobs, which are compared separately.

    A loss may have steps in its gradient, as a clip has, and rounding alone could otherwise put
    the two sides on different sides of one.
    """

    def __init__(self, update: UpdateRecord, model: PlainModel, device: torch.device) -> None:
        """`device` is the job's, since the objective may hold tensors of its own there."""
        self._device = device
        self._counts = [sample.target_count for sample in update.batch.samples]
        self._computed = sorted(update.logprobs)
        self._update = _with_skipped_samples(update, model)
        self._whole = self._evaluate([range(len(self._counts))])

    def loss(self) -> PlainLoss:
        """A linear loss with the same value and gradient, which can go a sample at a time."""
        whole = self._whole
        share_of_target = whole.loss / sum(self._counts)

        def linear_loss(number: int, scores: PlainScores) -> Tensor:
            logprobs, entropy, divergence = scores
            terms = share_of_target + whole.by_logprobs[number] * (logprobs - logprobs.detach())
            if self._update.objective.needs_entropy:  # An error in the job's then shows as a loss.
                entropy_gap = entropy - self._update.entropies[number]
                terms = terms + whole.by_entropies[number] * entropy_gap
            if self._update.objective.needs_divergence:
                divergence_gap = divergence - self._update.divergences[number]
                terms = terms + whole.by_divergences[number] * divergence_gap
            return terms

        return linear_loss

    def split_faults(self) -> list[str]:
        """Cut the batch as finely as any layout could, since this job's may not cut it at all."""
        try:
            split = self._evaluate(self._update.batch.inseparable)
            empty = self._evaluate([range(0)])
        except Exception as error:  # A user's code can raise anything.
            return [f"the objective of a smaller microbatch raised {error!r}"]
        faults = self._differences(split, "in smaller microbatches")
        limit = limits.for_loss(self._whole.loss)
        return faults + limits.fault("the loss of an empty microbatch", abs(empty.loss), limit)

    def skip_faults(self) -> list[str]:
        if len(self._computed) == len(self._counts):
            return []
        return self._differences(self._evaluate([self._computed]), "without the skipped samples")

    def _differences(self, other: _Evaluation, how: str) -> list[str]:
        whole = self._whole
        loss_error = abs(other.loss - whole.loss)
        faults = limits.fault(f"the loss {how}", loss_error, limits.for_loss(whole.loss))
        error = limits.norm([other.derivatives - whole.derivatives])
        limit = limits.GRADIENT * limits.norm([whole.derivatives])
        return faults + limits.fault(f"the loss's gradient {how}", error, limit)

    def _evaluate(self, microbatches: Sequence[Sequence[int]]) -> _Evaluation:
        everything = range(len(self._counts))
        update = self._update
        scores = []
        for values in (update.logprobs, update.entropies, update.divergences):
            scores.append(self._joined(values, everything).requires_grad_())
        loss = 0 * torch.cat(scores).sum()  # So all get a gradient, used or not.
        for numbers in microbatches:
            loss = loss + update.objective.terms(self._targets(numbers, scores))[LOSS]
        derivatives = torch.autograd.grad(loss, scores)
        return _Evaluation(loss.item(), *(one.cpu().split(self._counts) for one in derivatives))

    def _targets(self, numbers: Sequence[int], scores: Sequence[Tensor]) -> Targets:
        """The microbatch of these samples. `scores` are the whole batch's."""
        logprobs, entropies, divergences = scores
        samples = torch.tensor(list(numbers), dtype=torch.int64)
        counts = torch.tensor(self._counts)
        is_included = torch.isin(torch.repeat_interleave(counts), samples)
        included = is_included.nonzero()[:, 0].to(self._device)
        inputs = {}
        for name, values in self._update.inputs.items():
            inputs[name] = self._joined(values, numbers)
        return Targets(
            logprobs=logprobs[included],
            entropy=entropies[included] if self._update.objective.needs_entropy else None,
            inputs=inputs,
            sample_of_target=torch.repeat_interleave(counts[samples]).to(self._device),
            samples=samples.to(self._device),
            divergence=divergences[included] if self._update.objective.needs_divergence else None,
        )

    def _joined(self, values: BySample, numbers: Sequence[int]) -> Tensor:
        """A sample without values gets zeros, as a skipped one does from the engine."""
        parts = [torch.empty(0)]
        for number in numbers:
            parts.append(values.get(number, torch.zeros(self._counts[number])))
        return torch.cat(parts).to(self._device)


@torch.no_grad()
def _with_skipped_samples(update: UpdateRecord, model: PlainModel) -> UpdateRecord:
    """transformers fills in what the job did not compute, to show that it really adds nothing."""
    logprobs = dict(update.logprobs)
    entropies = dict(update.entropies)
    divergences = dict(update.divergences)
    for number, sample in enumerate(update.batch.samples):
        if number not in logprobs:
            scores = model.score(sample, update.objective.temperature)
            logprobs[number], entropies[number], divergences[number] = scores
    return replace(update, logprobs=logprobs, entropies=entropies, divergences=divergences)
