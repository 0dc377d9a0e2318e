"""The two attention patterns of decoding, which tell the layers how to fill and read the cache.

`Prefill` runs whole prompts, and `Decode` runs one new token for each active completion. In both,
any rows after the real ones are padding.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.paged.kernel_choice import triton_attention
from nemo_like.engine.decoding.paged.pages import slots_of
from nemo_like.engine.decoding.paged.portable import LengthBuckets, PortablePass
from nemo_like.engine.layers.attention.kernel_choice import attention
from nemo_like.engine.layers.attention.sequences import AttentionOptions, PackedSequences
from nemo_like.engine.layers.mixing import Mixer
from nemo_like.engine.transfer import to_device


class PromptPlace(NamedTuple):
    """Where the cache will hold a prompt, and the states of its completions."""

    pages: Sequence[int]
    length: int
    completion_rows: range


class Prefill:
    """Packed prompts attend as in training, and leave their keys, values and states in the cache.

    With no prompt, the pass is all padding.
    """

    def __init__(self, cache: KVCache, prompts: Sequence[PromptPlace], tokens: int) -> None:
        """`tokens` counts the padding too."""
        self._cache = cache
        self._prompts = prompts
        self._tokens = tokens
        self._offsets = [0, *accumulate(prompt.length for prompt in prompts)]
        padded = self._offsets if tokens == self._offsets[-1] else [*self._offsets, tokens]
        self._sequences = PackedSequences(padded, padded, cache.device)
        slots = np.zeros(self._offsets[-1], np.int64)
        for prompt, (start, stop) in zip(prompts, pairwise(self._offsets), strict=True):
            slots[start:stop] = slots_of(prompt.pages)[: prompt.length]
        self._slots = to_device(torch.from_numpy(slots), cache.device)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        if layer not in self._cache.layers:
            self._cache.add_layer(layer, q, k, v, options)
        self._cache.layers[layer].write(self._slots, k, v)
        return attention(q, k, v, self._sequences, options)

    def mix(self, layer: Hashable, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each prompt runs alone, as padding after it would enter its states."""
        if not self._prompts:
            return mixer(hidden[None], None)[0]
        states = self._cache.mixers[layer]
        outputs = []
        for prompt, (start, stop) in zip(self._prompts, pairwise(self._offsets), strict=True):
            outputs.append(states.prefill(mixer, hidden[start:stop], prompt.completion_rows))
        return _padded(torch.cat(outputs), len(hidden))

    @cached_property
    def sample_lengths(self) -> Tensor:
        lengths = torch.tensor([prompt.length for prompt in self._prompts], dtype=torch.int64)
        by_token = _padded(lengths.repeat_interleave(lengths), self._tokens)
        return to_device(by_token, self._cache.device)


class Decode:
    """One new token for each active completion, which sees its prompt and its earlier tokens."""

    def __init__(
        self, cache: KVCache, buckets: LengthBuckets, rows: int, positions: Tensor
    ) -> None:
        """The pass uses this many `rows` of the cache. They may include some padding."""
        self._cache = cache
        self._rows = rows
        self._positions = positions
        self._portable = PortablePass(buckets, positions)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        pages = self._cache.layers[layer]
        if layer not in self._cache.triton_layers:
            return self._portable.attend(q, k, v, pages, options)
        table = self._cache.page_table
        output = triton_attention(q[: self._rows], k, v, pages, table, self._positions, options)
        return _padded(output, len(q))

    def mix(self, layer: Hashable, mixer: Mixer, hidden: Tensor) -> Tensor:
        output = self._cache.mixers[layer].decode(mixer, hidden[: self._rows])
        return _padded(output, len(hidden))

    @cached_property
    def sample_lengths(self) -> Tensor:
        return self._positions + 1


def _padded(rows: Tensor, count: int) -> Tensor:
    """With rows of zeros appended, up to `count`."""
    if len(rows) == count:
        return rows
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
