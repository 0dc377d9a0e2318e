"""An ordered `map` over forked processes, which end with their parent however it ends.

`Executor.map` would read all the items first, and a source's rows may not fit into memory.
"""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from nemo_like.errors import RunError
from nemo_like.lifeline import Lifeline, exit_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BY_DEFAULT = 16  # One process reads the files for all of them.
_FEW_ITEMS = 4  # Fewer items than this are done sooner than processes start.
_PARENTS_SIGNALS = (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)  # Workers ignore these.

_function: Callable[[Any], Any]  # In a worker.


def parallel_map(
    function: Callable[[Item], Result], items: Iterator[Item], workers: int | None
) -> Generator[Result, None, None]:
    """Holds only a few items at a time. Close it to stop the workers early."""
    if sys.platform != "linux":  # Elsewhere a fork is not safe.
        workers = 1
    workers = workers or min(len(os.sched_getaffinity(0)), _MOST_BY_DEFAULT)
    first = list(islice(items, _FEW_ITEMS))
    items = chain(first, items)
    if workers == 1 or len(first) < _FEW_ITEMS:
        yield from map(function, items)
        return
    lifeline = Lifeline()
    # A fork hands over the tokenizer as it is, and spares each worker seconds of imports.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start, (function, lifeline.child_end)
    )
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(_submit(pool, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError(
            "A process that tokenises the data was killed. If memory ran out, lower data.workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
        lifeline.cut()


def _submit(pool: ProcessPoolExecutor, item: Any) -> Future[Any]:
    """This may fork the workers. They start with these signals blocked, until they ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENTS_SIGNALS)
    try:
        return pool.submit(_call, item)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(function: Callable[[Any], Any], lifeline: Connection) -> None:
    global _function
    _function = function
    for number in _PARENTS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PARENTS_SIGNALS)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(lifeline)


def _call(item: Any) -> Any:
    return _function(item)
