"""Attention over pages in plain torch, for any device and precision.

It copies the pages that it needs into padded tensors. Completions are put into buckets by length,
so that one long prompt does not pad all the others. A group's prompt is copied and read only once.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_like.engine.decoding.paged.pages import LayerPages, Place
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.engine.layers.matmul import fp32_bmm
from nemo_like.engine.transfer import to_device
from nemo_like.planning.decoding import PAGE_TOKENS

_BUCKET_COST = 64  # One more bucket takes about as long as this many pages of padding.


class _Bucket(NamedTuple):
    """Page 0 pads the lists of pages."""

    rows: Tensor  # Its completions' rows in the pass.
    prompt_lengths: Tensor  # For each of them.
    grid_rows: Tensor  # Each one's place in [prompts, group].
    own_pages: Tensor  # [completions, pages]
    prompt_pages: Tensor  # [prompts, pages]
    group: int  # The most completions of one prompt.


class LengthBuckets:
    """The buckets of one burst. They are made only if a layer takes this kernel."""

    def __init__(self, places: Sequence[Place], device: torch.device) -> None:
        self._places = places
        self._device = device

    @cached_property
    def buckets(self) -> list[_Bucket]:
        rows_by_prompt = defaultdict(list)
        for row, place in enumerate(self._places):
            rows_by_prompt[place.prompt_pages[0]].append(row)
        groups = sorted(rows_by_prompt.values(), key=self._width, reverse=True)
        buckets = [[groups[0]]]
        rows_left = len(self._places) - len(groups[0])
        for group in groups[1:]:
            widest, width = self._width(buckets[-1][0]), self._width(group)
            if 3 * width <= 2 * widest and (widest - width) * rows_left > _BUCKET_COST:
                buckets.append([])
            buckets[-1].append(group)
            rows_left -= len(group)
        return list(map(self._bucket, buckets))

    def _width(self, group: list[int]) -> int:
        """In pages, of the longest of one prompt's completions."""
        own_pages = max(len(self._places[row].own_pages) for row in group)
        return len(self._places[group[0]].prompt_pages) + own_pages

    def _bucket(self, groups: list[list[int]]) -> _Bucket:
        largest_group = max(map(len, groups))
        by_row, own_pages, prompt_pages = [], [], []
        for number, group in enumerate(groups):
            prompt_pages.append(self._places[group[0]].prompt_pages)
            for grid_row, row in enumerate(group, number * largest_group):
                by_row.append((row, self._places[row].prompt_length, grid_row))
                own_pages.append(self._places[row].own_pages)
        rows, prompt_lengths, grid_rows = self._padded(list(zip(*by_row, strict=True)))
        pages = self._padded(own_pages), self._padded(prompt_pages)
        return _Bucket(rows, prompt_lengths, grid_rows, *pages, largest_group)

    def _padded(self, lists: Sequence[Sequence[int]]) -> Tensor:
        table = np.zeros((len(lists), max(map(len, lists))), np.int64)
        for row, values in zip(table, lists, strict=True):
            row[: len(values)] = values
        return to_device(torch.from_numpy(table), self._device)


class PortablePass:
    """One pass, whose layers share what follows from its positions."""

    def __init__(self, buckets: LengthBuckets, positions: Tensor) -> None:
        self._buckets = buckets
        self._positions = positions

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, pages: LayerPages, options: AttentionOptions
    ) -> Tensor:
        """Rows of padding get zeros."""
        pages.write(self._new_slots, k, v)
        output = q.new_zeros(*q.shape[:2], v.size(2))
        for part in self._parts:
            rows = part.bucket.rows
            output.index_copy_(0, rows, part.attend(q.index_select(0, rows), pages, options))
        return output

    @cached_property
    def _parts(self) -> list["_BucketPass"]:
        return [_BucketPass(bucket, self._positions) for bucket in self._buckets.buckets]

    @cached_property
    def _new_slots(self) -> Tensor:
        rows = torch.cat([part.bucket.rows for part in self._parts])
        slots = torch.cat([part.new_slots() for part in self._parts])
        return torch.empty_like(slots).index_copy_(0, rows, slots)


