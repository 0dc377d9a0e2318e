"""One continuously refilled batch of completions: which are active, and which pages each holds.

A completion takes pages as it grows, and frees them as soon as it ends. If the pages run out, the
shortest completion gives up its own, and is prefilled again later. Every rank of a replica keeps
the same batches and feeds them the same sampled tokens, so all agree without talking.
"""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from nemo_like.engine.decoding.bursts import Burst, BurstShapes, decode_burst, prefill_burst
from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.sequences import (
    ActiveSequence,
    CachedPrompt,
    FinishedSequence,
    Limits,
)
from nemo_like.errors import Diverged
from nemo_like.interfaces import Request
from nemo_like.planning.decoding import likely_growth, pages_for


class DecodingBatch:
    def __init__(
        self,
        requests: dict[int, Request],
        count: int,
        limits: Limits,
        shapes: BurstShapes,
        cache: KVCache,
    ) -> None:
        self._limits = limits
        self._shapes = shapes
        self._cache = cache
        self._growth = likely_growth(limits.new_tokens)
        self._free_pages = list(range(cache.size.pages, 0, -1))
        # The sequences of each entry have the same tokens so far, and can share one prefill.
        self._waiting: deque[list[ActiveSequence]] = deque()
        for index, request in requests.items():
            self._waiting.append(
                [ActiveSequence(index, member, request) for member in range(count)]
            )
        self._active: list[ActiveSequence] = []  # In the order of the cache's rows.
        self.finished: dict[tuple[int, int], FinishedSequence] = {}  # By request and member.

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._active)

    def abandon(self) -> None:
        self._waiting.clear()
        self._active.clear()

    def next_burst(self) -> Burst:
        """New prompts start as soon as the cache has room. With no work, the burst is padding."""
        first_row = len(self._active)
        groups = self._admit()
        if groups or not self._active:
            return prefill_burst(self._cache, groups, first_row, self._shapes)
        self._grow()
        passes = [self._passes(sequence) for sequence in self._active]
        return decode_burst(self._cache, self._active, passes, self._shapes)

    def absorb(
        self, done: Burst, sampled: NDArray[np.float64], routing: NDArray[np.int16] | None = None
    ) -> None:
        """`sampled` is [sequences, passes, 3]: a token, its logprob and the entropy.

        `routing` is [the tokens of a pass, passes, columns].
        """
        limits = self._limits
        all_tokens = sampled[:, :, 0].astype(np.int64).tolist()
        for row, sequence in enumerate(done.sequences):
            before = len(sequence.tokens)
            sequence.tokens += all_tokens[row][: sequence.tokens_left(limits)]
            stop = limits.find_stop(sequence.tokens, before)
            if stop is not None:
                del sequence.tokens[stop:]
            kept = len(sequence.tokens) - before
            if routing is not None and done.prompt_rows:
                sequence.routing = [routing[done.prompt_rows[row], 0]]
            elif routing is not None:
                sequence.routing.append(routing[row, :kept])
            _, logprobs, entropies = sampled[row, :kept].T.tolist()
            sequence.logprobs += logprobs
            sequence.entropy += sum(entropies)
            if not math.isfinite(sum(logprobs) + sequence.entropy):
                raise Diverged(
                    "The model's logits are not finite: it has diverged. Lower optim.lr."
                )
            if stop is not None or len(sequence.tokens) == limits.new_tokens:
                self._release(sequence)
                key = sequence.request_index, sequence.member
                self.finished[key] = sequence.finish(truncated=stop is None)
            elif sequence.length - 1 == limits.rope_switch:
                # It has outgrown LongRoPE's short frequencies, with which everything cached was
                # computed. transformers' `generate` also starts again from the first token here.
                self._restart(sequence)
        self._close_gaps()

    def _admit(self) -> list[list[ActiveSequence]]:
        """Make as many waiting sequences active as one pass can prefill, and the cache can hold."""
        groups: list[list[ActiveSequence]] = []
        if not self._waiting:
            return groups
        growth = self._growth
        spare_pages = len(self._free_pages)
        for sequence in self._active:
            spare_pages -= self._missing_pages(sequence, growth)
        tokens = 0
        while self._waiting:
            waiting = self._waiting[0]
            length = waiting[0].length
            tokens += length
            spare_pages -= pages_for(length)
            free_rows = self._cache.size.rows - len(self._active)
            count = min(len(waiting), free_rows, spare_pages // pages_for(growth))
            if not self._active:
                count = max(count, 1)
            # Each part of a group needs a prefill of its own, so it must at least double the batch.
            is_worth_it = count == len(waiting) or count >= len(self._active)
            if not is_worth_it or (groups and tokens > self._shapes.packing.max_tokens):
                break
            spare_pages -= count * pages_for(growth)
            groups.append(waiting[:count])
            prompt = CachedPrompt(length, self._take_pages(pages_for(length)), readers=count)
            for sequence in groups[-1]:
                sequence.prompt = prompt
            self._active += groups[-1]
            del waiting[:count]
            if not waiting:
                self._waiting.popleft()
        return groups

    def _grow(self) -> None:
        """Give every active sequence the pages that the next burst will fill."""
        missing = {one: self._missing_pages(one, self._shapes.passes) for one in self._active}
        while sum(missing.values()) > len(self._free_pages):
            shortest = min(missing, key=lambda sequence: len(sequence.tokens))
            del missing[shortest]
            self._restart(shortest)
            # These completions are long. A restart loses the shared prompt, so avoid more of them.
            self._growth = min(2 * self._growth, self._limits.new_tokens)
        self._close_gaps()
        for sequence, count in missing.items():
            sequence.own_pages += self._take_pages(count)

    def _passes(self, sequence: ActiveSequence) -> int:
        return min(self._shapes.passes, sequence.tokens_left(self._limits))

    def _missing_pages(self, sequence: ActiveSequence, more_tokens: int) -> int:
        """For drawing that many more. A token enters the cache only when it is fed back."""
        assert sequence.prompt
        length = sequence.length + min(more_tokens, sequence.tokens_left(self._limits))
        return max(0, pages_for(length - 1 - sequence.prompt.length) - len(sequence.own_pages))

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def _restart(self, sequence: ActiveSequence) -> None:
        """Queue all that the sequence has so far as a prompt of its own."""
        self._release(sequence)
        self._waiting.appendleft([sequence])

    def _release(self, sequence: ActiveSequence) -> None:
        assert sequence.prompt
        sequence.prompt.readers -= 1
        if not sequence.prompt.readers:
            self._free_pages += sequence.prompt.pages
        self._free_pages += sequence.own_pages
        sequence.prompt, sequence.own_pages = None, []

    def _close_gaps(self) -> None:
        """The last active sequence fills each released one's row, so that no pass computes that."""
        for row in reversed(range(len(self._active))):
            if self._active[row].prompt is None:
                last = self._active.pop()
                if row < len(self._active):
                    self._active[row] = last
                    self._cache.move_states(len(self._active), row)
