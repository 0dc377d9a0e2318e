"""Interrupting users' code that runs too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Reward code often sets SIGALRM itself (math-verify does), so it must keep the main thread and
# that signal.
_SIGNAL = signal.SIGVTALRM


class TimeIsUp(BaseException):
    """Not an Exception, so that the interrupted code's own handlers let it through."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise TimeIsUp

    def wait() -> None:
        delay = seconds
        while not done.wait(delay):
            signal.pthread_kill(main, _SIGNAL)
            delay = 1  # Again, in case a bare `except` swallowed it.

    signal.signal(_SIGNAL, interrupt)
    threading.Thread(target=wait, daemon=True).start()
    try:
        yield
    finally:
        done.set()
