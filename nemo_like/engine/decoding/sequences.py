"""A completion while it is decoded, and once it has finished."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nemo_like.engine.decoding.paged.pages import Place
from nemo_like.interfaces import Request
from nemo_like.sample import Sample, Tokens

# From a completion's tokens, and how many of them were checked before, to its final length.
StopFinder = Callable[[list[int], int], int | None]


@dataclass(frozen=True)
class Limits:
    """What ends a completion, or makes it start again."""

    new_tokens: int
    find_stop: StopFinder
    rope_switch: int | None = None  # The position from which LongRoPE takes other frequencies.


@dataclass(eq=False)
class CachedPrompt:
    """The pages of a prompt, which all of its active completions read."""

    length: int
    pages: list[int]
    readers: int


@dataclass(frozen=True)
class FinishedSequence:
    """It is kept as arrays, which take a sixth of the memory of Python's lists."""

    sample: Sample
    completion_length: int
    truncated: bool
    entropy: float


@dataclass(eq=False)
class ActiveSequence:
    """A completion that is being decoded, or is waiting for room in the cache."""

    request_index: int
    member: int  # Its index within its group.
    request: Request
    # What was prefilled for it, while the cache holds that. After a restart this includes the
    # tokens that it had drawn by then.
    prompt: CachedPrompt | None = None
    own_pages: list[int] = field(default_factory=list)  # For the tokens after those.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    routing: list[NDArray[np.int16]] = field(default_factory=list)  # For one run of tokens each.

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng([*self.request.identity, self.member])

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def input_ids(self) -> Tokens:
        tokens = np.array(self.tokens, np.int32)
        return np.concatenate([self.request.prompt, tokens], dtype=np.int32)

    def place(self) -> Place:
        assert self.prompt
        return Place(self.prompt.length, self.prompt.pages, self.own_pages)

    def tokens_left(self, limits: Limits) -> int:
        """The most that it can draw from what the cache holds for it."""
        left = limits.new_tokens - len(self.tokens)
        if limits.rope_switch is not None and self.length <= limits.rope_switch:
            return min(left, limits.rope_switch + 1 - self.length)
        return left

    def finish(self, truncated: bool) -> FinishedSequence:
        routing = np.concatenate(self.routing) if self.routing else None
        sample = Sample.completed(self.request.prompt, self.tokens, self.logprobs, routing)
        return FinishedSequence(sample, len(self.tokens), truncated, self.entropy)
