"""Putting the policy's weights together on rank 0, a bucket at a time, as its files name them.

This is what an inference server loads. The weights go from device to device, and rank 0 holds only
one bucket, so the model may be larger than any GPU. LoRA's adapters are merged on the way.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config.lora import LoraConfig
from nemo_like.engine.state.weight_mapping import ParameterMapping, TensorPiece
from nemo_like.engine.topology import Topology
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.headers import Region
from nemo_like.models.merging import Merger
from nemo_like.models.source import ModelSource
from nemo_like.models.stored_layout import StoredLayout
from nemo_like.models.tensor_list import list_tensors

_PieceKey = tuple[str, tuple[int, ...]]  # A tensor's name, and a piece's offset in it.
_KEPT_FACTORS = 4  # Those of a layer's experts, which megatron's layers list one by one.


class _HeldPiece(NamedTuple):
    """What all ranks know about a piece of a tensor."""

    rank: int
    offset: tuple[int, ...]
    size: tuple[int, ...]


class WholeWeights:
    """All ranks create it, and go through its buckets together."""

    def __init__(
        self,
        source: ModelSource,
        lora: LoraConfig,
        mappings: Sequence[ParameterMapping],
        topology: Topology,
    ) -> None:
        self._merger = Merger(source.architecture, lora)
        self._mappings = mappings
        self._topology = topology
        self._adapters = adapter_shapes(source.architecture, lora)
        listed = list_tensors(source.weight_index, source.architecture)
        self._listed = {name: tensor for name, tensor in listed.items() if not tensor.is_untrained}
        self._layout = StoredLayout(source.folder, listed, self._read_merged, source=None)
        self._own: dict[_PieceKey, TensorPiece] = {}
        self._whole_adapter = lru_cache(_KEPT_FACTORS)(partial(self._gather, region=()))

        self._pieces: dict[str, dict[tuple[int, ...], _HeldPiece]] = defaultdict(dict)
        self._wholes: dict[str, Tensor] = {}  # On the meta device, for their shapes and dtypes.
        offered = [
            (piece.name, piece.shape, piece.data.dtype, piece.offset, tuple(piece.data.shape))
            for piece in self._offered_pieces()
        ]
        for rank, pieces in enumerate(from_all_ranks(offered)):
            for name, shape, dtype, offset, size in pieces:
                self._wholes[name] = torch.empty(shape, dtype=dtype, device="meta")
                self._pieces[name].setdefault(offset, _HeldPiece(rank, offset, size))

    def buckets(self, bucket_bytes: float, only_trained: bool) -> Iterator[dict[str, Tensor]]:
        """By the tensors' stored names. Ranks other than 0 get tensors without values.

        `only_trained` leaves out what LoRA never changes.
        """
        self._own = {(piece.name, piece.offset): piece for piece in self._offered_pieces()}
        self._whole_adapter.cache_clear()
        for names in self._bucket_names(bucket_bytes, only_trained):
            yield dict(self._layout.read(names))

    def _offered_pieces(self) -> Iterator[TensorPiece]:
        """The first replica has all but the experts, and the first of their replicas has those."""
        if self._topology.replicas.rank() and self._topology.expert_replicas.rank():
            return
        for mapping in self._mappings:
            for piece in mapping.pieces(mapping.parameter):
                # The rows of `lora.tokens` have a frozen twin of the same name, for the reference.
                is_twin = piece.name in self._adapters and not mapping.parameter.requires_grad
                if not (mapping.is_copy or is_twin):
                    yield piece

    def _bucket_names(self, bucket_bytes: float, only_trained: bool) -> Iterator[list[str]]:
        names: list[str] = []
        filled = 0
        for name, tensor in self._listed.items():
            trained_name = tensor.trained_as or name
            if only_trained and self._adapters and not self._merger.adapters_of(trained_name):
                continue
            size = math.prod(tensor.shape) * self._wholes[trained_name].element_size()
            if names and filled + size > bucket_bytes:
                yield names
                names, filled = [], 0
            names.append(name)
            filled += size
        yield names

    def _read_merged(self, regions: dict[str, Region]) -> dict[str, Tensor]:
        merged = {}
        for name, region in regions.items():
            weight = self._gather(name, region)
            adapters = {key: self._whole_adapter(key) for key in self._merger.adapters_of(name)}
            if own_rank() == 0:
                weight = self._merger.merge(name, weight, adapters, region).to(weight)
            merged[name] = weight
        return merged

    def _gather(self, name: str, region: Region) -> Tensor:
        """A region is a run of rows, such as some of a stack's experts. Each rank sends once."""
        whole = self._wholes[name]
        rows = range(len(whole))[region[0] if region else slice(None)]
        by_rank: dict[int, list[_HeldPiece]] = defaultdict(list)
        for piece in self._pieces[name].values():
            if piece.offset[0] < rows.stop and rows.start < piece.offset[0] + piece.size[0]:
                by_rank[piece.rank].append(piece)
        if own_rank() != 0:
            if pieces := by_rank.get(own_rank()):
                _transfer([dist.P2POp(dist.isend, self._own_values(name, pieces, rows), 0)])
            return whole[region]

        result = torch.empty_like(whole[region], device=self._topology.device)
        for rank, pieces in by_rank.items():
            places = [result[_place(piece, rows)] for piece in pieces]
            sizes = [place.numel() for place in places]
            if rank == 0:
                values = self._own_values(name, pieces, rows)
            else:
                values = result.new_empty(sum(sizes))
                _transfer([dist.P2POp(dist.irecv, values, rank)])
            for place, part in zip(places, values.split(sizes), strict=True):
                place.copy_(part.view(place.shape))
        return result

    def _own_values(self, name: str, pieces: Iterable[_HeldPiece], rows: range) -> Tensor:
        parts = []
        for piece in pieces:
            first = piece.offset[0]
            data = self._own[name, piece.offset].data
            parts.append(data[max(rows.start - first, 0) : rows.stop - first].flatten())
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _place(piece: _HeldPiece, rows: range) -> tuple[slice, ...]:
    """Where the piece lies in a tensor that has only these rows."""
    first, *others = (
        slice(start, start + size) for start, size in zip(piece.offset, piece.size, strict=True)
    )
    return slice(max(first.start - rows.start, 0), first.stop - rows.start), *others


def _transfer(operations: list[dist.P2POp]) -> None:
    """As a batch, it takes the communicator of all ranks. NCCL would make one for each pair."""
    for work in dist.batch_isend_irecv(operations):
        work.wait()
