"""The worker's side: make the calls that the rank sends, and report on each.

Calls run on the main thread, so that users' code can set signal handlers as in a plain script.
"""

import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

from nemo_like.user_code import fork_serving
from nemo_like.user_code.failures import as_failure
from nemo_like.user_code.messages import (
    TIMED_OUT,
    CallBatch,
    CallFinished,
    CallStarted,
    ForkRequest,
)
from nemo_like.user_code.seeding import Seeder


def serve(rank: Connection) -> None:
    sys.argv = rank.recv()
    seeder = Seeder()
    runner = _CallRunner(rank, seeder)
    try:
        while message := rank.recv():
            if not isinstance(message, ForkRequest):
                runner.run(message)
            elif own_connection := fork_serving.fork(rank):
                fork_serving.serve(own_connection, seeder)
                return
    except (EOFError, ConnectionError):  # The rank has gone.
        return
    fork_serving.wait_for_forks()


class _CallRunner:
    def __init__(self, rank: Connection, seeder: Seeder) -> None:
        self._rank = rank
        self._pid = os.getpid()
        self._seeder = seeder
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
                result = as_failure(error, self._pid)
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
            result = TIMED_OUT if limit.expired() else as_failure(error, self._pid)
        self._rank.send(CallFinished(number, result))
