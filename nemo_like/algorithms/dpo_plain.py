"""DPO's losses written a second time, for `task=verify`. It must share no code with `dpo.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_like.algorithms.plain import (
    BySample,
    PlainFormulas,
    PlainLoss,
    PlainScores,
    PlainStep,
    PlainUpdate,
)
from nemo_like.data.store.dataset import Dataset
from nemo_like.sample import Sample

if TYPE_CHECKING:
    from torch import Tensor


def dpo_formulas(
    dataset: Dataset, loss: str, beta: float, simpo_gamma: float, sft_coef: float
) -> PlainFormulas:
    def updates(step: PlainStep) -> list[PlainUpdate]:
        samples = [side for row in step.rows for side in dataset.pair(row).sides]
        reference = {} if loss == "simpo" else step.reference_logprobs(samples)
        return [_PreferenceUpdate(samples, reference, loss, beta, simpo_gamma, sft_coef)]

    return PlainFormulas(updates)


@dataclass
class _PreferenceUpdate(PlainUpdate):
    samples: Sequence[Sample]  # Each chosen one is followed by its rejected one.
    reference: BySample
    name: str
    beta: float
    gamma: float
    sft_coef: float

    def expected_inputs(self) -> Mapping[str, BySample]:
        """The job keeps only each reply's sum, and so gives each target the mean."""
        means = {number: one.mean().expand_as(one) for number, one in self.reference.items()}
        return {"reference": means} if means else {}

    def loss(self, job_logprobs: BySample, job_inputs: Mapping[str, BySample]) -> PlainLoss:
        """It is evaluated at the job's logprobs, and differentiated through transformers' own."""
        reference = job_inputs.get("reference", self.reference)
        chosen_tokens = sum(sample.target_count for sample in self.samples[0::2])
        pairs = len(self.samples) // 2

        def half_of_pair(number: int, scores: PlainScores) -> Tensor:
            first = number - number % 2
            sides = {side: job_logprobs[side].double() for side in (first, first + 1)}
            sides[number] = sides[number] + (scores.logprobs - scores.logprobs.detach())
            if self.name != "simpo":
                sides = {side: sides[side] - reference[side] for side in sides}
            value = self._of_pair(sides[first], sides[first + 1]) / pairs
            value = value - value.detach() / 2  # The other side brings the other half.
            if number == first:
                value = value - self.sft_coef * scores.logprobs.sum() / chosen_tokens
            return value.float()[None]

        return half_of_pair

    def _of_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """From each target's log-ratio or, in SimPO, its logprob."""
        if self.name == "simpo":  # Meng et al. 2024.
            return -(self.beta * (chosen.mean() - rejected.mean()) - self.gamma).sigmoid().log()
        if self.name == "ipo":  # Azar et al. 2023, with means as in TRL.
            return (chosen.mean() - rejected.mean() - 0.5 / self.beta).square()
        margin = self.beta * (chosen.sum() - rejected.sum())
        if self.name == "hinge":  # Liu et al. 2023.
            return (1 - margin).clamp(min=0)
        return -margin.sigmoid().log()  # Rafailov et al. 2023.
