"""Starting local ranks and watching over them.

This is what lets a plain `python train.py` use several GPUs without torchrun. The launcher passes
signals on, reports the first failure of any rank, and leaves no process behind.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from rich.console import Console

from nemo_like import heartbeat
from nemo_like.errors import RunError
from nemo_like.lifeline import Lifeline, exit_with_parent
from nemo_like.runtime import console, signals, train_log
from nemo_like.runtime.network import allow_many_sockets
from nemo_like.runtime.rank import Work, abort, join, work_in_group
from nemo_like.runtime.world import World, find_world

T = TypeVar("T")

_HANDLED_SIGNALS = {signal.SIGINT, *heartbeat.STOP_SIGNALS}
_GRACE_S = 4  # For rank 0 to close its wandb run after a failure.


def run_ranks(work: Work, size: int) -> None:
    """Do `work` on every rank: on those that are there already, or on `size` new ones."""
    allow_many_sockets()
    if world := find_world():
        join(work, world)
        return
    context = _process_context()
    lifeline = Lifeline()
    ranks: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="nemo-like-") as folder:
        try:
            # A rank inherits this mask, so that no signal can reach it before it has its handlers.
            signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
            for rank in range(size):
                reader, writer = multiprocessing.Pipe(duplex=False)
                world = World(rank, size, rank, size)
                arguments = pickle.dumps(work), work.device_type, world, Path(folder) / "store"
                process = context.Process(
                    target=_local_rank,
                    args=(*arguments, writer, lifeline.child_end, train_log.connection()),
                    name=f"rank {rank}",
                )
                process.start()
                ranks[reader] = process
                writer.close()
            first_rank = next(iter(ranks.values()))  # It tells the others of a request to stop.
            signals.handle(partial(_forward_signal, first_rank))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
            _watch(ranks)
        finally:
            _end(list(ranks.values()), lifeline)


def run_in_new_process(function: Callable[[], T]) -> T:
    """For each job of a sweep under torchrun or srun, as a process can be a rank only once.

    megatron's groups, the GPU's memory and the patched kernels all end with the job.
    """
    context = _process_context()
    lifeline = Lifeline()
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = context.Process(
        target=_new_process, args=(function, writer, lifeline.child_end), name="The job"
    )
    with lifeline, reader, writer:
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
        process.start()
        signals.handle(partial(_forward_signal, process))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        wait([reader, process.sentinel])
        result: Any = reader.recv() if reader.poll() else None
        process.join()
    if isinstance(result, RunError):
        raise result
    assert process.exitcode is not None
    if process.exitcode < 0:
        raise RunError(_describe_death(process.name, process.exitcode))
    if process.exitcode:
        sys.exit(process.exitcode)
    return result


def _new_process(function: Callable[[], object], results: Connection, lifeline: Connection) -> None:
    exit_with_parent(lifeline, abort)
    _take_over_signals()
    try:
        results.send(function())
    except RunError as error:
        results.send(error)
    except SystemExit as ending:
        abort(ending.code if isinstance(ending.code, int) else 1)
    except Exception:
        sys.excepthook(*sys.exc_info())
        abort(1)
    abort(0)


def _take_over_signals() -> None:
    """A child starts with these signals blocked, so that none arrives before its handler is set."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher handles Ctrl-C.
    signals.note_stops()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)


def _process_context() -> ForkContext | SpawnContext:
    """Forked ranks share the seconds of imports, but CUDA and macOS do not survive a fork."""
    if sys.platform == "linux" and not torch.cuda.device_count():
        return multiprocessing.get_context("fork")
    resource_tracker.ensure_running()  # Started later, it would undo the ranks' signal mask.
    return multiprocessing.get_context("spawn")


def _forward_signal(rank: BaseProcess, number: int) -> None:
    heartbeat.request_stop()  # A sweep must not go on to its next job.
    if rank.pid and rank.is_alive():
        os.kill(rank.pid, number)


def _local_rank(
    pickled_work: bytes,
    device_type: str,
    world: World,
    store_file: Path,
    failures: Connection,
    lifeline: Connection,
    log: socket.socket | None,
) -> None:
    _take_over_signals()
    train_log.connect(log)
    console.configure()  # Before unpickling imports the libraries.
    if device_type == "cpu":  # Otherwise torch's optimizer and checkpoints open a CUDA context.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    watcher = exit_with_parent(lifeline, abort)
    work = pickle.loads(pickled_work)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    if not work.reaches_other_hosts:
        os.environ["NCCL_SOCKET_IFNAME"] = loopback

    def fail(error: RunError) -> None:
        with suppress(OSError):
            failures.send(error)
        watcher.join()  # Staying connected keeps the other ranks from failing in turn.

    store = dist.FileStore(str(store_file), world.size)
    work_in_group(work, world, store, fail)
    abort(0)


def _watch(ranks: dict[Connection, BaseProcess]) -> None:
    """Return when all ranks have finished, or raise the first failure."""
    running = dict(ranks)
    while running:
        ready = wait([*running, *(process.sentinel for process in running.values())])
        failures = []
        for reader, process in list(running.items()):
            if reader not in ready and process.sentinel not in ready:
                continue
            with suppress(EOFError):
                if reader.poll():
                    failures.append(reader.recv())
                    continue
            process.join()
            del running[reader]
            if status := process.exitcode:  # A death explains the failures that come with it.
                raise RunError(_describe_death(process.name, status))
        if failures:
            raise failures[0]


def _describe_death(name: str, status: int) -> str:
    if status > 0:
        return f"{name} exited with status {status}."
    description = f"{name} was killed by {signal.Signals(-status).name}."
    if status == -signal.SIGKILL:  # The kernel sends it when memory runs out.
        description += " If memory ran out, lower packing.max_tokens or set trainer.recompute=true."
    return description


def _end(ranks: list[BaseProcess], lifeline: Lifeline) -> None:
    """Give rank 0 a moment to leave by itself, then kill the ranks and all that they started."""
    family = []
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            if rank.is_alive():
                process = psutil.Process(rank.pid)
                family += [process, *process.children(recursive=True)]
    lifeline.cut()
    try:
        if ranks:
            ranks[0].join(_GRACE_S)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for rank in ranks:
            rank.join()
        if sys.stdout.isatty():  # A killed progress bar leaves the cursor hidden.
            Console().show_cursor()
