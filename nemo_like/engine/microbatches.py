"""The data module: from a global batch to finished microbatches on the device.

Packing, padding, positions, targets and CP sharding all happen here, for training, logprobs and
validation alike. The forward step only consumes the result.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.broadcast import NEEDS, StageRole, broadcast_microbatch
from nemo_like.engine.layers.attention import PackedVisibility
from nemo_like.engine.layers.kernels import Spans
from nemo_like.engine.packing import PackLayout
from nemo_like.engine.topology import Topology
from nemo_like.engine.transfer import to_device
from nemo_like.planning.bundles import Bundle
from nemo_like.planning.packing import Packing
from nemo_like.sample import Sample

StragglerTimer = Callable[[], AbstractContextManager[object]]
_LAYOUT_FIELDS = ("cu_seqlens", "cu_seqlens_padded", "parents")


@dataclass(frozen=True)
class GlobalBatch:
    samples: Sequence[Sample]
    lengths: list[int]
    prefixes: list[int]  # The tokens that a sample shares with the others of its bundle.
    target_counts: list[int]
    target_offsets: list[int]
    loss_inputs: Mapping[str, Tensor]  # One value a target.
    global_valid_seqs: int  # Samples with at least one target.
    global_valid_toks: int  # Targets.


@dataclass(frozen=True)
class ProcessedInputs:
    """What a stage's forward pass takes. Token tensors hold this CP rank's share."""

    input_ids: Tensor | None  # First stage only.
    position_ids: Tensor
    visibility: PackedVisibility
    padding: Tensor


@dataclass(frozen=True)
class ProcessedTargets:
    # The targets whose position lies on this CP rank:
    rows: Tensor  # The local token that predicts it.
    tokens: Tensor
    slots: Tensor  # Its place among the microbatch's targets.
    # All targets of the microbatch:
    ids: Tensor  # Its place among the global batch's targets.
    sample_ids: Tensor
    loss_inputs: dict[str, Tensor]


@dataclass(frozen=True)
class ProcessedMicrobatch:
    inputs: ProcessedInputs
    targets: ProcessedTargets | None  # Last stage only.


class Prefetcher(Iterator[ProcessedMicrobatch]):
    """Builds and copies the next microbatch early, when told that the device has work queued."""

    def __init__(self, microbatches: Iterator[ProcessedMicrobatch]) -> None:
        self._microbatches = microbatches
        self._ready: ProcessedMicrobatch | None = None

    def prefetch(self) -> None:
        self._ready = self._ready or next(self._microbatches, None)

    def __next__(self) -> ProcessedMicrobatch:
        ready, self._ready = self._ready, None
        return ready or next(self._microbatches)


def process_global_batch(
    samples: Sequence[Sample], loss_inputs: Mapping[str, Tensor] | None = None
) -> GlobalBatch:
    counts = [len(sample.target_positions) for sample in samples]
    offsets = [0, *accumulate(counts)]
    for name, values in (loss_inputs or {}).items():
        if values.shape != (offsets[-1],):
            raise ValueError(f"{name} has shape {values.shape} for {offsets[-1]} targets")
    return GlobalBatch(
        samples=samples,
        lengths=[len(sample) for sample in samples],
        prefixes=[sample.prefix for sample in samples],
        target_counts=counts,
        target_offsets=offsets,
        loss_inputs=loss_inputs or {},
        global_valid_seqs=sum(count > 0 for count in counts),
        global_valid_toks=offsets[-1],
    )


def get_microbatch_iterator(
    batch: GlobalBatch,
    microbatches: Sequence[Sequence[Bundle]],
    packing: Packing,
    role: StageRole,
    topology: Topology,
    straggler_timer: StragglerTimer = nullcontext,
) -> tuple[Prefetcher, int, int, int]:
    """The iterator, and the schedule's microbatch count, microbatch size and padded length.

    Size and length are the largest. Stages exchange each microbatch in its own shape.
    """
    slots = [padded_lengths(batch, bundles, packing) for bundles in microbatches]
    size = max(map(len, slots)) if packing.padded else 1
    length = max(map(max if packing.padded else sum, slots))
    iterator = make_processed_microbatch_iterator(
        batch, microbatches, packing, role, topology, straggler_timer
    )
    return Prefetcher(iterator), len(microbatches), size, length


def padded_lengths(batch: GlobalBatch, bundles: Sequence[Bundle], packing: Packing) -> list[int]:
    """The room that each sequence of a microbatch takes, before the CP split."""
    return np.diff(_Segments(batch, bundles, packing).layout.cu_seqlens_padded).tolist()


def make_processed_microbatch_iterator(
    batch: GlobalBatch,
    microbatches: Iterable[Sequence[Bundle]],
    packing: Packing,
    role: StageRole,
    topology: Topology,
    straggler_timer: StragglerTimer = nullcontext,
) -> Iterator[ProcessedMicrobatch]:
    for bundles in microbatches:
        yield process_microbatch(batch, bundles, packing, role, topology, straggler_timer)


def process_microbatch(
    batch: GlobalBatch,
    bundles: Sequence[Bundle],
    packing: Packing,
    role: StageRole,
    topology: Topology,
    straggler_timer: StragglerTimer = nullcontext,
) -> ProcessedMicrobatch:
    with straggler_timer():
        built = None
        if topology.tp.rank() == 0:
            built = build_fields(batch, bundles, packing, topology.cp.size(), topology.cp.rank())
        fields = broadcast_microbatch(built, role, topology.tp)
        layout = PackLayout(*(fields[name].tolist() for name in _LAYOUT_FIELDS))

        def on_device(name: str) -> Tensor:
            dtype = torch.float32 if fields[name].is_floating_point() else torch.int64
            return to_device(fields[name].to(dtype), topology.device)

        inputs = ProcessedInputs(
            input_ids=on_device("input_ids") if role.first else None,
            position_ids=on_device("position_ids"),
            visibility=_visibility(layout, topology),
            padding=_padding(layout, topology),
        )
        if not role.last:
            return ProcessedMicrobatch(inputs, None)
        values = on_device("loss_inputs").view(len(batch.loss_inputs), len(fields["target_ids"]))
        targets = ProcessedTargets(
            rows=on_device("target_rows"),
            tokens=on_device("target_tokens"),
            slots=on_device("target_slots"),
            ids=on_device("target_ids"),
            sample_ids=on_device("sample_ids"),
            loss_inputs=dict(zip(batch.loss_inputs, values, strict=True)),
        )
        return ProcessedMicrobatch(inputs, targets)


def build_fields(
    batch: GlobalBatch, bundles: Sequence[Bundle], packing: Packing, cp: int, cp_rank: int
) -> dict[str, Tensor]:
    """Everything in the broadcast's table, for one CP rank."""
    segments = _Segments(batch, bundles, packing)
    layout, members = segments.layout, [member for bundle in bundles for member in bundle]
    samples = [batch.samples[member] for member in members]
    local = layout.shard_index(cp, cp_rank)

    # Targets shift within each sample, before the pack and the CP split can separate neighbours.
    positions = [sample.target_positions for sample in samples]
    tokens = _joined(sample.labels[at + 1] for sample, at in zip(samples, positions, strict=True))
    rows = _joined(map(segments.rows, members, positions))
    owners, local_rows = np.divmod(layout.gather_index(cp)[rows], len(local))
    slots = np.flatnonzero(owners == cp_rank)
    ids = _joined(np.arange(*batch.target_offsets[member : member + 2]) for member in members)

    arrays = {
        **{name: getattr(layout, name) for name in _LAYOUT_FIELDS},
        "position_ids": layout.pack(segments.positions)[local],
        "input_ids": layout.pack(segments.input_ids)[local],
        "target_rows": local_rows[slots],
        "target_tokens": tokens[slots],
        "target_slots": slots,
        "target_ids": ids,
        "sample_ids": np.repeat(members, [len(at) for at in positions]),
        "loss_inputs": _joined(values.numpy()[ids] for values in batch.loss_inputs.values()),
    }
    return {name: torch.tensor(array, dtype=NEEDS[name][1]) for name, array in arrays.items()}


