"""Keeping hold of all the processes below one, and killing them."""

import ctypes
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MOST_SWEEPS = 100


def adopt_orphans() -> None:
    """On Linux, orphans below this process become its children, so a daemon cannot slip away."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(root: psutil.Process) -> None:
    for _ in range(_MOST_SWEEPS):  # One of them may start another just before it dies.
        has_found_one = False
        for process in root.children(recursive=True):
            with suppress(psutil.Error):
                has_found_one |= process.status() != psutil.STATUS_ZOMBIE
                process.kill()
        if not has_found_one:
            return
        time.sleep(0.005)
