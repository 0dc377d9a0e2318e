"""Ending a job that has stopped making progress, with each rank's stack in the log."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from nemo_like.errors import RunError

_WAIT_FOR_OTHERS_S = 3

_progress = threading.Event()


def made_progress() -> None:
    _progress.set()


def watch(timeout_s: float, rank: int, fail: Callable[[RunError], None]) -> None:
    """One stuck rank soon blocks the rest, so all of them time out together."""

    def wait() -> None:
        while True:
            # This one prints and exits even when the stuck code holds the GIL.
            faulthandler.dump_traceback_later(timeout_s + 2, file=2, exit=True)
            if not _progress.wait(timeout_s):
                break
            _progress.clear()
        faulthandler.cancel_dump_traceback_later()
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame, limit=25))
        os.write(2, f"Stack of rank {rank}:\n{stack}".encode())
        time.sleep(_WAIT_FOR_OTHERS_S)
        fail(
            RunError(
                f"No progress for trainer.timeout_s={timeout_s:g}. The ranks' stacks are above; a "
                "rank without one is frozen. If a step or a validation takes this long, raise it."
            )
        )

    threading.Thread(target=wait, daemon=True).start()
