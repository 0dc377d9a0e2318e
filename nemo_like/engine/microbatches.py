"""From a global batch to finished microbatches on the device: the engine's data module.

Packing, padding, positions, targets and CP sharding all happen here, for training, logprobs and
validation alike. The forward step only consumes the result.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.engine.broadcast import NEEDS, StageRole, broadcast_microbatch
from nemo_like.engine.layers.attention.pattern import PackedAttentionPattern
from nemo_like.engine.layers.attention.sequences import PackedSequences
from nemo_like.engine.layers.mixing import SampleRows, WholeSamples
from nemo_like.engine.packing import PackLayout
from nemo_like.engine.topology import Topology
from nemo_like.engine.transfer import to_device
from nemo_like.planning.bundles import Bundle
from nemo_like.planning.packing import Packing
from nemo_like.sample import OWN_CHOICE, Sample, Trajectory

StragglerTimer = Callable[[], AbstractContextManager[object]]
_LAYOUT_FIELDS = ("cu_seqlens", "cu_seqlens_padded", "parents")


@dataclass(frozen=True)
class GlobalBatch:
    """A rank knows the size of every sample, and has the tokens of those that it needs."""

    samples: Mapping[int, Sample]  # By their numbers in the batch.
    lengths: list[int]
    prefixes: list[int]  # The tokens that a sample shares with the others of its bundle.
    target_counts: list[int]
    global_valid_seqs: int  # Samples with at least one target.
    global_valid_toks: int  # Targets.
    # On the last stage, by name and then by sample: one value for each target.
    loss_inputs: Mapping[str, Mapping[int, NDArray[np.float32]]] = field(default_factory=dict)


@dataclass(frozen=True)
class ProcessedInputs:
    """What a stage's forward pass takes. Token tensors hold this CP rank's share."""

    input_ids: Tensor | None  # First stage only.
    position_ids: Tensor
    attention_pattern: PackedAttentionPattern
    padding: Tensor
    routing: Tensor | None  # [tokens, columns], if any of the samples has one to replay.


@dataclass(frozen=True)
class ProcessedTargets:
    # The targets whose position lies on this CP rank:
    rows: Tensor  # The local token that predicts it.
    tokens: Tensor
    target_indices: Tensor  # Its place among the microbatch's targets.
    # All targets of the microbatch:
    sample_of_target: Tensor  # A position in `samples`.
    loss_inputs: dict[str, Tensor]

    samples: Tensor  # The number that each of the microbatch's samples has in the batch.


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


def process_global_batch(samples: Sequence[Sample | Trajectory]) -> GlobalBatch:
    """The trajectories' tokens are not in it yet. `engine/delivery.py` brings them."""
    counts = [sample.target_count for sample in samples]
    return GlobalBatch(
        samples={number: item for number, item in enumerate(samples) if isinstance(item, Sample)},
        lengths=[len(sample) for sample in samples],
        prefixes=[0] * len(samples),
        target_counts=counts,
        global_valid_seqs=len(counts) - counts.count(0),
        global_valid_toks=sum(counts),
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
    by_microbatch = [padded_lengths(batch, bundles, packing) for bundles in microbatches]
    if packing.padded:
        size, length = max(map(len, by_microbatch)), max(map(max, by_microbatch))
    else:
        size, length = 1, max(map(sum, by_microbatch))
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
            cp = topology.cp
            built = build_fields(
                batch, bundles, packing, cp.size(), cp.rank(), role.routing_columns
            )
        fields = broadcast_microbatch(built, role, topology.tp)
        layout = PackLayout(*(fields[name].tolist() for name in _LAYOUT_FIELDS))

        def on_device(name: str) -> Tensor:
            dtype = torch.float32 if fields[name].is_floating_point() else torch.int64
            return to_device(fields[name].to(dtype), topology.device)

        routing = None
        if len(fields["routing"]):
            routing = on_device("routing").view(-1, len(role.routing_columns))
        inputs = ProcessedInputs(
            input_ids=on_device("input_ids") if role.first else None,
            position_ids=on_device("position_ids"),
            attention_pattern=_attention_pattern(layout, topology),
            padding=_padding(layout, topology),
            routing=routing,
        )
        if not role.last:
            return ProcessedMicrobatch(inputs, None)
        target_count = len(fields["sample_of_target"])
        values = on_device("loss_inputs").view(len(batch.loss_inputs), target_count)
        targets = ProcessedTargets(
            rows=on_device("target_rows"),
            tokens=on_device("target_tokens"),
            target_indices=on_device("target_indices"),
            sample_of_target=on_device("sample_of_target"),
            samples=on_device("samples"),
            loss_inputs=dict(zip(batch.loss_inputs, values, strict=True)),
        )
        return ProcessedMicrobatch(inputs, targets)


def build_fields(
    batch: GlobalBatch,
    bundles: Sequence[Bundle],
    packing: Packing,
    cp: int,
    cp_rank: int,
    routing_columns: range = range(0),
) -> dict[str, Tensor]:
    """Everything in the broadcast's table, for one CP rank."""
    segments = _Segments(batch, bundles, packing)
    layout = segments.layout
    members = [member for bundle in bundles for member in bundle]
    local = layout.shard_index(cp, cp_rank)

    # Targets shift within each sample, before the pack and the CP split can separate neighbours.
    target_tokens, target_rows = [], []
    for member, buffer_rows in zip(members, layout.rows_of_samples(), strict=False):
        sample = batch.samples[member]
        positions = sample.target_positions
        target_tokens.append(sample.labels[positions + 1])
        target_rows.append(buffer_rows[positions])
    cp_ranks, local_rows = np.divmod(layout.gather_index(cp)[_joined(target_rows)], len(local))
    own_targets = np.flatnonzero(cp_ranks == cp_rank)

    loss_inputs = []
    for by_sample in batch.loss_inputs.values():
        loss_inputs += [by_sample[member] for member in members]
    arrays = {
        **{name: getattr(layout, name) for name in _LAYOUT_FIELDS},
        "position_ids": layout.pack(segments.positions)[local],
        "routing": _packed_routing(segments, routing_columns, local),
        "input_ids": layout.pack(segments.input_ids)[local],
        "target_rows": local_rows[own_targets],
        "target_tokens": _joined(target_tokens)[own_targets],
        "target_indices": own_targets,
        "sample_of_target": np.repeat(range(len(members)), list(map(len, target_tokens))),
        "samples": members,
        "loss_inputs": _joined(loss_inputs),
    }
    return {name: torch.tensor(array, dtype=NEEDS[name][1]) for name, array in arrays.items()}


def _packed_routing(segments: "_Segments", columns: range, local_rows: NDArray) -> NDArray:
    """It is flat, and empty if there is nothing to replay."""
    if not columns or all(routing is None for routing in segments.routings):
        return _joined([])
    starts = segments.layout.cu_seqlens_padded
    buffer = np.full((starts[-1], len(columns)), OWN_CHOICE, np.int16)
    for start, routing in zip(starts, segments.routings, strict=False):
        if routing is not None:
            buffer[start : start + len(routing)] = routing[:, columns.start : columns.stop]
    return buffer[local_rows].ravel()


def _joined(arrays: list[NDArray]) -> NDArray:
    return np.concatenate(arrays or [np.empty(0, dtype=np.int64)])


class _Segments:
    """A microbatch's sequences: whole samples, or a shared prefix and then each sample's rest."""

    def __init__(self, batch: GlobalBatch, bundles: Sequence[Bundle], packing: Packing) -> None:
        self.input_ids: list[NDArray] = []
        self.positions: list[NDArray] = []
        self.routings: list[NDArray | None] = []
        parents: list[int] = []

        def add(sample: Sample, start: int, stop: int, parent: int) -> int:
            self.input_ids.append(sample.input_ids[start:stop])
            self.positions.append(np.arange(start, stop))
            self.routings.append(None if sample.routing is None else sample.routing[start:stop])
            parents.append(parent)
            return len(parents) - 1

        for bundle in bundles:
            prefix, parent = 0, -1
            if len(bundle) > 1 and batch.prefixes[bundle[0]]:
                prefix = batch.prefixes[bundle[0]]
                parent = add(batch.samples[bundle[0]], 0, prefix, -1)
            for member in bundle:
                add(batch.samples[member], prefix, batch.lengths[member], parent)
        lengths = [len(positions) for positions in self.positions]
        if lengths:
            self.layout = PackLayout.of(lengths, packing.padded_lengths(lengths), parents)
        else:  # An empty microbatch is all padding, and still joins every collective.
            self.layout = PackLayout.of([0], [packing.multiple])


def _padding(layout: PackLayout, topology: Topology) -> Tensor:
    mask = layout.pack([np.zeros(length) for length in layout.lengths], fill=1).astype(bool)
    local = layout.shard_index(topology.cp.size(), topology.cp.rank())
    return to_device(torch.from_numpy(mask[local]), topology.device)


def _attention_pattern(layout: PackLayout, topology: Topology) -> PackedAttentionPattern:
    """Padding follows its sample's tokens, so the causal mask alone hides it from them."""
    if topology.cp.size() > 1:
        return _attention_pattern_under_cp(layout, topology)
    starts, lengths = layout.cu_seqlens_padded, layout.lengths
    prefixes = []  # For each sequence, the keys of the shared prefix that it also sees.
    for parent in layout.parents:
        if parent < 0:
            prefixes.append(range(0))
        else:
            prefixes.append(range(starts[parent], starts[parent] + lengths[parent]))
    sequences = PackedSequences(starts, starts, topology.device, prefixes)
    return PackedAttentionPattern(sequences, _whole_samples(layout, topology))


def _attention_pattern_under_cp(layout: PackLayout, topology: Topology) -> PackedAttentionPattern:
    """Each run of this rank's queries sees its sequence's keys, up to the end of that run.

    The keys of all CP ranks are gathered, and `key_index` then picks out those of each run.
    """
    starts, lengths, cp = layout.cu_seqlens_padded, layout.lengths, topology.cp
    runs = layout.runs(cp.size(), cp.rank())
    key_rows = []
    query_offsets, key_offsets = [0], [0]
    for sequence, start, stop in runs:
        key_rows.append(np.arange(starts[sequence], stop))
        query_offsets.append(query_offsets[-1] + stop - start)
        key_offsets.append(key_offsets[-1] + len(key_rows[-1]))

    # One copy of each shared prefix follows the runs' own keys.
    prefix_keys = {-1: range(0)}
    end = key_offsets[-1]
    for parent in sorted(set(layout.parents) - {-1}):
        key_rows.append(starts[parent] + np.arange(lengths[parent]))
        prefix_keys[parent] = range(end, end + lengths[parent])
        end += lengths[parent]
    prefixes = [prefix_keys[layout.parents[sequence]] for sequence, _, _ in runs]

    sequences = PackedSequences(query_offsets, key_offsets, topology.device, prefixes)
    key_index = torch.from_numpy(layout.gather_index(cp.size())[np.concatenate(key_rows)])
    samples = _whole_samples(layout, topology)
    return PackedAttentionPattern(sequences, samples, to_device(key_index, topology.device), cp)


def _whole_samples(layout: PackLayout, topology: Topology) -> WholeSamples:
    cp = topology.cp
    return WholeSamples(partial(sample_rows, layout, cp.size(), cp.rank()), cp, topology.device)


def sample_rows(layout: PackLayout, cp: int, cp_rank: int) -> SampleRows:
    gathered = layout.gather_index(cp)
    share = len(gathered) // cp
    by_sample = [gathered[rows] for rows in layout.rows_of_samples()]
    return SampleRows(by_sample, slice(cp_rank * share, (cp_rank + 1) * share), len(gathered))
