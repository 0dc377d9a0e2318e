"""Lets slow work tell the watchdog that it is alive, and learn that the run should stop.

Decoding, saving and scoring all need this, so it depends on none of them. Its state is this rank's
alone, and runtime/watchdog.py carries it to the other ranks.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

# A collective may wait for any length of time on a rank that is busy. The watchdog ends stuck jobs.
GROUP_TIMEOUT = timedelta(days=100)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Plain values, because a signal handler that took a lock could wait for its own thread.
_beats = 0
_stop_requested = False
_interruptible = ContextVar("interruptible", default=False)


class Interrupted(Exception):
    """Work was cut short on all ranks alike. The weights and the process groups are sound."""


def beat() -> None:
    """Note some progress, such as a decoded token or a finished microbatch."""
    global _beats
    _beats += 1


def beats() -> int:
    return _beats


def request_stop() -> None:
    """Safe to call from a signal handler."""
    global _stop_requested
    _stop_requested = True


def stop_requested() -> bool:
    """Ranks learn of a request at different times, so they must agree before they act on it."""
    return _stop_requested


@contextmanager
def interruptible() -> Iterator[None]:
    """In this block a request to stop makes `sample` and `logprobs` raise Interrupted.

    All ranks enter it alike.
    """
    token = _interruptible.set(True)
    try:
        yield
    finally:
        _interruptible.reset(token)


def is_interruptible() -> bool:
    return _interruptible.get()


def should_interrupt() -> bool:
    return is_interruptible() and stop_requested()
