"""Keys and values for decoding: one copy of each prompt, and a row for each open completion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from nemo_like.engine.layers.kernels import Kernel, Spans
from nemo_like.engine.layers.matmul import fp32_bmm
from nemo_like.engine.transfer import to_device
from nemo_like.planning.packing import round_up

# Decoding reads the cache up to a multiple of this, so that kernels meet few distinct shapes.
_LENGTH_STEP = 16


@dataclass(frozen=True)
class CacheShape:
    layers: Sequence[int]
    kv_heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device


class KVCache:
    """Allocated once. Open completions fill the first rows, so a step reads no finished one."""

    def __init__(
        self, shape: CacheShape, slots: int, group: int, prompt_tokens: int, new_tokens: int
    ) -> None:
        def zeros(rows: int, tokens: int) -> Tensor:
            size = (len(shape.layers), 2, rows, shape.kv_heads, tokens, shape.dim)
            return torch.zeros(size, dtype=shape.dtype, device=shape.device)

        self.layer_index = {layer: index for index, layer in enumerate(shape.layers)}
        self.group = group
        self.prompts = zeros(slots, prompt_tokens)
        self.completions = zeros(slots * group, new_tokens)

    def move_row(self, source: int, destination: int, length: int) -> None:
        rows = self.completions
        rows[:, :, destination, :, :length] = rows[:, :, source, :, :length]


class Prefill:
    """Packed prompts attend as in training, and leave their keys and values in their slots."""

    def __init__(self, cache: KVCache, slots: Sequence[int], offsets: list[int], rows: int) -> None:
        self._cache, device = cache, cache.prompts.device
        padded = offsets if rows == offsets[-1] else [*offsets, rows]
        self._spans = Spans(padded, padded, device)
        lengths = [stop - start for start, stop in pairwise(offsets)]
        places = [(slot, at) for slot, n in zip(slots, lengths, strict=True) for at in range(n)]
        table = to_device(torch.tensor(places, dtype=torch.int64), device)
        self._slots, self._positions = table.view(-1, 2).unbind(1)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        keys, values = self._cache.prompts[self._cache.layer_index[layer]]
        keys[self._slots, :, self._positions] = k[: len(self._slots)]
        values[self._slots, :, self._positions] = v[: len(self._slots)]
        return kernel(q, k, v, self._spans)


class Decode:
    """One new token for each open completion, which sees its prompt and its own earlier tokens."""

    def __init__(self, cache: KVCache, rows: Sequence[tuple[int, int, int, int]]) -> None:
        """Each row is (prompt slot, index in its group, prompt length, tokens already cached)."""
        self._cache, device = cache, cache.prompts.device
        last_slot, _, self._prompt_width, most_cached = map(max, zip(*rows, strict=True))
        self._slot_count = last_slot + 1
        self._own_width = min(round_up(most_cached + 1, _LENGTH_STEP), cache.completions.size(4))
        slots, members, prompt_lengths, cached = to_device(torch.tensor(rows), device).T
        # Indexing one flat dimension copies whole vectors; indexing several goes by elements.
        kv_heads, capacity = cache.completions.shape[3:5]
        heads = torch.arange(len(rows) * kv_heads, device=device).view(-1, kv_heads)
        self._in_cache = (heads * capacity + cached[:, None]).flatten()
        prompt_heads = kv_heads * slots[:, None] + heads[0]
        self._in_grid = (prompt_heads * cache.group + members[:, None]).flatten()
        self._count = len(rows)
        unseen = [
            torch.arange(self._prompt_width, device=device) >= prompt_lengths[:, None],
            torch.arange(self._own_width, device=device) > cached[:, None],
        ]
        self._bias = torch.where(torch.cat(unseen, dim=1), -torch.inf, 0.0)[:, None, None]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel) -> Tensor:
        index, count = self._cache.layer_index[layer], self._count
        prompt = self._cache.prompts[index, :, : self._slot_count, :, : self._prompt_width]
        own = self._cache.completions[index]
        for cached, new in zip(own.flatten(1, 3), (k, v), strict=True):
            cached.index_copy_(0, self._in_cache, new[:count].flatten(0, 1))
        own = own[:, :count, :, : self._own_width]

        # The scores are scaled and kept in fp32, as they are in training.
        queries = q[:count].unflatten(1, (k.size(1), -1))
        parts = [self._by_prompt(queries, prompt[0].mT, _scores), _scores(queries, own[0].mT)]
        scores = self._bias.add(torch.cat(parts, dim=-1), alpha=q.size(2) ** -0.5)
        weights = scores.softmax(-1).to(q.dtype)
        on_prompt, on_own = weights.split([self._prompt_width, self._own_width], dim=-1)
        output = self._by_prompt(on_prompt, prompt[1], torch.matmul) + on_own @ own[1]
        output = output.flatten(1, 2)
        return output if count == len(q) else torch.cat([output, torch.zeros_like(q[count:])])

    def _by_prompt(
        self, rows: Tensor, matrices: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Multiply each row by its prompt's matrix, in one matmul for each prompt's whole group."""
        count, kv_heads, heads, width = rows.shape
        grid = rows.new_zeros(self._slot_count * kv_heads * self._cache.group, heads, width)
        grid.index_copy_(0, self._in_grid, rows.flatten(0, 1))
        product = multiply(grid.view(self._slot_count, kv_heads, -1, width), matrices)
        chosen = product.view(len(grid), heads, -1).index_select(0, self._in_grid)
        return chosen.view(count, kv_heads, heads, -1)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return fp32_bmm(queries.flatten(0, 1), keys.flatten(0, 1)).unflatten(0, queries.shape[:2])
