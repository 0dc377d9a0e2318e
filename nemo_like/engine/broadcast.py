"""The stage-aware broadcast: TP rank 0 builds a microbatch, and its TP group gets what it needs.

Only the first stage needs the tokens and only the last needs the targets, but every stage needs the
packing metadata. Keeping that rule in one table is what stops a middle stage from going without.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# What each (virtual) stage needs. Sender and receivers both read this, so they cannot disagree.
NEEDS = {
    "cu_seqlens": ("every", torch.int32),
    "cu_seqlens_padded": ("every", torch.int32),
    "parents": ("every", torch.int32),
    "position_ids": ("every", torch.int32),
    "routing": ("every", torch.int32),
    "input_ids": ("first", torch.int32),
    "target_rows": ("last", torch.int32),
    "target_tokens": ("last", torch.int32),
    "target_indices": ("last", torch.int32),
    "sample_of_target": ("last", torch.int32),
    "samples": ("last", torch.int32),
    "loss_inputs": ("last", torch.float32),
}


@dataclass(frozen=True)
class StageRole:
    first: bool
    last: bool
    routing_columns: range = range(0)  # Those of a sample's routing that are to be replayed here.

    def needs(self) -> list[str]:
        wanted = {"every": True, "first": self.first, "last": self.last}
        return [name for name, (stage, _) in NEEDS.items() if wanted[stage]]


def broadcast_microbatch(
    fields: dict[str, Tensor] | None, role: StageRole, tp: dist.ProcessGroup
) -> dict[str, Tensor]:
    """Two collectives: the sizes, then one buffer. Only TP rank 0 passes `fields`.

    The tensors are flat and on the host, where reading lengths does not wait for the GPU.
    """
    names = role.needs()
    if fields is None:
        sizes = torch.empty(len(names), dtype=torch.int64)
        dist.broadcast(sizes, group=tp, group_src=0)
        buffer = torch.empty(int(sizes.sum()), dtype=torch.int32)
    elif tp.size() == 1:
        return {name: fields[name] for name in names}
    else:
        sizes = torch.tensor([len(fields[name]) for name in names])
        dist.broadcast(sizes, group=tp, group_src=0)
        buffer = torch.cat([fields[name].view(torch.int32) for name in names])
    dist.broadcast(buffer, group=tp, group_src=0)
    parts = zip(names, buffer.split(sizes.tolist()), strict=True)
    return {name: part.view(NEEDS[name][1]) for name, part in parts}
