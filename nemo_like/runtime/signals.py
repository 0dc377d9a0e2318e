"""SIGTERM, SIGUSR1 and SIGUSR2 ask a run to save and stop."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_received: list[int] = []


def handle(action: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: action(number))


def note_stops() -> None:
    """From now on a signal only sets a flag, which the training loop reads between steps."""
    handle(_received.append)


def stop_requested() -> bool:
    return bool(_received)


def mark_stopped(marker: str | None) -> None:
    if marker:
        Path(marker).parent.mkdir(parents=True, exist_ok=True)
        Path(marker).touch()


def exit_on_stop(marker: str | None) -> None:
    """For set-up, when there is nothing to save yet."""

    def stop(number: int) -> None:
        mark_stopped(marker)
        print(f"Stopped by {signal.Signals(number).name} during set-up.", file=sys.stderr)
        sys.exit(128 + number)

    handle(stop)
