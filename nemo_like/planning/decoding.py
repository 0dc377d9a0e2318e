"""How large the built-in sampler's KV cache is.

The sampler allocates the cache and the memory estimate predicts it. Both use these functions, so
they cannot disagree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class RolloutSize(NamedTuple):
    """How much a sampler is asked to decode."""

    prompts: int
    longest_prompt: int
    group: int  # Completions of each prompt.


@dataclass(frozen=True)
class CacheSize:
    """How much the cache holds at once. A prompt is stored once for its whole group."""

    prompts: int
    group: int  # Completions of each prompt.
    prompt_tokens: int
    new_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * (self.prompt_tokens + self.group * self.new_tokens)


def fit_cache(rollout: RolloutSize, new_tokens: int, max_tokens: int) -> CacheSize:
    """The largest useful cache within `max_tokens`.

    A group that does not fit is decoded in equal parts. The cache always holds at least one prompt
    with one completion, even if that exceeds the limit.
    """
    prompt_tokens = rollout.longest_prompt
    completions_that_fit = max(1, (max_tokens - prompt_tokens) // new_tokens)
    parts = math.ceil(rollout.group / completions_that_fit)
    group = math.ceil(rollout.group / parts)
    prompts_that_fit = max(1, max_tokens // (prompt_tokens + group * new_tokens))
    return CacheSize(min(rollout.prompts, prompts_that_fit), group, prompt_tokens, new_tokens)


def tokens_per_cache(
    cache_bytes: int, layer_bytes: int, stage_layers: Sequence[int], pp: int
) -> int:
    """How many tokens each cache may hold. `layer_bytes` is for one token in one layer.

    Decoding keeps `pp` batches in flight so that every stage has work, and each batch has its own
    cache. A rank stores only its own layers, so the rank with the most layers sets the limit.
    """
    most_layers = max(sum(stage_layers[rank::pp]) for rank in range(pp))
    return cache_bytes // (layer_bytes * most_layers * pp)
