"""The tokenised records that pass from the data and the sampler to the algorithms and the engine.

They are plain values that need only numpy, so that any of those packages can import them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nemo_like.errors import UserError

IGNORE = -100
OWN_CHOICE = -1  # In a sample's routing: the router is free to choose.

Tokens = NDArray[np.int32]
# What an algorithm's rows become. Samples and pairs are trained as they are, and prompts completed.
RowKind = Literal["samples", "pairs", "prompts"]


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence. Labels follow Hugging Face: unshifted, with IGNORE where nothing is trained."""

    input_ids: Tokens
    labels: Tokens
    sampler_logprobs: NDArray[np.float32] | None = None  # One for each target, if it was sampled.
    # The experts that the sampler chose in this rank's layers: [tokens, layers x top k].
    routing: NDArray[np.int16] | None = None

    @classmethod
    def completed(
        cls,
        prompt: Tokens,
        tokens: ArrayLike,
        logprobs: ArrayLike,
        routing: NDArray | None = None,
        replies: Sequence[slice] = (),
    ) -> "Sample":
        """The sampled ids themselves are trained. Their text is never tokenised again.

        `routing` lacks the last token, which the sampler has not fed back. `replies` are the parts
        of `tokens` that tools gave, which are no targets and have no logprobs.
        """
        input_ids = np.concatenate([prompt, np.asarray(tokens, np.int32)], dtype=np.int32)
        labels = input_ids.copy()
        labels[: len(prompt)] = IGNORE
        for reply in replies:
            labels[len(prompt) :][reply] = IGNORE
        if routing is not None:
            routing = np.pad(routing, ((0, 1), (0, 0)), constant_values=OWN_CHOICE)
        return cls(input_ids, labels, np.asarray(logprobs, np.float32), routing)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_positions(self) -> NDArray[np.intp]:
        """The positions whose next token is trained. Nothing predicts the first token."""
        return np.flatnonzero(self.labels[1:] != IGNORE)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True, eq=False, slots=True)
class Trajectory:
    """A prompt and its sampled completion, as one flat sequence whose targets are the sampled ids.

    Every rank knows these few numbers. Only the ranks that decoded it have its tokens, so that no
    rank holds the whole rollout. The engine sends them on to the ranks that train on them.
    """

    prompt_length: int
    completion_length: int  # The stop token counts, and so do an episode's tool replies.
    target_count: int
    truncated: bool  # It reached the limit on new tokens before it stopped.
    entropy: float  # Summed over the sampled positions.
    weights_version: int  # How many updates the weights that sampled it had had.
    owner: int  # The one rank that scores it.
    # With its `sampler_logprobs`. Only the owner and the other ranks of its replica have it.
    sample: Sample | None
    routing_columns: int = 0  # Of the sample's `routing`, if it has any.
    unshared_length: int = 0  # The end of its prompt that differs within its group.

    def __len__(self) -> int:
        return self.prompt_length + self.completion_length

    @property
    def completion_ids(self) -> list[int]:
        """Only on the ranks that have the tokens."""
        if self.sample is None:
            raise UserError(
                "The algorithm read the tokens of a completion that another rank has sampled. "
                "Have it decide by rewards and lengths, and judge the text in a reward."
            )
        return self.sample.input_ids[self.prompt_length :].tolist()

    def without_targets(self) -> "Trajectory":
        """The same tokens, of which none is trained."""
        sample = self.sample
        if sample is not None:
            labels = np.full_like(sample.labels, IGNORE)
            sample = replace(sample, labels=labels, sampler_logprobs=np.empty(0, np.float32))
        return replace(self, target_count=0, sample=sample)


@dataclass(frozen=True)
class SampleSet:
    """Samples that belong together, such as a prompt's completions or a preference pair."""

    samples: Sequence[Sample | Trajectory]
    # They all begin with this many equal tokens, which the engine may then compute only once.
    prefix: int = 0
    # They reach the loss in the same call, next to each other and in this order, in every layout.
    together: bool = False


# What an algorithm hands to the engine. Samples are numbered in order, with the sets opened up.
Samples = Sequence[Sample | Trajectory | SampleSet]


@dataclass(frozen=True, eq=False)
class Pair:
    """Two replies to one prompt, of which the first is preferred."""

    chosen: Sample
    rejected: Sample

    @property
    def sides(self) -> tuple[Sample, Sample]:
        return self.chosen, self.rejected

    @property
    def prefix(self) -> int:
        """The tokens that both begin with, which may be more than the prompt. Each keeps one."""
        most = min(map(len, self.sides)) - 1
        differs = self.chosen.input_ids[:most] != self.rejected.input_ids[:most]
        return int(differs.argmax()) if differs.any() else most

    def as_set(self) -> SampleSet:
        """The loss then sees the chosen sample and the rejected one next to each other."""
        return SampleSet(self.sides, self.prefix, together=True)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A sequence to complete, with what a reward function is told about it."""

    input_ids: Tokens
    content: str | list[dict[str, Any]]  # Plain text, or chat messages.
    columns: dict[str, Any]  # The row's other columns.
