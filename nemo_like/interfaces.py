"""The seam between algorithms and the engine.

Every rank calls each method with the same arguments and gets the same result, so an algorithm
reads as a single-process program. "One value a target" means a flat tensor, in the order of the
samples and then of their target positions. `needed` lists the samples that matter, if not all do:
the others may be left out, and then add nothing to a loss and get logprobs of 0.

Inside `heartbeat.interruptible()`, a request to stop makes `generate` and `logprobs` raise
`heartbeat.Interrupted` on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from nemo_like.sample import Sample, Tokens

Item = TypeVar("Item")
Result = TypeVar("Result")
Metrics = dict[str, float]

VALIDATION_ROWS = 1024  # The most that validation gives the policy at once.


@dataclass(frozen=True)
class Targets:
    """The target tokens of some whole samples, as a loss sees them."""

    logprobs: Tensor
    entropy: Tensor | None
    sample_ids: Tensor  # Each target's sample, as an index into the global batch.
    inputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """`terms` gives scalars that add up over microbatches; "train/loss" is the one minimised.

    The engine divides by nothing, so each term carries its own global denominator.
    """

    terms: Callable[[Targets], dict[str, Tensor]]
    temperature: float = 1.0
    needs_entropy: bool = False


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 decodes greedily.
    stop_ids: frozenset[int]
    kv_cache_bytes: int
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    ends: Callable[[list[int]], bool] | None = None  # Has a completion just ended in a stop string?


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    identity: tuple[int, ...]  # With a completion's index, this alone seeds its random stream.


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # The stop token included.
    logprobs: list[float]  # At the sampling temperature.
    entropy: float  # Summed over its positions.
    truncated: bool


class Policy(Protocol):
    def generate(
        self, requests: Sequence[Request], count: int, sampling: Sampling
    ) -> list[list[Completion]]:
        """`count` completions of each request."""

    def logprobs(
        self,
        samples: Sequence[Sample],
        temperature: float = 1.0,
        *,
        reference: bool = False,
        needed: Sequence[int] | None = None,
    ) -> Tensor:
        """One value a target, from the current model or from the frozen starting one."""

    def train_step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        lr: float,
        inputs: Mapping[str, Tensor] | None = None,
        needed: Sequence[int] | None = None,
    ) -> Metrics:
        """One update. `inputs` hold one value a target, and reach the loss as `Targets.inputs`."""

    def map(
        self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Split `items` into consecutive runs, and call `function` on each run on one rank only."""
