"""Computing in a helper process. A thread would take the GIL from the one that trains."""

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

# A bare interpreter starts in milliseconds. multiprocessing would import the main module and torch.
_START = (
    f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; "
    "serve(int(sys.argv[2]))"
)


class Ahead:
    """Results come back in the order of asking. If the helper fails, there are no more."""

    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None
        self._keys: deque[object] = deque()
        self._failed = False

    def __reduce__(self) -> tuple[type["Ahead"], tuple[()]]:
        return Ahead, ()  # A copy starts a helper of its own.

    def submit(self, key: object, function: Callable[[], object]) -> None:
        if self._failed:
            return
        try:
            self._helper = self._helper or self._start_helper()
            assert self._helper.stdin
            pickle.dump(function, self._helper.stdin)
            self._helper.stdin.flush()
            self._keys.append(key)
        except OSError:
            self._give_up()

    def take(self, key: object) -> Any:
        """Waits for the result, and drops earlier ones. None if it was not asked for."""
        try:
            while key in self._keys:
                assert self._helper and self._helper.stdout
                result = pickle.load(self._helper.stdout)
                if self._keys.popleft() == key:
                    return result
        except (OSError, EOFError, pickle.UnpicklingError):
            self._give_up()
        return None

    def close(self) -> None:
        helper, self._helper = self._helper, None
        self._keys.clear()
        if helper:
            self._lifeline.cut()
            with suppress(OSError), helper:
                helper.kill()

    def _start_helper(self) -> "subprocess.Popen[bytes]":
        self._lifeline = Lifeline()
        child_end = self._lifeline.child_end.fileno()
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, Path(__file__).parents[2], str(child_end)],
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
