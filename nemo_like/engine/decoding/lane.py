"""One continuously refilled batch of completions: which tokens its next forward pass takes.

Every rank of a replica keeps the same lanes and feeds them the same sampled tokens, so all agree
on each step without talking.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nemo_like.engine.decoding.kv_cache import CacheShape, Decode, KVCache, Prefill
from nemo_like.engine.layers.attention import Visibility
from nemo_like.interfaces import Completion, Request, Sampling
from nemo_like.planning.decoding import Rollout, fit_cache
from nemo_like.planning.packing import Packing, round_up


@dataclass
class Draft:
    """A completion being written."""

    request: int
    member: int
    slot: int
    prompt_length: int
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    finished: bool = False


@dataclass(frozen=True)
class Step:
    input_ids: list[int]
    positions: list[int]
    visibility: Visibility
    drafts: list[Draft]  # Each gets one token,
    rows: list[int]  # predicted by this row of the input.


class Lane:
    def __init__(
        self,
        requests: dict[int, Request],
        count: int,
        sampling: Sampling,
        packing: Packing,
        shape: CacheShape,
        cached_tokens: int,
    ) -> None:
        self._sampling, self._packing = sampling, packing
        longest = max((len(request.prompt) for request in requests.values()), default=0)
        rollout = Rollout(len(requests), longest, count)
        size = fit_cache(rollout, sampling.max_new_tokens, cached_tokens)
        self._slots, self._group = size.prompts, size.group
        self._cache = KVCache(shape, size.prompts, size.group, size.prompt_tokens, size.new_tokens)
        # Each entry is a request, with those of its completions that are decoded together.
        self._waiting: deque[tuple[int, Request, range]] = deque()
        for index, request in requests.items():
            for first in range(0, count, size.group):
                self._waiting.append((index, request, range(count)[first : first + size.group]))
        self._open: list[Draft] = []  # In the order of the cache's rows.
        self.completions: dict[tuple[int, int], Completion] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._open)

    def abandon(self) -> None:
        self._waiting.clear()
        self._open.clear()

    def next_step(self) -> Step:
        free = sorted(set(range(self._slots)) - {draft.slot for draft in self._open})
        return (
            self._decode() if self._open and not (free and self._waiting) else self._prefill(free)
        )

    def absorb(self, step: Step, sampled: Sequence[Sequence[float]]) -> None:
        """`sampled` has a token, its logprob and the entropy for each of the step's drafts."""
        ends = self._sampling.ends
        for draft, (token, logprob, entropy) in zip(step.drafts, sampled, strict=True):
            draft.tokens.append(int(token))
            draft.logprobs.append(logprob)
            draft.entropy += entropy
            stopped = int(token) in self._sampling.stop_ids or (ends and ends(draft.tokens))
            if stopped or len(draft.tokens) == self._sampling.max_new_tokens:
                draft.finished = True
                completion = Completion(draft.tokens, draft.logprobs, draft.entropy, not stopped)
                self.completions[draft.request, draft.member] = completion
        for row in reversed(range(len(self._open))):
            if self._open[row].finished:
                last = self._open.pop()
                if row < len(self._open):
                    self._open[row] = last
                    self._cache.move_row(len(self._open), row, len(last.tokens))

    def _prefill(self, free: list[int]) -> Step:
        input_ids: list[int] = []
        positions: list[int] = []
        offsets, drafts, rows = [0], [], []
        for slot in free[: len(self._waiting)]:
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
                drafts.append(Draft(index, member, slot, length, random))
                rows.append(len(input_ids) - 1)
        self._open += drafts
        input_ids, positions = self._padded(input_ids), self._padded(positions)
        visibility = Prefill(self._cache, free[: len(offsets) - 1], offsets, len(input_ids))
        return Step(input_ids, positions, visibility, drafts, rows)

    def _decode(self) -> Step:
        drafts = list(self._open)
        places = [
            (d.slot, d.member % self._group, d.prompt_length, len(d.tokens) - 1) for d in drafts
        ]
        return Step(
            input_ids=self._padded([draft.tokens[-1] for draft in drafts]),
            positions=self._padded([prompt + cached for _, _, prompt, cached in places]),
            visibility=Decode(self._cache, places),
            drafts=drafts,
            rows=list(range(len(drafts))),
        )

    def _padded(self, values: list[int]) -> list[int]:
        """Sequence parallelism needs a token count that TP divides."""
        return values + [0] * (round_up(max(len(values), 1), self._packing.multiple) - len(values))
