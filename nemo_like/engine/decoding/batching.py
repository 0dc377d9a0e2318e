"""One continuously refilled batch of completions: which are active, and which pages each holds.

A completion takes pages as it grows, and frees them as soon as it ends. If the pages run out, the
shortest completion gives up its own, and is prefilled again later. Every rank of a replica keeps
the same batches and feeds them the same sampled tokens and replies, so all agree without talking.

An episode whose turn has stopped is paused. It gives up its row and keeps its pages, so that only
its reply has to be computed when that arrives.
"""

import math
from collections import defaultdict, deque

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
from nemo_like.interfaces import Key, Request
from nemo_like.planning.decoding import likely_growth, pages_for
from nemo_like.sample import Tokens

# A pass of replies copies the keys that they attend to: at most this many for each of its tokens.
_KEYS_FOR_A_TOKEN = 4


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
            by_prompt = defaultdict(list)
            for member in range(count):
                ending = request.endings[member].tobytes() if request.endings else None
                by_prompt[ending].append(ActiveSequence(index, member, request))
            self._waiting += by_prompt.values()
        self._active: list[ActiveSequence] = []  # In the order of the cache's rows.
        self.paused: dict[Key, ActiveSequence] = {}
        self._answered: deque[ActiveSequence] = deque()  # These have their reply, and their pages.
        self.finished: dict[Key, FinishedSequence] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._active or self.paused or self._answered)

    def abandon(self) -> None:
        for sequences in (self._waiting, self._active, self.paused, self._answered):
            sequences.clear()

    def next_burst(self) -> Burst:
        """New prompts start as soon as the cache has room. With nothing to run, it is padding."""
        first_row = len(self._active)
        groups = self._admit_answered()
        if not (groups or self._answered):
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
            start = sequence.turn_start
            turn = sequence.tokens[start:] if start else sequence.tokens
            stop = limits.find_stop(turn, before - start)
            if stop is not None:
                del sequence.tokens[start + stop :]
            kept = len(sequence.tokens) - before
            if routing is not None and done.prompt_rows:
                earlier = sequence.routing if sequence.cached else []
                sequence.routing = [*earlier, routing[done.prompt_rows[row], 0]]
            elif routing is not None:
                sequence.routing.append(routing[row, :kept])
            _, logprobs, entropies = sampled[row, :kept].T.tolist()
            sequence.logprobs += logprobs
            sequence.entropy += sum(entropies)
            if not math.isfinite(sum(logprobs) + sequence.entropy):
                raise Diverged(
                    "The model's logits are not finite: it has diverged. Lower optim.lr."
                )
            if stop is not None and limits.has_turns:
                self._pause(sequence)
            elif stop is not None or sequence.room(limits) == 0:
                self._finish(sequence, truncated=stop is None)
            elif sequence.length - 1 == limits.rope_switch:
                # It has outgrown LongRoPE's short frequencies, with which everything cached was
                # computed. transformers' `generate` also starts again from the first token here.
                self._restart(sequence)
        self._close_gaps()

    def resume(self, key: Key, reply: Tokens) -> None:
        """Give a paused episode its reply. One without tokens ends it."""
        sequence = self.paused.pop(key)
        if not 0 < len(reply) < sequence.room(self._limits):
            self._finish(sequence, truncated=len(reply) > 0)
            return
        sequence.add_reply(reply)
        switch = self._limits.rope_switch
        if sequence.prompt is None or (switch and sequence.cached <= switch < sequence.length):
            self._restart(sequence)
        else:
            self._answered.append(sequence)

    def _admit_answered(self) -> list[list[ActiveSequence]]:
        """Make as many answered episodes active as one pass can continue."""
        chosen: list[ActiveSequence] = []
        most_tokens = self._shapes.packing.max_tokens
        tokens = keys = 0
        while self._answered and len(self._active) + len(chosen) < self._cache.size.rows:
            sequence = self._answered[0]
            tokens += sequence.length - sequence.cached
            keys += sequence.length
            if chosen and (tokens > most_tokens or keys > _KEYS_FOR_A_TOKEN * most_tokens):
                break
            missing = self._missing_pages(sequence, 1)
            if missing <= len(self._free_pages):
                sequence.own_pages += self._take_pages(missing)
                chosen.append(self._answered.popleft())
            elif chosen or self._active:  # These will free some pages.
                break
            else:
                self._evict_inactive()
        chosen.sort(key=lambda sequence: sequence.cached - sequence.length)
        for sequence in chosen:
            self._cache.put_states(len(self._active), sequence.states)
            self._active.append(sequence)
        return [[sequence] for sequence in chosen]

    def _admit(self) -> list[list[ActiveSequence]]:
        """Make as many waiting sequences active as one pass can prefill, and the cache can hold."""
        groups: list[list[ActiveSequence]] = []
        if not self._waiting:
            return groups
        growth = self._growth
        spare_pages = len(self._free_pages)
        paused = self._paused_in_cache()
        for sequence in self._active + paused:
            spare_pages -= self._missing_pages(sequence, growth)
        tokens = 0
        while self._waiting:
            waiting = self._waiting[0]
            length = waiting[0].length
            tokens += length
            spare_pages -= pages_for(length)
            free_rows = self._cache.size.rows - len(self._active)
            count = min(len(waiting), free_rows, spare_pages // pages_for(growth))
            started = len(self._active) + len(paused)
            if not started:
                count = max(count, 1)
            # Each part of a group needs a prefill of its own, so it must at least double the batch.
            is_worth_it = count == len(waiting) or count >= started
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
            if self._evict_inactive():
                continue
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

    def _pause(self, sequence: ActiveSequence) -> None:
        sequence.cached = sequence.length - 1
        if self._cache.mixers:
            sequence.states = self._cache.take_states(self._active.index(sequence))
        self.paused[sequence.key] = sequence

    def _paused_in_cache(self) -> list[ActiveSequence]:
        return [sequence for sequence in self.paused.values() if sequence.prompt]

    def _evict_inactive(self) -> bool:
        """Free the pages of one episode that is between two turns, if there is any."""
        if paused := self._paused_in_cache():
            self._release(paused[0])  # It has waited longest, so its tool is a slow one.
        elif self._answered:
            self._restart(self._answered.pop())
        else:
            return False
        return True

    def _finish(self, sequence: ActiveSequence, truncated: bool) -> None:
        self._release(sequence)
        self.finished[sequence.key] = sequence.finish(truncated)

    def _restart(self, sequence: ActiveSequence) -> None:
        """Queue all that the sequence has so far as a prompt of its own."""
        self._release(sequence)
        self._waiting.appendleft([sequence])

    def _release(self, sequence: ActiveSequence) -> None:
        if sequence.prompt is None:  # It was evicted while it was paused.
            return
        sequence.prompt.readers -= 1
        if not sequence.prompt.readers:
            self._free_pages += sequence.prompt.pages
        self._free_pages += sequence.own_pages
        sequence.prompt, sequence.own_pages = None, []
        sequence.cached, sequence.states = 0, []

    def _close_gaps(self) -> None:
        """The last active sequence fills each row that was given up, so no pass computes that."""
        for row in reversed(range(len(self._active))):
            if self._active[row].prompt is None or self._active[row].key in self.paused:
                last = self._active.pop()
                if row < len(self._active):
                    self._active[row] = last
                    self._cache.move_states(len(self._active), row)
