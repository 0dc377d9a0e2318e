"""The size of a KV cache, for the sampler that allocates it and for the estimate of its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Rollout(NamedTuple):
    prompts: int
    longest_prompt: int
    group: int  # Completions of each prompt.


@dataclass(frozen=True)
class CacheSize:
    prompts: int  # Held at once,
    group: int  # each with this many completions.
    prompt_tokens: int
    new_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * (self.prompt_tokens + self.group * self.new_tokens)


def fit_cache(rollout: Rollout, new_tokens: int, room: int) -> CacheSize:
    """The largest useful cache within `room` tokens.

    A group that does not fit is decoded in equal parts. One completion is always given room.
    """
    prompts, longest, count = rollout
    parts = -(-count // max(1, (room - longest) // new_tokens))
    group = -(-count // parts)
    fitting = max(1, room // (longest + group * new_tokens))
    return CacheSize(min(prompts, fitting), group, longest, new_tokens)


def tokens_per_lane(
    cache_bytes: int, layer_bytes: int, stage_layers: Sequence[int], pp: int
) -> int:
    """Each rank caches its own layers for `pp` lanes. `layer_bytes` is for one token."""
    most_layers = max(sum(stage_layers[rank::pp]) for rank in range(pp))
    return cache_bytes // (layer_bytes * most_layers * pp)