class _BucketPass:
    """Inside, tensors are [KV heads, completions, the query heads of one KV head, ...]."""

    def __init__(self, bucket: _Bucket, positions: Tensor) -> None:
        self.bucket = bucket
        # The tokens that each completion already has in its own pages.
        self._cached = (positions.index_select(0, bucket.rows) - bucket.prompt_lengths)[:, None]
        self._widths = [PAGE_TOKENS * x.size(1) for x in (bucket.prompt_pages, bucket.own_pages)]
        self._bias_by_window: dict[int | None, Tensor] = {}

    def new_slots(self) -> Tensor:
        pages = self.bucket.own_pages.gather(1, self._cached // PAGE_TOKENS)
        return (pages * PAGE_TOKENS + self._cached % PAGE_TOKENS)[:, 0]

    def attend(self, q: Tensor, pages: LayerPages, options: AttentionOptions) -> Tensor:
        prompt_pages, own_pages = self.bucket.prompt_pages, self.bucket.own_pages
        queries = q.unflatten(1, (len(pages.keys), -1)).transpose(0, 1)
        on_prompt = self._by_prompt(queries, _gather(pages.keys, prompt_pages), _scores)
        scores = torch.cat([on_prompt, _scores(queries, _gather(pages.keys, own_pages))], dim=-1)
        weights = self._weights(scores, options, q.size(2)).to(q.dtype)
        on_prompt, on_own = weights.split(self._widths, dim=-1)
        output = self._by_prompt(on_prompt, _gather(pages.values, prompt_pages), torch.matmul)
        output = output + on_own @ _gather(pages.values, own_pages)
        return output.transpose(0, 1).flatten(1, 2)

    def _weights(self, scores: Tensor, options: AttentionOptions, key_dim: int) -> Tensor:
        """All is in fp32, as in training."""
        scale = options.score_scale(key_dim)
        if options.soft_cap is not None:
            scores = scores.mul_(scale / options.soft_cap).tanh_()
            scale = options.soft_cap
        scores = self._bias(options.window).add(scores, alpha=scale)
        if options.sinks is None:
            return scores.softmax(-1)
        sinks = options.sinks.float().view(len(scores), 1, -1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def _bias(self, window: int | None) -> Tensor:
        """-inf for each key that a completion does not see, and else 0."""
        if window not in self._bias_by_window:
            cached, prompt_lengths = self._cached, self.bucket.prompt_lengths[:, None]
            in_prompt, in_own = (torch.arange(n, device=cached.device) for n in self._widths)
            unseen = [in_prompt >= prompt_lengths, in_own > cached]
            if window is not None:
                unseen[0] |= in_prompt <= prompt_lengths + cached - window
                unseen[1] |= in_own <= cached - window
            bias = torch.where(torch.cat(unseen, dim=1), -torch.inf, 0.0)
            self._bias_by_window[window] = bias[:, None]
        return self._bias_by_window[window]

    def _by_prompt(
        self, rows: Tensor, matrices: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Multiply each row by its prompt's matrix, in one matmul for each prompt's whole group."""
        kv_heads, _, heads, width = rows.shape
        prompts = matrices.size(1)
        grid = rows.new_zeros(kv_heads, prompts * self.bucket.group, heads, width)
        grid.index_copy_(1, self.bucket.grid_rows, rows)
        product = multiply(grid.view(kv_heads, prompts, -1, width), matrices)
        return product.view(*grid.shape[:3], -1).index_select(1, self.bucket.grid_rows)


def _gather(all_pages: Tensor, table: Tensor) -> Tensor:
    """[KV heads, rows of the table, tokens, dim]."""
    chosen = all_pages.index_select(1, table.flatten())
    return chosen.view(len(chosen), len(table), -1, chosen.size(3))


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return fp32_bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT).unflatten(0, queries.shape[:2])
