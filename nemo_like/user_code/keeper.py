"""The process between a rank and its worker, which sees to it that nothing is left behind.

It runs no code of the user's, so it is never stuck. When the worker ends, or the rank does, it
kills every process that the worker started, however deep.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from nemo_like.lifeline import is_cut
from nemo_like.user_code.process_tree import adopt_orphans, kill_descendants
from nemo_like.user_code.serving import serve

_POLL_S = 0.05


def main(lifeline: int, calls_fd: int, status_fd: int) -> None:
    """Fork the worker, wait for its end or the rank's, and send the rank its exit status."""
    calls = Connection(calls_fd)
    status_pipe = Connection(status_fd, readable=False)
    os.set_inheritable(calls_fd, False)
    worker_pid = _fork(lifeline)
    if worker_pid == 0:
        status_pipe.close()
        serve(calls)
        return
    calls.close()
    _keep(worker_pid, lifeline, status_pipe.send)


def keep_program(lifeline: int, command: list[str]) -> None:
    """Like `main`, with another program as the worker. Its exit status goes to its own log."""
    worker_pid = _fork(lifeline)
    if worker_pid == 0:
        os.execv(command[0], command)

    def report(status: int | None) -> None:
        if status is not None:
            print(f"It ended with status {status}.", flush=True)

    _keep(worker_pid, lifeline, report)


def _fork(lifeline: int) -> int:
    _reset_signals()
    adopt_orphans()
    worker_pid = os.fork()
    if worker_pid == 0:
        os.close(lifeline)
    return worker_pid


def _keep(worker_pid: int, lifeline: int, report: Callable[[int | None], None]) -> None:
    try:
        # A scheduler may signal every process of a job, and this one must outlast the others.
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_IGN)
        status = _wait_for_end(worker_pid, lifeline)
        kill_descendants(psutil.Process())
        _reap()
        report(status)
    finally:
        os.killpg(0, signal.SIGKILL)  # This process too. It leads a group of its own.


def _reset_signals() -> None:
    """Blocked and ignored signals stay so across exec. Make them as in a plain script."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _wait_for_end(worker_pid: int, lifeline: int) -> int | None:
    """The worker's exit status. None if the rank has died, or wants the worker killed."""
    while not is_cut(lifeline, _POLL_S):
        ended = _reap()
        if worker_pid in ended:
            return ended[worker_pid]
    return None


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended."""
    ended = {}
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:  # The rest are still running.
                break
            ended[pid] = os.waitstatus_to_exitcode(wait_status)
    return ended
