"""Ending a child process together with its parent, so that a killed job leaves nothing running.

The parent holds one end of a pipe, and the child waits on the other. The kernel closes the pipe
however the parent ends, even by SIGKILL, on Linux and on macOS alike.

Only the standard library may be imported here, because the planner's helper runs without the rest.
"""

import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn, Self
from weakref import WeakSet

_parent_ends: WeakSet[Connection] = WeakSet()


class Lifeline:
    """The parent's side. Keep it for as long as the children should live.

    Give each child `child_end`: as an argument of a multiprocessing process, as the `stdin` of a
    subprocess, or as a descriptor in `pass_fds`.
    """

    def __init__(self) -> None:
        self.child_end, self._parent_end = Pipe(duplex=False)
        _parent_ends.add(self._parent_end)

    def cut(self) -> None:
        """End the children now, as the parent's death would."""
        self._parent_end.close()
        self.child_end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cut()


def is_cut(child_end: Connection | int, wait_s: float | None) -> bool:
    """Whether the parent has died or cut the line. With None, wait until it has."""
    return bool(wait([child_end], wait_s))


def exit_with_parent(
    child_end: Connection | int, exit_process: Callable[[int], NoReturn] = os._exit
) -> threading.Thread:
    """The child's side. Start a thread that calls `exit_process(1)` once the line is cut."""

    def watch() -> None:
        is_cut(child_end, wait_s=None)
        exit_process(1)

    watcher = threading.Thread(target=watch, name="lifeline", daemon=True)
    watcher.start()
    return watcher


def _close_parent_ends() -> None:
    """A forked process inherits these, and would keep the pipes open after the parent's death."""
    for parent_end in list(_parent_ends):
        parent_end.close()


os.register_at_fork(after_in_child=_close_parent_ends)
