"""Small exchanges among all ranks, on the host. Outside a process group there is one rank."""

from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_all_ranks(value: T) -> list[T]:
    values = [value] * rank_count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_any_rank(*conditions: bool) -> list[bool]:
    flags = torch.tensor(conditions, dtype=torch.int32)
    if rank_count() > 1:
        dist.all_reduce(flags)
    return flags.bool().tolist()


def wait_for_all() -> None:
    on_any_rank(False)
