"""Attention over pages for bf16 on CUDA, in two Triton kernels.

The first splits each completion's past into parts, so that a few long completions still fill the
GPU. The second merges the parts with the new token and the sinks, and writes the new key and value.
They read every length on the device, which lets one CUDA graph serve a whole rollout.

A program takes one KV head of one completion, with the group of query heads that share it. Triton's
tiles are powers of two, so names that end in `_TILE` are padded sizes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_like.engine.decoding.paged.pages import LayerPages
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.planning.decoding import PAGE_TOKENS

_SHORTEST_PART = 512
# With this many programs the GPU is full, and parts may grow up to the next limit.
_MOST_PROGRAMS = 4096
_LONGEST_PART = 4096
_MOST_PARTS = 32
_NO_WINDOW = 2**30
_SMALLEST_TILE = 16  # Of a matmul.
_TILE_NUMBERS = 8192  # Of the keys or values that a program loads at once.
_LAUNCH = {"num_warps": 4, "num_stages": 3}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: LayerPages,
    table: Tensor,
    positions: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """`table` is the rows of a `PageTable`."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    rows, heads, key_dim = q.shape
    _, kv_heads, value_dim = v.shape
    key_tile, value_tile = _tile(key_dim), _tile(value_dim)
    window = options.window or _NO_WINDOW
    most_keys = min(window, table.size(1) * PAGE_TOKENS)
    parts = min(triton.cdiv(most_keys, _SHORTEST_PART), _MOST_PROGRAMS // (rows * kv_heads))
    parts = min(max(parts, triton.cdiv(most_keys, _LONGEST_PART)), _MOST_PARTS)
    part_outputs = q.new_empty(rows, heads, parts, value_dim, dtype=torch.float32)
    part_log_sums = q.new_empty(rows, heads, parts, dtype=torch.float32)
    output = q.new_empty(rows, heads, value_dim)

    shared = (q, *pages, table, positions, part_outputs, part_log_sums)
    sizes = (table.size(1), pages.keys.size(1), parts, window)
    scoring = (options.score_scale(key_dim), float(options.soft_cap or 0))
    constants = {
        "GROUP": heads // kv_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "GROUP_TILE": _tile(heads // kv_heads),
        "KEY_TILE": key_tile,
        "VALUE_TILE": value_tile,
        "PAGE": PAGE_TOKENS,
        "SHORTEST_PART": _SHORTEST_PART,
        "HAS_SOFT_CAP": options.soft_cap is not None,
    }
    block = min(max(_TILE_NUMBERS // max(key_tile, value_tile), _SMALLEST_TILE), 64)
    _attend_to_part[rows, kv_heads, parts](*shared, *sizes, *scoring, block, **constants, **_LAUNCH)
    constants["GROUP_TILE"] = triton.next_power_of_2(heads // kv_heads)  # It has no matmul.
    _merge_and_write[rows, kv_heads](
        *shared, *sizes, *scoring, k, v, options.sinks, output, **constants
    )
    return output


def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_TILE)


@triton.jit
def _load(
    vectors: tl.tensor,
    indices: tl.tensor,
    is_real: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Some of the vectors, each DIM long, as the rows of a tile that is padded with zeros."""
    columns = tl.arange(0, TILE)[None, :]
    mask = is_real[:, None] & (columns < DIM)
    return tl.load(vectors + indices[:, None] * DIM + columns, mask, other=0.0)


@triton.jit
def _store(
    vectors: tl.tensor,
    indices: tl.tensor,
    is_real: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)[None, :]
    tl.store(vectors + indices[:, None] * DIM + columns, tile, is_real[:, None] & (columns < DIM))


@triton.jit
def _slots(
    table_row: tl.tensor,
    positions: tl.tensor,
    is_real: tl.tensor,
    page_count: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Where these positions of a completion lie, counted over the pages of all KV heads."""
    prompt_length = tl.load(table_row)
    gap = (PAGE - prompt_length % PAGE) % PAGE  # The empty end of the prompt's last page.
    index = tl.where(positions < prompt_length, positions, positions + gap)
    page = tl.load(table_row + 1 + index // PAGE, is_real, other=0)
    return (tl.program_id(1).to(tl.int64) * page_count + page) * PAGE + index % PAGE


@triton.jit
def _split(
    position: tl.tensor, window: tl.tensor, parts: tl.tensor, SHORTEST_PART: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first position that a token sees, and the length of each part of its past."""
    first = tl.maximum(position - window + 1, 0)
    return first, tl.maximum(tl.cdiv(position - first, parts), SHORTEST_PART)


@triton.jit
def _scaled(
    scores: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor, HAS_SOFT_CAP: tl.constexpr
) -> tl.tensor:
    scores = scores * scale
    if HAS_SOFT_CAP:  # tanh(x) = 2 sigmoid(2x) - 1
        scores = soft_cap * (2 * tl.sigmoid(2 * scores / soft_cap) - 1)
    return scores


@triton.jit(do_not_specialize=["table_width", "page_count", "parts", "window"])
def _attend_to_part(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    table_width: tl.tensor,
    page_count: tl.tensor,
    parts: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PAGE: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
    HAS_SOFT_CAP: tl.constexpr,
) -> None:
    """A part's output and the log of its softmax's denominator."""
    row, part = tl.program_id(0), tl.program_id(2)
    position = tl.load(positions + row).to(tl.int32)
    first, part_length = _split(position, window, parts, SHORTEST_PART)
    start = first + part * part_length
    stop = tl.minimum(start + part_length, position)
    if start >= stop:
        return
    is_head = tl.arange(0, GROUP_TILE) < GROUP
    heads = (row * tl.num_programs(1) + tl.program_id(1)) * GROUP + tl.arange(0, GROUP_TILE)
    queries = _load(q, heads, is_head, KEY_DIM, KEY_TILE)

    peak = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    weighted = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for block_start in range(start, stop, BLOCK):
        seen = block_start + tl.arange(0, BLOCK)
        is_seen = seen < stop
        slots = _slots(table + row * table_width, seen, is_seen, page_count, PAGE)
        scores = tl.dot(queries, tl.trans(_load(keys, slots, is_seen, KEY_DIM, KEY_TILE)))
        scores = _scaled(scores, scale, soft_cap, HAS_SOFT_CAP)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        # The sums are relative to the highest score so far, and shrink when that rises.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shrink = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        block_values = _load(values, slots, is_seen, VALUE_DIM, VALUE_TILE)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(block_values.dtype), block_values)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak

    own_parts = heads * parts + part
    _store(part_outputs, own_parts, is_head, weighted / total[:, None], VALUE_DIM, VALUE_TILE)
    tl.store(part_log_sums + own_parts, peak + tl.log(total), is_head)


@triton.jit(do_not_specialize=["table_width", "page_count", "parts", "window"])
def _merge_and_write(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    part_outputs: tl.tensor,
    part_log_sums: tl.tensor,
    table_width: tl.tensor,
    page_count: tl.tensor,
    parts: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PAGE: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
    HAS_SOFT_CAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    one = tl.arange(0, 1)  # The helpers take lists.
    is_one = one == 0
    kv_head = row * tl.num_programs(1) + tl.program_id(1)
    key = _load(k, kv_head + one, is_one, KEY_DIM, KEY_TILE)
    value = _load(v, kv_head + one, is_one, VALUE_DIM, VALUE_TILE)
    position = tl.load(positions + row).to(tl.int32)
    slot = _slots(table + row * table_width, position + one, is_one, page_count, PAGE)
    _store(keys, slot, is_one, key, KEY_DIM, KEY_TILE)
    _store(values, slot, is_one, value, VALUE_DIM, VALUE_TILE)

    members = tl.arange(0, GROUP_TILE)
    is_head = members < GROUP
    heads = kv_head * GROUP + members
    queries = _load(q, heads, is_head, KEY_DIM, KEY_TILE)
    score = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
    peak = _scaled(score, scale, soft_cap, HAS_SOFT_CAP)
    total = tl.full([GROUP_TILE], 1.0, tl.float32)
    weighted = total[:, None] * value.to(tl.float32)
    first, part_length = _split(position, window, parts, SHORTEST_PART)
    for part in range(tl.cdiv(position - first, part_length)):
        own_parts = heads * parts + part
        log_sum = tl.load(part_log_sums + own_parts, is_head, other=0.0)
        part_output = _load(part_outputs, own_parts, is_head, VALUE_DIM, VALUE_TILE)
        new_peak = tl.maximum(peak, log_sum)
        shrink, weight = tl.exp(peak - new_peak), tl.exp(log_sum - new_peak)
        weighted = weighted * shrink[:, None] + part_output * weight[:, None]
        total = total * shrink + weight
        peak = new_peak
    if sinks is not None:
        sink = tl.load(sinks + tl.program_id(1) * GROUP + members, is_head, other=0.0)
        total += tl.exp(sink.to(tl.float32) - peak)
    _store(output, heads, is_head, weighted / total[:, None], VALUE_DIM, VALUE_TILE)
