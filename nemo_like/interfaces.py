"""All that an algorithm sees of the engine: a `Model`, a `Trainer` and a `Sampler`.

Every rank calls each method with the same arguments and gets the same answer, so an algorithm reads
as a single-process program and works in every layout. The answers are a few numbers for each
sample. Anything that has a value for each token stays on the ranks that need it.

Inside `heartbeat.interruptible()`, a request to stop makes the methods of models and samplers raise
`heartbeat.Interrupted` on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_like.errors import UserError
from nemo_like.metrics import Metrics
from nemo_like.sample import Samples, Tokens, Trajectory

if TYPE_CHECKING:  # Reading a config imports its algorithm, and should not have to wait for torch.
    from torch import Tensor

VALIDATION_ROWS = 1024  # The most rows that validation hands to the engine at once.

Key = tuple[int, int]  # The index of the request, and of the completion within its group.


class Batch(Protocol):
    """Samples that have been given their ranks and microbatches, and have arrived there."""

    @property
    def target_counts(self) -> Sequence[int]:
        """The number of targets in each sample."""

    @property
    def global_valid_seqs(self) -> int:
        """The number of samples that have a target, on all ranks together."""

    @property
    def global_valid_toks(self) -> int:
        """The number of targets, on all ranks together."""

    @property
    def sampler_logprobs(self) -> TargetValues:
        """For a batch of trajectories: the logprobs with which their targets were sampled."""


@dataclass(frozen=True, eq=False)
class TargetValues:
    """One value for each target of a batch. Hand it to `Trainer.update`, for the loss to read."""

    batch: Batch
    held: Mapping[int, NDArray[np.float32]]  # By sample, for those whose loss this rank computes.


@dataclass(frozen=True, eq=False)
class Logprobs(TargetValues):
    """The logprob that a model gives each target of a batch."""

    sums: NDArray[np.float64]  # Each sample's sum, which every rank has.


@dataclass(frozen=True, eq=False)
class Divergences(TargetValues):
    """The KL divergence over the whole vocabulary, at the position of each target of a batch."""

    sums: NDArray[np.float64]  # Each sample's sum, which every rank has.


# What a loss reads beside the logprobs: one value for each target, or one for each sample.
LossInputs = Mapping[str, TargetValues | Sequence[float] | NDArray[np.floating]]


@dataclass(frozen=True)
class Targets:
    """The target tokens of one microbatch, as a loss sees them. Its samples are always whole.

    A microbatch may be empty, because some layouts need every rank to take part.
    """

    # These have one value for each target, sample after sample.
    logprobs: Tensor
    entropy: Tensor | None  # Only if the objective needs it.
    inputs: Mapping[str, Tensor]  # A sample's one value is repeated for each of its targets.
    sample_of_target: Tensor  # A position in `samples`.

    samples: Tensor  # The number that each of the microbatch's samples has in the batch.
    # For each target: the KL divergence between teacher and policy, if the objective needs it.
    divergence: Tensor | None = None

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """From one value for each target to one for each of `samples`."""
        return values.new_zeros(len(self.samples)).index_add(0, self.sample_of_target, values)

    def mean_by_sample(self, values: Tensor) -> Tensor:
        counts = self.sum_by_sample(values.new_ones(len(values)))
        return self.sum_by_sample(values) / counts.clamp(min=1)


@dataclass(frozen=True)
class Objective:
    """A loss. `terms` gives named scalars for one microbatch, and "train/loss" is minimised.

    The engine adds each term up over all microbatches and ranks, logs it, and divides by nothing.
    So a term is a sum divided by a count of the whole batch, and never a mean of the microbatch.
    """

    terms: Callable[[Targets], dict[str, Tensor]]
    temperature: float = 1.0
    needs_entropy: bool = False
    needs_divergence: bool = False  # From the teacher that the algorithm declared.


@dataclass(frozen=True)
class Sampling:
    """How completions are drawn."""

    max_new_tokens: int  # In an episode, for all its turns and tool replies together.
    temperature: float  # 0 decodes greedily.
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    # Whether a mixture of experts should be trained on the sampler's choices, if it can tell them.
    reports_routing: bool = False
    max_length: int | None = None  # A further limit, on a prompt and its completion together.

    def room_after(self, prompt_length: int) -> int:
        """The most tokens in a completion of a prompt of this length."""
        if self.max_length is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, self.max_length - prompt_length)


@dataclass(frozen=True)
class Request:
    """A prompt for the sampler to complete."""

    prompt: Tokens
    identity: tuple[int, ...]  # With a completion's index, this alone seeds its random stream.
    # If the completions' prompts differ: what each of them has after `prompt`.
    endings: Sequence[Tokens] = ()

    def prompt_of(self, member: int) -> Tokens:
        """The whole prompt of one of the completions."""
        if not self.endings:
            return self.prompt
        return np.concatenate([self.prompt, self.endings[member]])


class Episodes(Protocol):
    """The other side of completions that have several turns: what answers the model's calls."""

    def begin(self, requests: Mapping[int, Request]) -> dict[int, Request]:
        """All ranks call this, each with the requests that it owns. Their prompts may grow."""

    def respond(self, key: Key, turn: Sequence[int]) -> Future[Tokens]:
        """The owner calls this when a turn stops. It gets what the model reads before its next one.

        No tokens end the episode. The future never fails, and cannot be cancelled.
        """


class Model(Protocol):
    """Weights that give logprobs: the policy, or a frozen model."""

    def logprobs(self, samples: Batch | Samples, temperature: float = 1.0) -> Logprobs:
        """The logprobs of the targets, without gradients. A loss can read only a `Batch`'s."""


class Policy(Model, Protocol):
    """The model that is being trained."""

    def divergences(self, samples: Batch | Samples, temperature: float = 1.0) -> Divergences:
        """Its divergences from the teacher that the algorithm declared, without gradients."""


class Trainer(Protocol):
    """Updates the policy's weights, on batches that it has placed."""

    def place(self, samples: Samples, needed: Sequence[int] | None = None) -> Batch:
        """Plan the samples' ranks and microbatches, and send their tokens there, once.

        `needed` numbers the samples that matter, if not all do. The engine may skip the others.
        They then add nothing to a loss and get logprobs of 0, but the batch's counts include them.
        """

    def update(
        self, batch: Batch, objective: Objective, inputs: LossInputs | None = None
    ) -> Metrics:
        """Take one optimizer step. Its metrics are logged, and returned as well."""


class Sampler(Protocol):
    """Draws completions from the policy."""

    def sample(
        self,
        requests: Sequence[Request],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None = None,
    ) -> list[list[Trajectory]]:
        """`count` trajectories for each request. Those of one request have the same owner.

        An episode is truncated before a reply that would leave no room for a further token.
        """

    def update_weights(self, version: int) -> None:
        """Sample from the trainer's present weights from now on. The training loop calls this."""


class FrozenModels(dict[str, Model]):
    """By name. Asking for one that is not loaded says why it is not."""

    def __missing__(self, name: str) -> Model:
        raise UserError(
            f'The algorithm asked for the frozen model "{name}", which is not loaded. Declare it '
            "in `frozen_models` of its needs. task=eval loads none, so in `validate` first test "
            f'`"{name}" in models.frozen`.'
        )


@dataclass(frozen=True)
class Models:
    """What an algorithm can ask at any time. Only its `update` is also given the trainer."""

    policy: Policy
    sampler: Sampler
    # Those that the algorithm declared.
    frozen: FrozenModels = field(default_factory=FrozenModels)
