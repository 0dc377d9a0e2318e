"""How keys and values lie in pages, and how a completion finds its own.

A slot is one token's place in a layer's pages: page x PAGE_TOKENS + its index in the page. A
completion reads its prompt's pages and then its own. Its first token starts a new page, so nothing
ever writes to a page that others read.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.transfer import to_device
from nemo_like.planning.decoding import PAGE_TOKENS


class LayerPages(NamedTuple):
    """Both are [KV heads, pages, PAGE_TOKENS, dim]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def like(cls, k: Tensor, v: Tensor, pages: int) -> Self:
        """Of zeros, because the portable kernel multiplies unwritten slots by a weight of 0."""
        return cls(*(x.new_zeros(x.size(1), pages, PAGE_TOKENS, x.size(2)) for x in (k, v)))

    def write(self, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """The first rows of k and v, which are [tokens, KV heads, dim]."""
        for pages, new in zip(self, (k, v), strict=True):
            pages.flatten(1, 2).index_copy_(1, slots, new[: len(slots)].transpose(0, 1))

    def read(self, slots: Tensor) -> list[Tensor]:
        """Keys and values, as [tokens, KV heads, dim]."""
        return [pages.flatten(1, 2).transpose(0, 1).index_select(0, slots) for pages in self]


class Place(NamedTuple):
    """Where the cache holds the past of a completion."""

    prompt_length: int
    prompt_pages: Sequence[int]
    own_pages: Sequence[int]


class PageTable:
    """The places of the active completions, on the device. Other rows have only page 0."""

    def __init__(self, rows: int, row_pages: int, device: torch.device) -> None:
        # A row has its prompt's length, its prompt's pages, and its own pages.
        self.rows = torch.zeros(rows, 1 + row_pages, dtype=torch.int32, device=device)

    def fill(self, places: Sequence[Place]) -> None:
        rows = np.zeros(self.rows.shape, np.int32)
        for row, (prompt_length, prompt_pages, own_pages) in zip(rows, places, strict=False):
            entries = [prompt_length, *prompt_pages, *own_pages]
            row[: len(entries)] = entries
        self.rows.copy_(to_device(torch.from_numpy(rows), self.rows.device))


def slots_of(pages: Sequence[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).flatten()