def _joined(arrays: Iterable[NDArray]) -> NDArray:
    return np.concatenate(list(arrays) or [np.empty(0, dtype=np.int64)])


class _Segments:
    """A microbatch's sequences: whole samples, or a shared prompt and then its completions."""

    def __init__(self, batch: GlobalBatch, bundles: Sequence[Bundle], packing: Packing) -> None:
        self.input_ids: list[NDArray] = []
        self.positions: list[NDArray] = []
        self._own: dict[int, int] = {}
        parents: list[int] = []

        def add(sample: Sample, start: int, stop: int, parent: int) -> int:
            self.input_ids.append(sample.input_ids[start:stop])
            self.positions.append(np.arange(start, stop))
            parents.append(parent)
            return len(parents) - 1

        for bundle in bundles:
            first = batch.samples[bundle[0]]
            prefix = batch.prefixes[bundle[0]] if len(bundle) > 1 else 0
            parent = add(first, 0, prefix, -1) if prefix else -1
            for member in bundle:
                self._own[member] = add(
                    batch.samples[member], prefix, batch.lengths[member], parent
                )
        lengths = [len(positions) for positions in self.positions]
        # An empty microbatch is all padding, and still joins every collective.
        slots = packing.slots(lengths) if lengths else [packing.multiple]
        self.layout = PackLayout.of(lengths or [0], slots, parents)

    def rows(self, member: int, positions: NDArray) -> NDArray:
        """Where these positions of a sample lie in the buffer."""
        own, starts = self._own[member], self.layout.cu_seqlens_padded
        prefix, parent_start = self.positions[own][0], starts[self.layout.parents[own]]
        return positions + np.where(positions < prefix, parent_start, starts[own] - prefix)


