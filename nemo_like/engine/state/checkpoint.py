"""Master weights and Adam moments in megatron-core's distributed (torch_dist) format.

Keys are "weight/NAME", "exp_avg/NAME" and "exp_avg_sq/NAME", with Hugging Face's names and shapes.
Each rank writes and reads only the rectangles that it holds, so any layout can load any other's.
"""

import io
import os
import zlib
from collections.abc import Hashable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.strategies.common import TorchCommonSaveStrategy
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreLoadPlanner,
    MCoreSavePlanner,
    mcore_to_pyt_state_dict,
)
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from nemo_like.collectives import current_group, own_rank
from nemo_like.engine.state.optimizer import MOMENTS, ShardedOptimizer
from nemo_like.engine.state.safe_reader import SafeReader
from nemo_like.engine.state.snapshot import Snapshot

_Shards = dict[str, list[ShardedTensor]]


class _StreamingWriter(dcp.FileSystemWriter):
    """Holds one piece at a time, and takes the checksum on the way.

    torch's own writer keeps every piece until its file is closed, and megatron's starts helper
    processes, which outlive a killed rank.
    """

    def __init__(self, folder: Path, snapshot: Snapshot) -> None:
        super().__init__(folder)
        self._folder, self._snapshot = folder, snapshot
        self.checksums: dict[str, int] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        name, checksum, results = f"__{own_rank()}_0.distcp", 0, []
        with (self._folder / name).open("wb") as file:
            for item in plan.items:
                record = io.BytesIO()
                torch.save(self._snapshot.take((item.index.fqn, item.index.offset)), record)
                place = _StorageInfo(name, file.tell(), record.tell())
                results.append(WriteResult(item.index, place.length, place))
                checksum = zlib.crc32(record.getbuffer(), checksum)
                file.write(record.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        self.checksums[name] = checksum
        written: Future[list[WriteResult]] = Future()
        written.set_result(results)
        return written


def _shards(optimizer: ShardedOptimizer, *, with_copies: bool) -> _Shards:
    shards: _Shards = {}
    for kind in ("weight", *MOMENTS):
        for piece, is_copy in optimizer.pieces(kind):
            if with_copies or not is_copy:
                key, data = f"{kind}/{piece.name}", piece.data
                shard = ShardedTensor(
                    key, data, data.dtype, tuple(data.shape), piece.shape, piece.offset, None
                )
                shards.setdefault(key, []).append(shard)
    return shards


class PendingSave:
    """The optimizer's state as it is now, to be written while training goes on.

    The next update waits until no more than `buffer_bytes` are unwritten, and sets those aside.
    """

    def __init__(self, optimizer: ShardedOptimizer, buffer_bytes: float) -> None:
        self._shards = _shards(optimizer, with_copies=False)
        tensors: dict[Hashable, torch.Tensor] = {}
        for key, shards in self._shards.items():
            tensors |= {(key, shard.global_offset): shard.data for shard in shards}
        self._snapshot = optimizer.snapshot = Snapshot(tensors, buffer_bytes)

    def write(self, folder: Path) -> dict[str, int]:
        """All ranks call this, from any thread. Returns the CRC-32 of this rank's tensor file."""
        writer = _StreamingWriter(folder, self._snapshot)
        # torch's planner checks that the ranks' pieces tile each tensor.
        dcp.save(
            mcore_to_pyt_state_dict(self._shards),
            storage_writer=writer,
            planner=MCoreSavePlanner(flatten_state_dict=False),
            process_group=current_group(),
        )
        if own_rank() == 0:  # By these two files megatron knows its format.
            TorchCommonSaveStrategy("torch", 1).save_common({}, folder)
            save_config(CheckpointingConfig("torch_dist", 1), str(folder))
        return writer.checksums


def load_state(optimizer: ShardedOptimizer, folder: Path, updates: int) -> None:
    dcp.load(
        mcore_to_pyt_state_dict(_shards(optimizer, with_copies=True), is_loading=True),
        storage_reader=SafeReader(folder),
        planner=MCoreLoadPlanner(),
    )
    optimizer.restored(updates)


def read_weights(folder: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Some whole fp32 weights, in one process."""
    tensors = {f"weight/{name}": torch.empty(shape) for name, shape in shapes.items()}
    dcp.load(tensors, storage_reader=SafeReader(folder), no_dist=True)
    return dict(zip(shapes, tensors.values(), strict=True))
