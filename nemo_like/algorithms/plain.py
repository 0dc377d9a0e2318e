"""How an algorithm tells `task=verify` what its updates should be.

A job compared with its own loss would pass with any mistake in that loss. So a built-in algorithm
is written a second time, straight from its formulas, and the two versions share no code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from nemo_like.sample import Sample

if TYPE_CHECKING:  # Reading a config imports its algorithm, and should not have to wait for torch.
    from torch import Tensor

# One value for each target, by the sample's number. Samples that the job skipped are missing.
BySample: TypeAlias = Mapping[int, "Tensor"]


class PlainScores(NamedTuple):
    """From transformers, with a value for each target of one sample."""

    logprobs: Tensor
    entropy: Tensor
    divergence: Tensor  # From the teacher. It is 0 without one.


# From a sample's number and scores to its parts of the batch's loss, such as one for each target.
PlainLoss: TypeAlias = Callable[[int, PlainScores], "Tensor"]


@dataclass(frozen=True)
class PlainCompletion:
    """What the job's sampler drew. Each tensor has a logprob for each of `tokens`."""

    prompt: list[int]
    tokens: list[int]
    truncated: bool
    sampler: Tensor  # As the job's sampler gave them.
    policy: Tensor  # From transformers, with the weights that sampled it.
    reference: Tensor | None  # From transformers, if the algorithm has a reference model.


@dataclass(frozen=True)
class PlainStep:
    rows: Sequence[int]
    groups: Sequence[Sequence[PlainCompletion]]  # Those that were sampled for the rows, if any.
    reference_logprobs: Callable[[Sequence[Sample]], BySample]  # If the algorithm has a reference.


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
    updates: Callable[[PlainStep], Sequence[PlainUpdate]]  # In order.
    temperature: float = 1.0  # Of all the logprobs.