def _padding(layout: PackLayout, topology: Topology) -> Tensor:
    mask = layout.pack([np.zeros(length) for length in layout.lengths], fill=1).astype(bool)
    local = layout.shard_index(topology.cp.size(), topology.cp.rank())
    return to_device(torch.from_numpy(mask[local]), topology.device)


def _visibility(layout: PackLayout, topology: Topology) -> PackedVisibility:
    """Padding follows its sample's tokens, so the causal mask alone hides it from them."""
    starts, device, cp = layout.cu_seqlens_padded, topology.device, topology.cp
    prefixes, lengths = {-1: range(0)}, layout.lengths
    parents = sorted(set(layout.parents) - {-1})
    if cp.size() == 1:
        for parent in parents:
            prefixes[parent] = range(starts[parent], starts[parent] + lengths[parent])
        seen = [prefixes[parent] for parent in layout.parents]
        return PackedVisibility(Spans(starts, starts, device, seen))
    runs = layout.runs(cp.size(), cp.rank())
    keys = [np.arange(starts[sequence], stop) for sequence, _, stop in runs]
    key_starts = [0, *accumulate(map(len, keys))]
    end = key_starts[-1]
    for parent in parents:  # One copy of each shared prompt follows the runs' own keys.
        keys.append(starts[parent] + np.arange(lengths[parent]))
        prefixes[parent] = range(end, end + lengths[parent])
        end += lengths[parent]
    spans = Spans(
        queries=[0, *accumulate(stop - start for _, start, stop in runs)],
        keys=key_starts,
        device=device,
        prefixes=[prefixes[layout.parents[sequence]] for sequence, _, _ in runs],
    )
    key_index = torch.from_numpy(layout.gather_index(cp.size())[np.concatenate(keys)])
    return PackedVisibility(spans, to_device(key_index, device), cp)
