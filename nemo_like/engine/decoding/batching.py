"""One continuously refilled batch of completions: which tokens its next forward pass takes.

Every rank of a replica keeps the same batches and feeds them the same sampled tokens, so all agree
on each pass without talking.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_like.engine.decoding.kv_cache import CacheShape, Decode, KVCache, Prefill
from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.interfaces import Request
from nemo_like.planning.decoding import RolloutSize, fit_cache
from nemo_like.planning.packing import Packing, round_up
from nemo_like.sample import IGNORE, Sample, Tokens


@dataclass
class ActiveSequence:
    """A completion that is being decoded."""

    request: int
    member: int  # Its index within its group.
    prompt: Tokens
    prompt_row: int  # Where the cache holds its prompt.
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    is_finished: bool = False


@dataclass(frozen=True)
class FinishedSequence:
    """It is kept as arrays, which take a sixth of the memory of Python's lists."""

    sample: Sample
    completion_length: int
    truncated: bool
    entropy: float


@dataclass(frozen=True)
class DecodingPass:
    """The input of one forward pass, which gives each of `sequences` one more token."""

    input_ids: list[int]
    positions: list[int]
    attention_pattern: AttentionPattern
    sequences: list[ActiveSequence]
    rows: list[int]  # For each sequence, the row of the input that predicts its token.


class DecodingBatch:
    def __init__(
        self,
        requests: dict[int, Request],
        count: int,
        max_new_tokens: int,
        has_stopped: Callable[[list[int]], bool],
        packing: Packing,
        shape: CacheShape,
        cached_tokens: int,
    ) -> None:
        self._max_new_tokens = max_new_tokens
        self._has_stopped = has_stopped
        self._packing = packing
        longest = max((len(request.prompt) for request in requests.values()), default=0)
        size = fit_cache(RolloutSize(len(requests), longest, count), max_new_tokens, cached_tokens)
        self._prompt_rows = size.prompts
        self._cache = KVCache(shape, size.prompts, size.group, size.prompt_tokens, size.new_tokens)
        # Each entry is a request, with those of its completions that are decoded together.
        self._waiting: deque[tuple[int, Request, range]] = deque()
        for index, request in requests.items():
            for first in range(0, count, size.group):
                members = range(first, min(first + size.group, count))
                self._waiting.append((index, request, members))
        self._active: list[ActiveSequence] = []  # In the order of the cache's rows.
        self.finished: dict[tuple[int, int], FinishedSequence] = {}  # By request and member.

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._active)

    def abandon(self) -> None:
        self._waiting.clear()
        self._active.clear()

    def next_pass(self) -> DecodingPass:
        """New prompts start as soon as the cache has room. With no work, the pass is padding."""
        taken_rows = {sequence.prompt_row for sequence in self._active}
        free_rows = sorted(set(range(self._prompt_rows)) - taken_rows)
        if (free_rows and self._waiting) or not self._active:
            return self._prefill(free_rows)
        return self._decode()

    def absorb(self, done: DecodingPass, sampled: Sequence[Sequence[float]]) -> None:
        """`sampled` has a token, its logprob and the entropy for each of the pass's sequences."""
        for sequence, (token, logprob, entropy) in zip(done.sequences, sampled, strict=True):
            sequence.tokens.append(int(token))
            sequence.logprobs.append(logprob)
            sequence.entropy += entropy
            has_stopped = self._has_stopped(sequence.tokens)
            if has_stopped or len(sequence.tokens) == self._max_new_tokens:
                self._finish(sequence, truncated=not has_stopped)
        # The last active sequence fills each gap, so that the next pass reads no finished row.
        for row in reversed(range(len(self._active))):
            if self._active[row].is_finished:
                last = self._active.pop()
                if row < len(self._active):
                    self._active[row] = last
                    self._cache.move_row(len(self._active), row, len(last.tokens))

    def _finish(self, sequence: ActiveSequence, truncated: bool) -> None:
        sequence.is_finished = True
        # The sampled ids themselves are trained. Their text is never tokenised again.
        input_ids = np.concatenate([sequence.prompt, sequence.tokens], dtype=np.int32)
        labels = input_ids.copy()
        labels[: len(sequence.prompt)] = IGNORE
        sample = Sample(input_ids, labels, np.array(sequence.logprobs, np.float32))
        self.finished[sequence.request, sequence.member] = FinishedSequence(
            sample, len(sequence.tokens), truncated, sequence.entropy
        )

    def _prefill(self, free_rows: list[int]) -> DecodingPass:
        input_ids: list[int] = []
        positions: list[int] = []
        offsets = [0]
        sequences, rows = [], []
        for prompt_row in free_rows[: len(self._waiting)]:
            index, request, members = self._waiting[0]
            length = len(request.prompt)
            if input_ids and len(input_ids) + length > self._packing.max_tokens:
                break
            self._waiting.popleft()
            input_ids += request.prompt.tolist()
            positions += range(length)
            offsets.append(len(input_ids))
            for member in members:
                random = np.random.default_rng([*request.identity, member])
                sequences.append(ActiveSequence(index, member, request.prompt, prompt_row, random))
                rows.append(len(input_ids) - 1)
        self._active += sequences
        input_ids = self._padded(input_ids)
        prefill = Prefill(self._cache, free_rows[: len(offsets) - 1], offsets, len(input_ids))
        return DecodingPass(input_ids, self._padded(positions), prefill, sequences, rows)

    def _decode(self) -> DecodingPass:
        input_ids, positions, places = [], [], []
        for sequence in self._active:
            prompt_length = len(sequence.prompt)
            cached = len(sequence.tokens) - 1
            input_ids.append(sequence.tokens[-1])
            positions.append(prompt_length + cached)
            member = sequence.member % self._cache.group
            places.append((sequence.prompt_row, member, prompt_length, cached))
        return DecodingPass(
            input_ids=self._padded(input_ids),
            positions=self._padded(positions),
            attention_pattern=Decode(self._cache, places),
            sequences=list(self._active),
            rows=list(range(len(self._active))),
        )

    def _padded(self, values: list[int]) -> list[int]:
        """Sequence parallelism needs a token count that TP divides."""
        return values + [0] * (round_up(max(len(values), 1), self._packing.multiple) - len(values))
