"""The attention patterns of decoding, which tell the layers how to fill and read the cache.

`Prefill` runs whole prompts, `Continuation` runs the tool replies of episodes, and `Decode` runs
one new token for each active completion. In all three, any rows after the real ones are padding.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.paged.kernel_choice import triton_attention
from nemo_like.engine.decoding.paged.portable import LengthBuckets, PortablePass
from nemo_like.engine.layers.attention.kernel_choice import attention
from nemo_like.engine.layers.attention.sequences import AttentionOptions, PackedSequences
from nemo_like.engine.layers.mixing import Mixer
from nemo_like.engine.transfer import to_device


class PrefillPlace(NamedTuple):
    """Where the cache will hold a prompt or an episode, and the states of its completions."""

    slots: NDArray[np.int64]  # Of all its tokens.
    cached: int  # How many of them the cache holds already.
    completion_rows: range


class Prefill:
    """Packed prompts attend as in training, and leave their keys, values and states in the cache.

    With no prompt, the pass is all padding.
    """

    def __init__(self, cache: KVCache, places: Sequence[PrefillPlace], tokens: int) -> None:
        """`tokens` counts the padding too."""
        self._cache = cache
        self._places = places
        new_slots = [place.slots[place.cached :] for place in places]
        self._offsets = [0, *accumulate(map(len, new_slots))]
        self._padding = tokens - self._offsets[-1]
        padded = [*self._offsets, tokens] if self._padding else self._offsets
        self._sequences = PackedSequences(padded, padded, cache.device)
        self._slots = self._on_device(new_slots)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        if layer not in self._cache.layers:
            self._cache.add_layer(layer, q, k, v, options)
        self._cache.layers[layer].write(self._slots, k, v)
        return attention(q, k, v, self._sequences, options)

    def mix(self, layer: Hashable, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each prompt runs alone, as padding after it would enter its states."""
        if not self._places:
            return mixer(hidden[None], None)[0]
        states = self._cache.mixers[layer]
        outputs = []
        for place, (start, stop) in zip(self._places, pairwise(self._offsets), strict=True):
            outputs.append(states.prefill(mixer, hidden[start:stop], place.completion_rows))
        return _padded(torch.cat(outputs), len(hidden))

    @cached_property
    def sample_lengths(self) -> Tensor:
        lengths = np.array([len(place.slots) for place in self._places], np.int64)
        padding = np.zeros(self._padding, np.int64)
        return self._on_device([lengths.repeat(np.diff(self._offsets)), padding])

    def _on_device(self, parts: Sequence[NDArray[np.int64]]) -> Tensor:
        joined = np.concatenate([np.empty(0, np.int64), *parts])
        return to_device(torch.from_numpy(joined), self._cache.device)


class Continuation(Prefill):
    """The replies of tools, which also attend to the earlier turns in the cache.

    The episodes have consecutive rows, and the one with the most new tokens comes first.
    """

    def __init__(self, cache: KVCache, places: Sequence[PrefillPlace], tokens: int) -> None:
        super().__init__(cache, places, tokens)
        key_slots = [place.slots for place in places]
        if self._padding:
            key_slots.append(np.zeros(self._padding, np.int64))
        key_offsets = [0, *accumulate(map(len, key_slots))]
        self._sequences = PackedSequences(self._sequences.query_offsets, key_offsets, cache.device)
        self._key_slots = self._on_device(key_slots)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> Tensor:
        pages = self._cache.layers[layer]
        pages.write(self._slots, k, v)
        k, v = pages.read(self._key_slots)
        return attention(q, k, v, self._sequences, options)

    def mix(self, layer: Hashable, mixer: Mixer, hidden: Tensor) -> Tensor:
        runs = [hidden[start:stop] for start, stop in pairwise(self._offsets)]
        first_row = self._places[0].completion_rows.start
        outputs = self._cache.mixers[layer].extend(mixer, runs, first_row)
        return _padded(torch.cat(outputs), len(hidden))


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
