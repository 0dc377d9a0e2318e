"""The life of one rank: connect to the others, do the work, and end.

A rank that fails would leave the others waiting in a collective. So every failure, in any thread,
is reported once and ends all of the ranks.
"""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from nemo_like import heartbeat
from nemo_like.collectives import on_any_rank
from nemo_like.errors import RunError
from nemo_like.runtime import console, signals, train_log, watchdog
from nemo_like.runtime.devices import check_own_gpus
from nemo_like.runtime.hardware import claim_share
from nemo_like.runtime.network import choose_gloo_interface
from nemo_like.runtime.world import SWEEP_JOB, World, set_meeting_point


@dataclass(frozen=True)
class Work:
    """What every rank does."""

    function: Callable[[torch.device], None]
    device_type: str
    timeout_s: float
    reaches_other_hosts: bool = False  # Even local ranks then need NCCL on the network.


_on_abort: list[Callable[[], None]] = []
_fail: Callable[[RunError], None]
_store: dist.Store


def on_abort(action: Callable[[], None]) -> None:
    """Run `action`, maybe from another thread, if this rank is ended before its work is."""
    _on_abort.append(action)


def abort(status: int) -> NoReturn:
    """Exit without Python's shutdown, which would wait on collectives that can never finish."""
    for action in (*reversed(_on_abort), sys.stdout.flush, sys.stderr.flush, train_log.flush):
        with suppress(Exception):
            action()
    os._exit(status)


@contextmanager
def ending_run_on_failure() -> Iterator[None]:
    """For any thread of a rank: an error in the block is reported, and ends all ranks."""
    try:
        yield
    except RunError as error:
        _fail(error)
    except KeyboardInterrupt:
        abort(130)
    except BaseException:
        rank = f"rank {dist.get_rank()}" if dist.is_initialized() else "A rank"
        _fail(RunError(f"{rank} failed.\n{traceback.format_exc().rstrip()}"))


def all_ranks_failed_at(step: int | None, wait_s: float) -> bool:
    """Whether every rank has failed at this step, in which case they can still save together.

    A failing rank calls this once. With None it tells the others that it cannot take part.
    They meet in the store, because a rank that has not failed may be inside a collective.
    """
    keys = [f"failed/{rank}" for rank in range(dist.get_world_size())]
    deadline = time.monotonic() + wait_s
    with suppress(RuntimeError):  # The store may have gone with its rank.
        _store.set(keys[dist.get_rank()], str(step))
        while step is not None and time.monotonic() < deadline:
            if _store.check(keys):
                return set(_store.multi_get(keys)) == {str(step).encode()}
            time.sleep(0.05)
    return False


def work_in_group(
    work: Work, world: World, store: dist.Store, fail: Callable[[RunError], None]
) -> None:
    """`fail` reports an error and does not return. Any thread may call it."""
    global _fail, _store
    _fail = fail
    _store = store
    # The libraries' objects last as long as the rank. Each full collection would otherwise pause to
    # visit them all, while the other ranks wait.
    gc.freeze()
    with ending_run_on_failure():
        console.configure(speaks=world.rank == 0)
        device = claim_share(work.device_type, world.local_rank, world.local_size)
        _connect(work, world, store)
        with watchdog.watching(store, work.timeout_s, world.rank, fail):
            if device.type == "cuda":
                check_own_gpus()
            work.function(device)
        _on_abort.clear()


def _connect(work: Work, world: World, store: dist.Store) -> None:
    try:
        choose_gloo_interface(store, world)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if work.device_type == "cuda" else "gloo",
            store=store,
            rank=world.rank,
            world_size=world.size,
            timeout=timedelta(seconds=work.timeout_s + 60),
        )
    except (RuntimeError, OSError) as error:
        raise RunError(
            f"Rank {world.rank} could not connect to the others ({error}). Set GLOO_SOCKET_IFNAME "
            "and NCCL_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from None
    assert dist.group.WORLD
    dist.group.WORLD.set_timeout(heartbeat.GROUP_TIMEOUT)


def join(work: Work, world: World) -> None:
    """Be one of the ranks that torchrun or srun started. They end the rest when one exits."""
    set_meeting_point()
    try:
        store, _, _ = next(dist.rendezvous("env://", world.rank, world.size))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"The ranks could not meet at MASTER_ADDR:MASTER_PORT: {error}") from None
    # torchrun keeps its store when it restarts the ranks, and for all the jobs of a sweep.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    job = os.environ.get(SWEEP_JOB)
    store = dist.PrefixStore(f"attempt{attempt}-job{job}", store)
    signals.note_stops()

    def fail(error: RunError) -> None:
        is_first = True
        with suppress(RuntimeError):  # The store may have gone with its rank.
            is_first = store.add("failures", 1) == 1
        if is_first:  # Later failures only echo the first one's broken connections.
            console.print_error(error)
        abort(error.exit_status)

    work_in_group(work, world, store, fail)
    if on_any_rank(heartbeat.stop_requested())[0]:
        heartbeat.request_stop()  # So that a sweep ends on all ranks or on none.
    dist.destroy_process_group()
    if job and world.rank and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        _wait_until_gone(store, work.timeout_s)


def _wait_until_gone(store: dist.Store, timeout_s: float) -> None:
    """The store ends with rank 0. Until then the next job would find it at the same address."""
    deadline = time.monotonic() + timeout_s
    with suppress(RuntimeError):
        while time.monotonic() < deadline:
            store.check(["failures"])
            time.sleep(0.05)
