"""The tokenised records that pass from the data and the sampler to the algorithms and the engine.

They are plain values that need only numpy, so that any of those packages can import them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_like.errors import UserError

IGNORE = -100

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence. Labels follow Hugging Face: unshifted, with IGNORE where nothing is trained."""

    input_ids: Tokens
    labels: Tokens
    sampler_logprobs: NDArray[np.float32] | None = None  # One for each target, if it was sampled.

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
    completion_length: int  # The stop token counts.
    target_count: int
    truncated: bool  # It reached the limit on new tokens before it stopped.
    entropy: float  # Summed over the sampled positions.
    weights_version: int  # How many updates the weights that sampled it had had.
    owner: int  # The one rank that scores it.
    # With its `sampler_logprobs`. Only the owner and the other ranks of its replica have it.
    sample: Sample | None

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
            sample = Sample(sample.input_ids, labels, np.empty(0, np.float32))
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
class Prompt:
    """A sequence to complete, with what a reward function is told about it."""

    input_ids: Tokens
    content: str | list[dict[str, Any]]  # Plain text, or chat messages.
    columns: dict[str, Any]  # The row's other columns.
