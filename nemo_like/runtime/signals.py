"""SIGTERM, SIGUSR1 and SIGUSR2 ask a run to save and stop.

Schedulers send them before a time limit or a preemption. A rank cannot save in the middle of a
step, so its handler only notes the request, and the training loop acts on it.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_like import heartbeat

_stop_is_announced = False
_received: set[int] = set()


def handle(action: Callable[[int], None]) -> None:
    """From now on, call `action` with the number of each stop signal that arrives."""

    def handler(number: int, _: object) -> None:
        _received.add(number)
        action(number)

    for number in heartbeat.STOP_SIGNALS:
        signal.signal(number, handler)


@contextmanager
def deferring_earlier_handlers() -> Iterator[None]:
    """Whoever handled the stop signals before this block gets them after it.

    submitit requeues a job in its handler. That must wait until the run has saved.
    """
    earlier = {number: signal.getsignal(number) for number in heartbeat.STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            if number in _received and callable(handler):
                handler(number, None)


def note_stops() -> None:
    """From now on a signal only asks the work to stop where it safely can."""
    handle(lambda number: heartbeat.request_stop())


def announce_stops() -> None:
    """Like `note_stops`, for the rank that speaks for a training run."""

    def stop(_: int) -> None:
        heartbeat.request_stop()
        announce_stop()

    handle(stop)


def announce_stop() -> None:
    global _stop_is_announced
    if not _stop_is_announced:
        _stop_is_announced = True
        with suppress(OSError):  # Not `print`, which a signal handler may have interrupted.
            os.write(2, b"Stopping for a signal: saving the finished steps.\n")


def mark_stopped(marker: str | None, steps: int | None = None) -> None:
    """The file holds how many steps this job has finished, if it came to train."""
    if marker:
        Path(marker).parent.mkdir(parents=True, exist_ok=True)
        Path(marker).write_text("" if steps is None else str(steps))


def exit_on_stop(marker: str | None) -> None:
    """For set-up, when there is nothing to save yet."""

    def stop(number: int) -> None:
        mark_stopped(marker)
        print(f"Stopped by {signal.Signals(number).name} during set-up.", file=sys.stderr)
        sys.exit(128 + number)

    handle(stop)
