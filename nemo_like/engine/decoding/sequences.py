"""A completion while it is decoded, and once it has finished."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.decoding.paged.pages import Place, slots_of
from nemo_like.interfaces import Key, Request
from nemo_like.sample import Sample, Tokens

# From a turn's tokens, and how many of them were checked before, to its final length.
StopFinder = Callable[[list[int], int], int | None]


@dataclass(frozen=True)
class Limits:
    """What ends a completion, or makes it start again."""

    new_tokens: int  # The most that any of the completions may have.
    find_stop: StopFinder
    rope_switch: int | None = None  # The position from which LongRoPE takes other frequencies.
    has_turns: bool = False  # Whether a stop ends only a turn, after which a reply may come.
    max_length: int | None = None  # Of a prompt and its completion together.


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
    """A completion that is being decoded, or is waiting for room in the cache or for a reply."""

    request_index: int
    member: int  # Its index within its group.
    request: Request
    # What was prefilled for it, while the cache holds that. After a restart this includes the
    # tokens that it had drawn by then.
    prompt: CachedPrompt | None = None
    own_pages: list[int] = field(default_factory=list)  # For the tokens after those.
    tokens: list[int] = field(default_factory=list)
    replies: list[slice] = field(default_factory=list)  # The parts of `tokens` that it was given.
    # Between two turns: how many of its tokens the cache holds, and its mixers' states.
    cached: int = 0
    states: list[Tensor] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    routing: list[NDArray[np.int16]] = field(default_factory=list)  # For one run of tokens each.

    def __post_init__(self) -> None:
        self._prompt_ids = self.request.prompt_of(self.member)
        self.random = np.random.default_rng([*self.request.identity, self.member])

    @property
    def key(self) -> Key:
        return self.request_index, self.member

    @property
    def turn_start(self) -> int:
        """Where its latest turn begins in `tokens`."""
        return self.replies[-1].stop if self.replies else 0

    def add_reply(self, reply: Tokens) -> None:
        self.replies.append(slice(len(self.tokens), len(self.tokens) + len(reply)))
        self.tokens += reply.tolist()
        # A burst draws numbers beyond a turn's end, and how many depends on the device.
        self.random = np.random.default_rng([*self.request.identity, self.member, self.turn_start])

    @property
    def length(self) -> int:
        return len(self._prompt_ids) + len(self.tokens)

    def input_ids(self) -> Tokens:
        tokens = np.array(self.tokens, np.int32)
        return np.concatenate([self._prompt_ids, tokens], dtype=np.int32)

    def place(self) -> Place:
        assert self.prompt
        return Place(self.prompt.length, self.prompt.pages, self.own_pages)

    def slots(self) -> NDArray[np.int64]:
        """Where the cache has room for each of its tokens."""
        assert self.prompt
        of_prompt = slots_of(self.prompt.pages)[: self.prompt.length]
        return np.concatenate([of_prompt, slots_of(self.own_pages)])[: self.length]

    def room(self, limits: Limits) -> int:
        """The tokens that its completion may still gain."""
        room = limits.new_tokens - len(self.tokens)
        if limits.max_length is None:
            return room
        return min(room, limits.max_length - self.length)

    def tokens_left(self, limits: Limits) -> int:
        """The most that it can draw from what the cache holds for it."""
        left = self.room(limits)
        if limits.rope_switch is not None and self.length <= limits.rope_switch:
            return min(left, limits.rope_switch + 1 - self.length)
        return left

    def finish(self, truncated: bool) -> FinishedSequence:
        routing = np.concatenate(self.routing) if self.routing else None
        sample = Sample.completed(
            self._prompt_ids, self.tokens, self.logprobs, routing, self.replies
        )
        return FinishedSequence(sample, len(self.tokens), truncated, self.entropy)
