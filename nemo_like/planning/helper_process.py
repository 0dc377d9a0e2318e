"""Runs functions in a helper process, so that the next step is planned while this one trains.

The search is pure Python, so in a thread it would take the GIL from the thread that launches
kernels. The helper only saves time: if it fails, the caller computes the same result itself.
"""

import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_like.lifeline import Lifeline, exit_with_parent

logger = logging.getLogger(__name__)

# With -I -S the interpreter has no site-packages, and starts in milliseconds. multiprocessing would
# import the main module, and torch with it.
_HELPER_SCRIPT = (
    f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; "
    "serve(int(sys.argv[2]))"
)
# A caller that never takes its results, because it plans other batches, must not pile them up.
_MOST_PENDING = 4


class HelperProcess:
    """Starts with the first request, and answers in order. After a failure it ignores requests."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_keys: deque[object] = deque()
        self._failed = False

    def __reduce__(self) -> tuple[type["HelperProcess"], tuple[()]]:
        return HelperProcess, ()  # A copy starts a helper of its own.

    def submit(self, key: object, function: Callable[[], object]) -> None:
        """Sends a picklable function to the helper. `take(key)` returns its result."""
        if self._failed or len(self._pending_keys) >= _MOST_PENDING:
            return
        try:
            self._process = self._process or self._start()
            assert self._process.stdin
            pickle.dump(function, self._process.stdin)
            self._process.stdin.flush()
            self._pending_keys.append(key)
        except OSError:
            self._give_up()

    def take(self, key: object) -> Any:
        """Waits for a result, and drops earlier ones. Returns None if no result will come."""
        try:
            while key in self._pending_keys:
                assert self._process and self._process.stdout
                result = pickle.load(self._process.stdout)
                if self._pending_keys.popleft() == key:
                    return result
        except (OSError, EOFError, pickle.UnpicklingError):
            self._give_up()
        return None

    def close(self) -> None:
        process = self._process
        self._process = None
        self._pending_keys.clear()
        if process:
            self._lifeline.cut()
            with suppress(OSError), process:
                process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._lifeline = Lifeline()
        child_end = self._lifeline.child_end.fileno()
        import_root = Path(__file__).parents[2]
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _HELPER_SCRIPT, import_root, str(child_end)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[child_end],
            start_new_session=True,  # Ctrl-C and stop signals are for the ranks.
        )

    def _give_up(self) -> None:
        logger.warning("The process that plans ahead has gone. Each step now waits for its plan.")
        self._failed = True
        self.close()


def serve(lifeline: int) -> None:
    """The helper's main function: reads functions from stdin, and writes results to stdout."""
    exit_with_parent(lifeline)
    requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()

    def listen() -> None:
        """Reading all the time keeps the rank from waiting on a full pipe."""
        with suppress(Exception):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        requests.put(None)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(BrokenPipeError):
        while function := requests.get():
            pickle.dump(function(), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # Python's shutdown would report the broken pipe.
