"""The rank's side: send calls to a worker process, and replace it when it hangs or dies.

A process pool such as loky's would not do. It cannot time out one call and keep the others, and
it leaves the processes that users' code has started running when the rank is killed.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any
from weakref import WeakSet

from nemo_like import heartbeat
from nemo_like.lifeline import Lifeline
from nemo_like.user_code.messages import (
    TIMED_OUT,
    Call,
    CallBatch,
    CallStarted,
    Failure,
    ForkRequest,
)

_WAVE_SIZE = 64  # Calls are sent in waves of this many, whose async calls run together.
_MOST_LOSSES = 3  # Workers lost in a row. After these the rest of a wave is given up.
_POLL_S = 0.1
_LEAST_IMPORT_LIMIT_S = 120.0
_GRACE_S = 2.0  # For an idle worker to exit, and for a busy one to report an async time-out.
_FROZEN_S = 10  # A process that does not take or finish a message in this time never will.

# A new interpreter has none of the rank's locks, threads, signal handlers or CUDA state.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from nemo_like.user_code.keeper import main; main(*map(int, sys.argv[1:4]))"
)

_workers: WeakSet["Worker"] = WeakSet()


def close_workers() -> None:
    """Let this rank's workers exit in good order. Otherwise they are killed when the rank ends."""
    for worker in list(_workers):
        worker.close()


def import_limit_s(call_limit_s: float) -> float:
    """Importing may load a model, so it gets much longer than a call."""
    return max(10 * call_limit_s, _LEAST_IMPORT_LIMIT_S)


def describe_import_failure(failure: Failure, limit_s: float, limit_key: str) -> str:
    if failure.timed_out:
        return f"it took over {limit_s:g} s. Raise {limit_key} if it needs longer"
    if "sys.exit" in failure.reason:
        cure = 'Put what only a script should do under `if __name__ == "__main__":`'
        return f"{failure.reason}. {cure}"
    return failure.reason


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"


class _WorkerLost(Exception):
    """The worker process had to be given up."""

    def __init__(self, failure: Failure, by_stop_signal: bool = False) -> None:
        self.failure = failure
        self.by_stop_signal = by_stop_signal


class Worker:
    """Makes calls in another process, each with a time limit.

    Every process that it starts makes the `setup` call first, which imports the user's code.
    """

    def __init__(self, setup: Call, setup_limit_s: float) -> None:
        self._setup = setup
        self._setup_limit_s = setup_limit_s
        self._process: _WorkerProcess | None = None
        _workers.add(self)

    def start(self) -> Any:
        """Start a new process. Returns what `setup` returned, or a Failure."""
        self.close()
        result = None
        for _ in range(2):  # A stop signal for the whole job may hit the first attempt.
            self._process = _WorkerProcess()
            try:
                self._process.send(CallBatch({0: self._setup}, self._setup_limit_s))
                self._process.receive(self._setup_limit_s)  # This is its CallStarted.
                result = self._process.receive(self._setup_limit_s).result
                break
            except _WorkerLost as lost:
                result = lost.failure
                if not lost.by_stop_signal:
                    break
        if isinstance(result, Failure):
            self.close()
        return result

    def run(self, calls: Sequence[Call], limit_s: float) -> list[Any]:
        """The result of each call, or a Failure. Async calls run at the same time.

        Raises heartbeat.Interrupted, on this rank alone, if the run should stop.
        """
        results: dict[int, Any] = {}
        for start in range(0, len(calls), _WAVE_SIZE):
            wave = dict(enumerate(calls[start : start + _WAVE_SIZE], start))
            self._run_wave(wave, limit_s, results)
        return [results[number] for number in range(len(calls))]

    def fork(self) -> tuple[int, Connection] | Failure:
        """A new fork of the worker: its pid, and the connection over which it takes calls."""
        process = self._live_process()
        if isinstance(process, Failure):
            return process
        try:
            return process.fork()
        except _WorkerLost as lost:
            return lost.failure

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and not self._process.has_ended()

    def _live_process(self) -> "_WorkerProcess | Failure":
        if not self.is_running:
            started = self.start()
            if isinstance(started, Failure):
                return Failure(f"it could not be imported again: {started.reason}")
        assert self._process is not None
        return self._process

    def _run_wave(self, waiting: dict[int, Call], limit_s: float, results: dict[int, Any]) -> None:
        """Move each call from `waiting` to `results`, through as many processes as that takes."""
        losses_in_a_row = 0
        calls_at_once = len(waiting)
        may_repeat = True
        while waiting:
            process = self._live_process()
            if isinstance(process, Failure):
                results |= dict.fromkeys(waiting, process)
                return
            batch = CallBatch(dict(islice(waiting.items(), calls_at_once)), limit_s)
            try:
                for number, result in process.run(batch):
                    results[number] = result
                    del waiting[number]
                    losses_in_a_row = 0
            except _WorkerLost as lost:
                if lost.by_stop_signal and may_repeat:  # It was meant for the job, not the call.
                    may_repeat = False
                elif len(process.suspects) > 1:
                    calls_at_once = 1  # Any of the async calls may be at fault, so try each alone.
                else:
                    losses_in_a_row += 1
                    failed = list(waiting) if losses_in_a_row == _MOST_LOSSES else process.suspects
                    for number in failed:
                        results[number] = lost.failure
                        del waiting[number]


