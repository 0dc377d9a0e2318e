"""The rank's side of a worker's forks: lending them out, calling them, and ending stuck ones.

All of it runs on an event loop in a thread of its own, so that calls go on while the rank decodes.
"""

import asyncio
import os
import resource
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from nemo_like import heartbeat
from nemo_like.user_code import fork_serving
from nemo_like.user_code.messages import TIMED_OUT, Call, Failure
from nemo_like.user_code.worker import Worker, describe_exit

T = TypeVar("T")

_GRACE_S = 1.0  # For a call that has been interrupted to give up.
_ENDING_S = 30
_POLL_S = 0.1


class Fork:
    def __init__(self, worker: Worker, pid: int, connection: Connection) -> None:
        self._worker = worker
        self._pid = pid
        self._connection = connection
        self._in_call = asyncio.Lock()
        self.has_timed_out = False

    @property
    def has_ended(self) -> bool:
        """Between calls, there is nothing to read unless its process has gone."""
        return self._connection.closed or self._connection.poll()

    async def call(self, call: Call, limit_s: float) -> Any:
        """Its result, or a Failure. At the limit it is interrupted, and killed if it goes on."""
        async with self._in_call:
            return await self._call(call, limit_s)

    async def _call(self, call: Call, limit_s: float) -> Any:
        try:
            self._connection.send(call)
            if await self._answers_within(limit_s):
                return self._connection.recv()
            self.has_timed_out = True
            os.kill(self._pid, signal.SIGINT)
            if await self._answers_within(_GRACE_S):
                self._connection.recv()
            else:
                self.end()
            return TIMED_OUT
        except (EOFError, OSError):
            status = self.end()
            return Failure("its process has ended" if status is None else describe_exit(status))
        except asyncio.CancelledError:
            self.end()
            raise

    def end(self) -> int | None:
        """Kill it and all that it started. Returns its exit status, if that is known."""
        status = None
        if self._worker.is_running and not self._connection.closed:
            call = Call(fork_serving.end_fork, (self._pid,), seed=None)
            with suppress(heartbeat.Interrupted):  # That kills the worker with all its forks.
                [status] = self._worker.run([call], _ENDING_S)
        self._connection.close()
        return None if isinstance(status, Failure) else status

    async def _answers_within(self, limit_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await fork_serving.readable(self._connection)
        return self._connection.poll()


class ForkPool:
    """Only `submit` and `run` are for other threads than the loop's."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._idle: list[Fork] = []
        with suppress(ValueError):  # Each fork takes a file, and the soft limit is often 1,024.
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="forks", daemon=True).start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """If the caller can be interrupted, so can the work while it starts a worker."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises heartbeat.Interrupted, on this rank alone, if the run should stop."""
        future = self.submit(work)
        while not wait([future], _POLL_S).done:
            heartbeat.beat()  # Each call has a limit of its own.
            if heartbeat.should_interrupt():
                future.cancel()
                raise heartbeat.Interrupted
        return future.result()

    async def take(self, setup: Call, setup_limit_s: float) -> Fork | Failure:
        """An idle fork, or a new one that has made the `setup` call."""
        while self._idle:
            fork = self._idle.pop()
            if not fork.has_ended:
                return fork
            fork.end()
        try:
            forked = self._worker.fork()
        except OSError as error:
            return Failure(str(error))
        if isinstance(forked, Failure):
            return forked
        fork = Fork(self._worker, *forked)
        result = await fork.call(setup, setup_limit_s)
        if isinstance(result, Failure):
            fork.end()
            return result
        return fork

    def give_back(self, fork: Fork) -> None:
        """A call that timed out may have left processes running, so its fork is not used again."""
        if fork.has_timed_out or fork.has_ended:
            fork.end()
        else:
            self._idle.append(fork)
