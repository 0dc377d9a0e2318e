"""The worker's side: make the calls that the rank sends, and report on each.

Calls run on the main thread, so that users' code can set signal handlers as in a plain script.
"""

import asyncio
import inspect
import os
import sys
import traceback
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

from nemo_like.user_code.messages import TIMED_OUT, CallBatch, CallFinished, CallStarted, Failure
from nemo_like.user_code.seeding import Seeder


def serve(rank: Connection) -> None:
    sys.argv = rank.recv()
    runner = _CallRunner(rank)
    try:
        while batch := rank.recv():
            runner.run(batch)
    except (EOFError, ConnectionError):  # The rank has gone.
        return


class _CallRunner:
    def __init__(self, rank: Connection) -> None:
        self._rank = rank
        self._pid = os.getpid()
        self._seeder = Seeder()
        # One loop serves the worker's whole life, as the clients that users keep are bound to it.
        self._loop = asyncio.new_event_loop()

    def run(self, batch: CallBatch) -> None:
        awaitables = {}
        for number, call in batch.calls.items():
            self._seeder.seed(call.seed)
            self._rank.send(CallStarted(number))
            try:
                result = call.function(*call.arguments)
            except BaseException as error:
                result = self._failure(error)
            if inspect.isawaitable(result):
                awaitables[number] = result
            else:
                self._rank.send(CallFinished(number, result))
        if awaitables:
            self._rank.send(CallStarted(None))
            tasks = [
                self._loop.create_task(self._finish(number, awaitable, batch.limit_s))
                for number, awaitable in awaitables.items()
            ]
            self._loop.run_until_complete(asyncio.gather(*tasks))

    async def _finish(self, number: int, awaitable: Awaitable[Any], limit_s: float) -> None:
        limit = asyncio.timeout(limit_s)
        try:
            async with limit:
                result = await awaitable
        except BaseException as error:
            result = TIMED_OUT if limit.expired() else self._failure(error)
        self._rank.send(CallFinished(number, result))

    def _failure(self, error: BaseException) -> Failure:
        if os.getpid() != self._pid:  # A fork of the user's is on its way out.
            raise error
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, SystemExit):
            # Name the line that began it, and not one inside argparse.
            frames[:] = [frame for frame in frames if not frame.filename.endswith("/argparse.py")]
            what = f"it called sys.exit({error.code!r})"
        else:
            what = repr(error)
        return Failure(f"{what:.1000} at {frames[-1].filename}:{frames[-1].lineno}")