def _socket_pair() -> tuple[Connection, socket.socket]:
    """The rank's end, and the other process's."""
    rank_end, other_end = socket.socketpair()
    # A frozen process must not hold the rank in the middle of a message.
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        rank_end.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _FROZEN_S, 0))
    rank_end.setblocking(True)
    other_end.setblocking(True)
    return Connection(rank_end.detach()), other_end


class _WorkerProcess:
    """One worker process and its keeper. Methods that raise have ended both."""

    def __init__(self) -> None:
        self._calls, calls_end = _socket_pair()
        self._forks: WeakSet[Connection] = WeakSet()
        self._lifeline = Lifeline()
        self._status_pipe, status_end = Pipe(duplex=False)
        with calls_end, status_end:
            ends = [self._lifeline.child_end.fileno(), calls_end.fileno(), status_end.fileno()]
            arguments = [*ends, *sys.path]
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,
            )
        with suppress(OSError):  # The first batch will find out what happened.
            self._calls.send(sys.argv)
        self.suspects: list[int] = []  # The calls that are running, or the one that is next.

    def has_ended(self) -> bool:
        """Between batches, there is nothing to read unless the worker has gone."""
        return self._calls.closed or self._calls.poll()

    def run(self, batch: CallBatch) -> Iterable[tuple[int, Any]]:
        """Each call's number and result, as soon as it finishes."""
        unfinished = list(batch.calls)
        self.suspects = unfinished[:1]
        self.send(batch)
        between_calls_s = batch.limit_s + _GRACE_S
        limit_s = between_calls_s
        is_awaiting = False  # The async calls run together, after all the others.
        while unfinished:
            message = self.receive(limit_s)
            heartbeat.beat()
            if isinstance(message, CallStarted) and message.number is not None:
                self.suspects = [message.number]
                limit_s = batch.limit_s
                continue
            if isinstance(message, CallStarted):
                is_awaiting = True
            else:
                unfinished.remove(message.number)
                yield message.number, message.result
            self.suspects = list(unfinished) if is_awaiting else unfinished[:1]
            limit_s = between_calls_s

    def fork(self) -> tuple[int, Connection] | Failure:
        connection, fork_end = _socket_pair()
        with fork_end:
            self.send(ForkRequest())
            with suppress(OSError):  # Receiving will find out what happened.
                send_handle(self._calls, fork_end.fileno(), self._keeper.pid)
        pid = self.receive(_FROZEN_S)
        self._forks.add(connection)
        return pid if isinstance(pid, Failure) else (pid, connection)

    def send(self, message: Any) -> None:
        try:
            self._calls.send(message)
        except OSError:
            raise self._death() from None

    def receive(self, limit_s: float) -> Any:
        deadline = time.monotonic() + limit_s
        while True:
            if heartbeat.should_interrupt():
                self._kill()
                raise heartbeat.Interrupted
            if self._calls.poll(min(_POLL_S, limit_s)):
                try:
                    return self._calls.recv()
                except (EOFError, OSError):
                    raise self._death() from None
            if time.monotonic() > deadline:
                self._kill()
                raise _WorkerLost(TIMED_OUT)

    def close(self) -> None:
        """The worker exits as a script does, so the user's files and executors are closed."""
        if self._calls.closed:
            return
        for connection in self._forks:  # A call may still be waiting on one, so it stays open.
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as own_end:
                own_end.shutdown(socket.SHUT_WR)
        with suppress(OSError):
            self._calls.send(None)
        self._status_pipe.poll(_GRACE_S)
        self._kill()

    def _death(self) -> _WorkerLost:
        self._status_pipe.poll(_GRACE_S)
        status = self._kill()
        by_stop_signal = -status in heartbeat.STOP_SIGNALS
        return _WorkerLost(Failure(describe_exit(status)), by_stop_signal)

    def _kill(self) -> int:
        """End both. Returns the worker's exit status, or minus the signal that ended it."""
        status = None
        self._lifeline.cut()  # The keeper then kills the worker and all that it started.
        with suppress(EOFError, OSError):
            if self._status_pipe.poll(_FROZEN_S):
                status = self._status_pipe.recv()
        with suppress(ProcessLookupError, PermissionError):  # In case the keeper could not.
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.wait()
        self._calls.close()
        self._status_pipe.close()
        return self._keeper.returncode if status is None else status
