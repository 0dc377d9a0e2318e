"""Ending a job in which no rank makes progress, with each rank's stack in the log.

A rank may wait in a collective for as long as another one decodes. So the ranks tell each other of
their progress, and of requests to stop, through the job's store. One stuck rank soon blocks the
rest, and then all of them time out together.
"""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from nemo_like import heartbeat
from nemo_like.collectives import wait_for_all
from nemo_like.errors import RunError

_WAIT_FOR_OTHERS_S = 3
_LONGEST_PAUSE_S = 0.5


@contextmanager
def watching(
    store: dist.Store, timeout_s: float, rank: int, fail: Callable[[RunError], None]
) -> Iterator[None]:
    """All ranks enter the block, and it ends when all have finished it."""
    pause_s = min(_LONGEST_PAUSE_S, timeout_s / 8)
    finished = threading.Event()
    relay = _Relay(store, pause_s)

    def guard() -> None:
        if _stalls(relay, timeout_s, pause_s, finished):
            _print_stack(rank)
            time.sleep(_WAIT_FOR_OTHERS_S)
            fail(
                RunError(
                    f"No progress for trainer.timeout_s={timeout_s:g}. The ranks' stacks are "
                    "above; a rank without one is frozen. If loading the model, one microbatch or "
                    "a save takes this long, raise it."
                )
            )

    guardian = threading.Thread(target=guard, daemon=True)
    guardian.start()
    relay.start()
    yield
    wait_for_all()
    relay.close()
    wait_for_all()  # The store may live in rank 0, which must outlast every relay.
    finished.set()
    guardian.join()


class _Relay(threading.Thread):
    """Exchanges progress and requests to stop with the other ranks.

    It is a thread of its own, because a store that lives in a frozen rank never answers.
    """

    def __init__(self, store: dist.Store, pause_s: float) -> None:
        super().__init__(daemon=True)
        self._store = dist.PrefixStore("watchdog", store)
        self._pause_s = pause_s
        self._closed = threading.Event()
        self.reports = 0  # How often any rank has reported progress.

    def run(self) -> None:
        reported = None
        while not self._closed.wait(self._pause_s):
            with suppress(RuntimeError):  # The store has gone with a rank that failed.
                if heartbeat.stop_requested():
                    self._store.set("stop", "")
                elif self._store.check(["stop"]):
                    heartbeat.request_stop()
                if heartbeat.beats() != reported:
                    reported = heartbeat.beats()
                    self._store.add("reports", 1)
                self.reports = int(self._store.get("reports"))

    def close(self) -> None:
        self._closed.set()
        self.join()


def _stalls(relay: _Relay, timeout_s: float, pause_s: float, finished: threading.Event) -> bool:
    """Wait until the job has stalled (True) or has finished (False)."""
    last_progress = None
    deadline = 0.0
    while not finished.is_set():
        progress = heartbeat.beats(), relay.reports
        if progress != last_progress:
            last_progress = progress
            deadline = time.monotonic() + timeout_s
            # This second timer prints and exits even when the stuck code holds the GIL.
            faulthandler.dump_traceback_later(timeout_s + 2, file=2, exit=True)
        elif time.monotonic() > deadline:
            break
        finished.wait(pause_s)
    faulthandler.cancel_dump_traceback_later()
    return not finished.is_set()


def _print_stack(rank: int) -> None:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    stack = "".join(traceback.format_stack(frame, limit=25))
    os.write(2, f"Stack of rank {rank}:\n{stack}".encode())
