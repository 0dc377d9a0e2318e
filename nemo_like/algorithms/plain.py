"""How an algorithm tells `task=verify` what its updates should be.

A job compared with its own loss would pass with any mistake in that loss. So a built-in algorithm
is written a second time, straight from its formulas, and the two versions share no code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from nemo_like.sample import Sample

if TYPE_CHECKING:  # Reading a config imports its algorithm, and should not have to wait for torch.
    from torch import Tensor

# One value for each target, by the sample's number. Samples that the job skipped are missing.
BySample: TypeAlias = Mapping[int, "Tensor"]
# From a sample's number, logprobs and entropies to each of its targets' part of the batch's loss.
PlainLoss: TypeAlias = Callable[[int, "Tensor", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class PlainCompletion:
    """What the job's sampler drew. Each tensor has a logprob for each of `tokens`."""

    prompt: list[int]
    tokens: list[int]
    truncated: bool
    sampler: Tensor  # As the job's sampler gave them.
    policy: Tensor  # From transformers, with the weights that sampled it.
    reference: Tensor | None  # From transformers, if the algorithm has a reference model.


class PlainUpdate(ABC):
    """One optimizer step that the job should make."""

    samples: Sequence[Sample]

    def expected_inputs(self) -> Mapping[str, BySample]:
        """The logprobs that the job's loss inputs of these names should hold, if it has them."""
        return {}

    @abstractmethod
    def loss(self, job_logprobs: BySample, job_inputs: Mapping[str, BySample]) -> PlainLoss:
        """It may use the job's logprobs and expected inputs, which are compared separately."""


@dataclass(frozen=True)
class PlainFormulas:
    # From a step's rows, and the groups that were sampled for them, to its updates in order.
    updates: Callable[[Sequence[int], Sequence[Sequence[PlainCompletion]]], Sequence[PlainUpdate]]
    temperature: float = 1.0  # Of all the logprobs.
