"""How large the built-in sampler's KV cache is.

The sampler allocates the cache and the memory estimate predicts it. Both use `CacheBudget`, so
they agree whenever they have the same budget.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

PAGE_TOKENS = 16
MOST_ROWS = 1024  # More completions in one pass would not make a GPU's matmuls any faster.
# The default budget on a CPU. On a GPU it is what the memory estimate leaves room for.
USUAL_CACHE_BYTES = 4 * 2**30
SHARE_OF_FREE_MEMORY = 0.75  # A GPU's default budget. The rest is for the activations of prompts.


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


def likely_growth(new_tokens: int) -> int:
    """The further tokens for which a completion must find room before another may start.

    Most completions stop well before their limit, so room for all of it would mostly lie idle.
    """
    return math.ceil(new_tokens / 4)


class RolloutSize(NamedTuple):
    """How much a sampler is asked to decode."""

    prompts: int
    longest_prompt: int
    group: int  # Completions of each prompt.


class CacheCost(NamedTuple):
    """The bytes that some layers take in the cache, on one rank."""

    token: int  # Keys and values.
    completion: int  # Mixers' states, which do not grow with the length.


@dataclass(frozen=True)
class CacheSize:
    """How much the cache holds at once."""

    pages: int  # Of keys and values. One more, page 0, takes what padding writes.
    rows: int  # Active completions.
    row_pages: int  # The most pages that one completion reads, with those of its prompt.

    def bytes_at(self, cost: CacheCost) -> int:
        return (self.pages + 1) * PAGE_TOKENS * cost.token + self.rows * cost.completion


@dataclass(frozen=True)
class CacheBudget:
    """What limits a replica's caches.

    Decoding keeps one batch in flight for each PP rank, so that every stage has work, and each
    batch has its own cache. A rank stores only its own layers, so the costliest sets the limit.
    """

    rank_bytes: int  # For all of a rank's caches.
    rank_costs: Sequence[CacheCost]  # For each PP rank.
    rope_switch: int | None = None

    def fit(self, prompt_lengths: Sequence[int], group: int, new_tokens: int) -> CacheSize:
        """The largest useful size for one of the caches.

        It always holds the longest prompt with one completion, even if that exceeds the limit.
        """
        room = self.rank_bytes // len(self.rank_costs)
        # A completion starts a page of its own, so its prompt's last page may be partly empty.
        row_pages = pages_for(max(prompt_lengths, default=0) + new_tokens) + 1
        rows = min(len(prompt_lengths) * group, MOST_ROWS)
        likely_tokens = PAGE_TOKENS * pages_for(likely_growth(new_tokens))
        for cost in self.rank_costs:
            if cost.completion:
                spare = room - CacheSize(row_pages, 1, row_pages).bytes_at(cost)
                rows = min(rows, 1 + spare // (cost.completion + likely_tokens * cost.token))
        rows = max(rows, 1)

        pages = sum(map(pages_for, prompt_lengths))
        pages += len(prompt_lengths) * group * pages_for(new_tokens)
        # A completion that grows past LongRoPE's switch starts again, and then shares no prompt.
        switch = self.rope_switch or 0
        may_restart = any(length <= switch < length + new_tokens for length in prompt_lengths)
        if may_restart or pages > rows * row_pages:
            pages = rows * row_pages
        for cost in self.rank_costs:
            if cost.token:
                pages = min(
                    pages, (room - rows * cost.completion) // (PAGE_TOKENS * cost.token) - 1
                )
        return CacheSize(max(pages, row_pages), rows, row_pages)


def costs_by_rank(
    layer_costs: Sequence[CacheCost], stage_layers: Sequence[int], pp: int
) -> list[CacheCost]:
    """The sum over each PP rank's layers. With interleaving, the stages take turns among ranks."""
    token_bytes, completion_bytes = [0] * pp, [0] * pp
    for stage, (start, stop) in enumerate(pairwise([0, *accumulate(stage_layers)])):
        for cost in layer_costs[start:stop]:
            token_bytes[stage % pp] += cost.token
            completion_bytes[stage % pp] += cost.completion
    return list(map(CacheCost, token_bytes, completion_bytes))
