"""The servers that a job still has, and what happens when one of them fails.

A server that fails once is not asked again. Each rank finds that out for itself, and carries on
with the other servers. The ranks then compare notes in `agree`, so that they all stop together.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks
from nemo_like.errors import RunError
from nemo_like.servers.kinds import Server, ServerError
from nemo_like.servers.launch import OwnServers

logger = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[Server], Awaitable[T]]

_POLL_S = 0.1
_LONGEST_PAUSE_S = 10  # Between two health checks of a server that is working.


class NoServerLeft(RunError):
    """It is raised on all ranks alike."""


class ServerPool:
    def __init__(self, servers: Sequence[Server], timeout_s: float, own: OwnServers) -> None:
        self._servers = servers
        self._timeout_s = timeout_s
        self._own = own
        self._lost: dict[str, str] = {}  # By URL, what went wrong.
        self._announced: set[str] = set()
        self._is_closed = False

    @property
    def live(self) -> list[Server]:
        return [server for server in self._servers if server.url not in self._lost]

    def ask_each(self, work: Work[T]) -> dict[str, T]:
        """The answers by URL, to work that should be quick. The servers take turns."""
        answers = {}
        for server in self.live:
            try:
                answers[server.url] = asyncio.run(_beating(self._in_time(work, server)))
            except ServerError as error:
                self._lost[server.url] = str(error)
        return answers

    def share_out(self, works: Mapping[int, Work[T]]) -> dict[int, T]:
        """Have each piece of work done by one server. A piece's number chooses that server.

        Some results are missing if no server is left, or if the run should stop.
        """
        results: dict[int, T] = {}

        async def do(server: Server, number: int) -> None:
            results[number] = await works[number](server)

        async def do_all(numbers: list[int], servers: list[Server]) -> None:
            async with asyncio.TaskGroup() as shares:
                for index, server in enumerate(servers):
                    if share := [number for number in numbers if number % len(servers) == index]:
                        pieces = [partial(do, server, number) for number in share]
                        shares.create_task(self._while_working(server, pieces))

        while (undone := sorted(works.keys() - results.keys())) and self.live:
            if heartbeat.should_interrupt():
                break
            asyncio.run(_beating(do_all(undone, self.live)))
        return results

    def wait_for_own_servers(self, limit_s: float) -> None:
        """Until those that this rank has started are ready, or the run should stop."""

        async def wait(server: Server) -> None:
            try:
                async with asyncio.timeout(limit_s):
                    while not (heartbeat.stop_requested() or await server.is_ready()):
                        if self._own.has_ended(server.url):
                            raise ServerError("ended before it was ready")
                        await asyncio.sleep(_POLL_S)
            except TimeoutError:
                self._lost[server.url] = f"was not ready after trainer.timeout_s={limit_s:g}"
            except ServerError as error:
                self._lost[server.url] = str(error)

        for server in self._servers:
            if self._own.runs(server.url):
                asyncio.run(_beating(wait(server)))

    def agree(self, stops_for_signal: bool = False) -> None:
        """All ranks call this. It raises on all of them if no server is left."""
        stop_requested = False
        for lost, is_requested in from_all_ranks((self._lost, heartbeat.stop_requested())):
            self._lost = self._lost | lost
            stop_requested |= is_requested
        # A scheduler's signal ends the servers too, and that is no failure.
        if stop_requested and (stops_for_signal or not self.live):
            raise heartbeat.Interrupted
        if new := sorted(self._lost.keys() - self._announced):
            self._give_up(new)
        if not self.live:
            causes = "".join(f"\n  {url} {cause}" for url, cause in self._lost.items())
            raise NoServerLeft(f"No rollout server is left.{causes}")

    def close(self) -> None:
        """A rollout that is still in flight will now lose its servers, which is no news."""
        self._is_closed = True

    def _give_up(self, urls: list[str]) -> None:
        remarks: dict[str, str] = {}
        for share in from_all_ranks({url: self._own.stop(url) for url in urls}):
            remarks |= {url: remark for url, remark in share.items() if remark}
        for url in urls:
            self._announced.add(url)
            self._lost[url] = f"{self._lost[url].rstrip('.')}.{remarks.get(url, '')}"
            if self.live and not self._is_closed:
                text = "Warning: the run goes on with %d rollout server(s), because %s %s"
                logger.info(text, len(self.live), url, self._lost[url])

    async def _in_time(self, work: Work[T], server: Server) -> T:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await work(server)
        except TimeoutError:
            raise ServerError(
                f"made no progress for rollout.timeout_s={self._timeout_s:g}"
            ) from None

    async def _while_working(
        self, server: Server, pieces: Sequence[Callable[[], Coroutine[Any, Any, None]]]
    ) -> None:
        """Run the pieces at once. They may take any time, as long as the server is working."""
        try:
            async with asyncio.TaskGroup() as group:
                watch = group.create_task(self._watch(server))
                tasks = {group.create_task(piece()) for piece in pieces}
                while tasks and not heartbeat.should_interrupt():
                    _, tasks = await asyncio.wait(tasks, timeout=_POLL_S)
                for task in (watch, *tasks):
                    task.cancel()
        except* ServerError as errors:
            self._lost[server.url] = str(errors.exceptions[0])

    async def _watch(self, server: Server) -> None:
        while True:
            await asyncio.sleep(min(self._timeout_s / 4, _LONGEST_PAUSE_S))
            await self._in_time(_wait_until_working, server)


async def _wait_until_working(server: Server) -> None:
    while not await server.is_working():
        await asyncio.sleep(5 * _POLL_S)


async def _beating(work: Coroutine[Any, Any, T]) -> T:
    """Waiting for a server has a limit of its own, so the job's watchdog need not end it."""
    task = asyncio.ensure_future(work)
    while not task.done():
        heartbeat.beat()
        await asyncio.wait([task], timeout=_POLL_S)
    return task.result()
