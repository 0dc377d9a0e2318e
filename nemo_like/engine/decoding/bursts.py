"""A burst is a run of forward passes over the same sequences, in which the host never waits.

Each pass feeds on the tokens that the one before it sampled, which stay on the device. All else
that the passes need is known beforehand, and is made here. A prefill is a burst of one pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.paged.portable import LengthBuckets
from nemo_like.engine.decoding.patterns import Continuation, Decode, Prefill, PrefillPlace
from nemo_like.engine.decoding.sequences import ActiveSequence
from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.transfer import to_device
from nemo_like.planning.packing import Packing, round_up

# Each number of rows needs a graph of its own, so passes are padded to a few sizes.
_GRAPH_ROWS = (32, 64, 128)


@dataclass(frozen=True)
class BurstShapes:
    packing: Packing  # The most tokens in a prefill, and the multiple that every pass pads to.
    passes: int = 1  # The most in a burst.
    for_graphs: bool = False


@dataclass(frozen=True)
class Burst:
    """Its tensors are on the device. Any rows after those of its sequences are padding."""

    sequences: list[ActiveSequence]
    input_ids: Tensor  # Of the first pass.
    positions: Tensor  # [passes, tokens]
    draws: Tensor  # [passes, sampled rows]
    pattern: Callable[[Tensor], AttentionPattern]  # From one pass's positions.
    predicting_rows: Tensor | None = None  # Those that tokens are sampled from. None means all.
    prompt_rows: Sequence[slice] = ()  # In a prefill, the tokens of each sequence.
    suits_graphs: bool = False


def prefill_burst(
    cache: KVCache, groups: Sequence[Sequence[ActiveSequence]], first_row: int, shapes: BurstShapes
) -> Burst:
    """The sequences of a group share their prompt. They have the cache's rows from `first_row`.

    Either all the groups begin anew, or each is one episode that continues from the cache.
    """
    tokens = sum(group[0].length - group[0].cached for group in groups)
    input_ids, positions = np.zeros(
        (2, round_up(max(tokens, 1), shapes.packing.multiple)), np.int64
    )
    places, prompt_rows = [], []
    sequences: list[ActiveSequence] = []
    stop = 0
    for group in groups:
        first = group[0]
        start, stop = stop, stop + first.length - first.cached
        input_ids[start:stop] = first.input_ids()[first.cached :]
        positions[start:stop] = np.arange(first.cached, first.length)
        row = first_row + len(sequences)
        places.append(PrefillPlace(first.slots(), first.cached, range(row, row + len(group))))
        prompt_rows += [slice(start, stop)] * len(group)
        sequences += group
    draws = np.array([sequence.random.random() for sequence in sequences])
    kind = Continuation if groups and groups[0][0].cached else Prefill
    prefill = kind(cache, places, len(input_ids))
    return Burst(
        sequences=sequences,
        input_ids=_upload(input_ids, cache),
        positions=_upload(positions[None], cache),
        draws=_upload(draws[None], cache),
        pattern=lambda _: prefill,
        predicting_rows=_upload(np.array([rows.stop - 1 for rows in prompt_rows], np.int64), cache),
        prompt_rows=prompt_rows,
    )


def decode_burst(
    cache: KVCache, sequences: Sequence[ActiveSequence], passes: Sequence[int], shapes: BurstShapes
) -> Burst:
    """`passes` says how many tokens each sequence can draw. After those it stays where it is."""
    rows = len(sequences)
    if shapes.for_graphs:
        fitting = (size for size in _GRAPH_ROWS if size >= rows)
        rows = min(next(fitting, round_up(rows, _GRAPH_ROWS[-1])), cache.size.rows)
    tokens = round_up(rows, shapes.packing.multiple)
    input_ids, first_positions, last_positions = np.zeros((3, tokens), np.int64)
    draws = np.zeros((max(passes), tokens))
    for row, (sequence, count) in enumerate(zip(sequences, passes, strict=True)):
        input_ids[row] = sequence.tokens[-1]
        first_positions[row] = sequence.length - 1
        last_positions[row] = sequence.length + count - 2
        draws[:count, row] = sequence.random.random(count)
    positions = np.minimum(first_positions + np.arange(max(passes))[:, None], last_positions)

    places = [sequence.place() for sequence in sequences]
    if cache.triton_layers:
        cache.page_table.fill(places)
    return Burst(
        sequences=list(sequences),
        input_ids=_upload(input_ids, cache),
        positions=_upload(positions, cache),
        draws=_upload(draws, cache),
        pattern=partial(Decode, cache, LengthBuckets(places, cache.device), rows),
        # The portable kernel's shapes follow the lengths, which a graph could not.
        suits_graphs=shapes.for_graphs and len(cache.triton_layers) == len(cache.layers),
    )


def _upload(values: NDArray, cache: KVCache) -> Tensor:
    return to_device(torch.from_numpy(values), cache.device)
