"""The forks of a worker. Each serves one call at a time, over a connection of its own.

A fork starts in milliseconds, with the user's code already imported. Threads would start as fast,
but one that hangs cannot be ended, and one that exits or holds the GIL stops all the others.
"""

import asyncio
import gc
import inspect
import os
import signal
import sys
from collections.abc import Awaitable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil

from nemo_like.user_code.failures import as_failure
from nemo_like.user_code.messages import Call, Failure
from nemo_like.user_code.process_tree import kill_descendants
from nemo_like.user_code.seeding import Seeder

_forks: set[int] = set()


def fork(rank: Connection) -> Connection | None:
    """The worker tells the rank the fork's pid. In the fork, this returns its connection."""
    connection = Connection(recv_handle(rank))
    os.set_inheritable(connection.fileno(), False)
    gc.freeze()  # A collection in the fork would copy every page that holds an object.
    try:
        pid = os.fork()
    except OSError as error:
        rank.send(Failure(str(error)))
        return None
    if pid:
        _forks.add(pid)
        rank.send(pid)
        return None
    rank.close()
    os.setsid()
    if torch := sys.modules.get("torch"):  # It would wait for threads that a fork does not have.
        torch.set_num_threads(1)
    return connection


def end_fork(pid: int) -> int | None:
    """A call for the worker: kill a fork and what it started. Returns its exit status.

    A daemon that has left it is the keeper's child by now, and ends with the worker.
    """
    if pid not in _forks:  # It has gone with an earlier worker.
        return None
    _forks.remove(pid)
    with suppress(psutil.Error):
        os.kill(pid, signal.SIGSTOP)  # Or it might start further processes.
        kill_descendants(psutil.Process(pid))
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):  # Its orphans are still in its group.
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def wait_for_forks() -> None:
    """Once the rank has hung up they exit as scripts do, so that their code can clean up."""
    for pid in _forks:
        os.waitpid(pid, 0)


def serve(rank: Connection, seeder: Seeder) -> None:
    """Until the rank hangs up. SIGINT interrupts a call, and does nothing between two."""
    pid = os.getpid()
    runner = asyncio.Runner()
    signal.signal(signal.SIGINT, _ignore)
    with suppress(EOFError, ConnectionError):
        while True:
            # The loop runs meanwhile, or an async client would not answer its server's pings.
            runner.run(readable(rank))
            call: Call = rank.recv()
            seeder.seed(call.seed)
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                result = call.function(*call.arguments)
                if inspect.isawaitable(result):
                    result = runner.run(_awaited(result))
                signal.signal(signal.SIGINT, _ignore)
            except BaseException as error:
                signal.signal(signal.SIGINT, _ignore)
                result = as_failure(error, pid)
            rank.send(result)


async def readable(connection: Connection) -> None:
    loop, fd = asyncio.get_running_loop(), connection.fileno()
    is_readable = asyncio.Event()
    loop.add_reader(fd, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(fd)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _ignore(*_: Any) -> None:
    """Unlike SIG_IGN, a handler is not passed on to the programs that the fork starts."""
