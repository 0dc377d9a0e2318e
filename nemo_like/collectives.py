"""Small exchanges among all ranks, on the host.

They let code that knows nothing of the layout agree on a value. Outside a process group there is
one rank, so the same code runs in a plain process too.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


_group: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


@contextmanager
def within(group: dist.ProcessGroup) -> Iterator[None]:
    """This thread's exchanges use another group of all ranks, apart from other threads'."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def current_group() -> dist.ProcessGroup | None:
    return _group.get()


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def go_on_alone() -> None:
    """From now on this process is the only rank. It is for one whose job is about to end.

    The old groups stay connected, so that the other ranks keep waiting and do not fail in turn.
    """
    alone = dist.new_group([own_rank()], backend="gloo", use_local_synchronization=True)
    dist.GroupMember.WORLD = alone


def from_all_ranks(value: T) -> list[T]:
    values = [value] * rank_count()
    if len(values) > 1:
        dist.all_gather_object(values, value, current_group())
    return values


def gather_on_rank_0(value: T) -> list[T]:
    """Every rank's value on rank 0, and an empty list on the others."""
    if rank_count() == 1:
        return [value]
    values = [value] * rank_count() if own_rank() == 0 else None
    dist.gather_object(value, values, dst=0, group=current_group())
    return values or []


def send_object(value: object, rank: int) -> None:
    dist.send_object_list([value], rank, current_group())


def receive_object(rank: int) -> Any:
    values = [None]
    dist.recv_object_list(values, rank, current_group())
    return values[0]


def on_any_rank(*conditions: bool) -> list[bool]:
    flags = torch.tensor(conditions, dtype=torch.int32)
    if rank_count() > 1:
        dist.all_reduce(flags, group=current_group())
    return flags.bool().tolist()


def is_same_on_all_ranks(data: bytes) -> bool:
    """Only a checksum travels, so the cost does not grow with the data."""
    checksum = zlib.crc32(data)
    extremes = torch.tensor([checksum, -checksum])
    if rank_count() > 1:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=current_group())
    return extremes.tolist() == [checksum, -checksum]


def wait_for_all() -> None:
    on_any_rank(False)
