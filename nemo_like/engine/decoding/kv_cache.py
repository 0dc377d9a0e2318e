"""What decoding remembers: pages of keys and values, and a row of states for each completion.

A group's completions all read the same pages of their prompt, which saves most of the cache when
prompts are long. Layers differ in their heads, and some have a mixer's states in place of keys, so
the cache takes its shapes from what each layer first gives it. `patterns.py` reads and fills it.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property, partial
from itertools import chain

import torch
from torch import Tensor

from nemo_like.engine.decoding.mixer_states import MixerStates
from nemo_like.engine.decoding.paged.kernel_choice import triton_can_attend
from nemo_like.engine.decoding.paged.pages import LayerPages, PageTable
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.planning.decoding import CacheSize


class KVCache:
    """Allocated once for a rollout, so that a CUDA graph finds everything where it was."""

    def __init__(self, size: CacheSize, device: torch.device) -> None:
        self.size = size
        self.device = device
        self.layers: dict[Hashable, LayerPages] = {}
        self.triton_layers: set[Hashable] = set()  # The others take the portable kernel.
        self.mixers: dict[Hashable, MixerStates] = defaultdict(partial(MixerStates, size.rows))

    def add_layer(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
    ) -> None:
        """Make room for keys and values like these, which are [tokens, KV heads, dim]."""
        self.layers[layer] = LayerPages.like(k, v, self.size.pages + 1)
        if triton_can_attend(q, k, v, options):
            self.triton_layers.add(layer)

    @cached_property
    def page_table(self) -> PageTable:
        return PageTable(self.size.rows, self.size.row_pages, self.device)

    def move_states(self, source: int, destination: int) -> None:
        """From one row to another."""
        for states in self._states_by_dtype:
            destinations = [state[destination] for state in states]
            torch._foreach_copy_(destinations, [state[source] for state in states])

    def take_states(self, row: int) -> list[Tensor]:
        """A copy on the host, which frees the row while its completion waits for a reply."""
        return [state[row].to("cpu", copy=True) for state in chain(*self._states_by_dtype)]

    def put_states(self, row: int, taken: list[Tensor]) -> None:
        for state, values in zip(chain(*self._states_by_dtype), taken, strict=True):
            state[row].copy_(values)

    @cached_property
    def _states_by_dtype(self) -> list[list[Tensor]]:
        """A GPU copies a list of tensors in one kernel only if they have one dtype.

        This is first asked for after a whole pass of prompts, which has shown every layer.
        """
        by_dtype = defaultdict(list)
        for states in self.mixers.values():
            for tensor in states.tensors:
                by_dtype[tensor.dtype].append(tensor)
        return list(by_dtype.values())
