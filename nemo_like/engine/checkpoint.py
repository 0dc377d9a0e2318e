"""Master weights and Adam moments in megatron-core's distributed (torch_dist) format.

Keys are "weight/NAME", "exp_avg/NAME" and "exp_avg_sq/NAME", with Hugging Face's names and shapes.
Each rank writes and reads only the rectangles that it holds, so any layout can load any other's.
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreLoadPlanner,
    MCoreSavePlanner,
    mcore_to_pyt_state_dict,
)

from nemo_like.engine.optimizer import MOMENTS, ShardedOptimizer

_Shards = dict[str, list[ShardedTensor]]


class _SaveInProcess(SaveShardedStrategy):
    """Megatron's own writer starts helper processes, which outlive a killed rank."""

    def __init__(self) -> None:
        super().__init__("torch_dist", 1)

    @property
    def can_handle_sharded_objects(self) -> bool:
        return True

    def save(self, sharded_state_dict: _Shards, checkpoint_dir: Path) -> None:
        dcp.save(
            mcore_to_pyt_state_dict(sharded_state_dict),
            storage_writer=dcp.FileSystemWriter(checkpoint_dir),
            planner=MCoreSavePlanner(flatten_state_dict=False),
        )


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


def save_state(optimizer: ShardedOptimizer, folder: Path) -> None:
    # Megatron's check knows only regular grids. torch's planner checks that the pieces tile.
    dist_checkpointing.save(
        _shards(optimizer, with_copies=False),
        str(folder),
        _SaveInProcess(),
        validate_access_integrity=False,
    )


def load_state(optimizer: ShardedOptimizer, folder: Path, updates: int) -> None:
    dcp.load(
        mcore_to_pyt_state_dict(_shards(optimizer, with_copies=True), is_loading=True),
        storage_reader=dcp.FileSystemReader(folder),
        planner=MCoreLoadPlanner(),
    )
    optimizer.restored(updates)


def read_weights(folder: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
    """Some whole fp32 weights, in one process."""
    tensors = {f"weight/{name}": torch.empty(shape) for name, shape in shapes.items()}
    dcp.load(tensors, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    return dict(zip(shapes, tensors.values(), strict=True))
