"""The episodes of one call of the sampler, from their resets until they have been scored."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks
from nemo_like.data.chat.tokens import NO_TOKENS
from nemo_like.data.readers.rows import RowError
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import RunError
from nemo_like.interfaces import Key, Request
from nemo_like.rollout.episodes.episode import Episode, EpisodeSetup
from nemo_like.sample import Tokens, Trajectory
from nemo_like.user_code.messages import Call
from nemo_like.user_code.remote import Relay, Remote


class EpisodeSet:
    """See `nemo_like.interfaces.Episodes`. Each rank has one, with the episodes that it owns."""

    def __init__(
        self,
        setup: EpisodeSetup,
        data: Dataset,
        rows: Sequence[int],
        count: int,
        identity: tuple[int, ...],
    ) -> None:
        self._setup = setup
        self._pool = setup.toolbox.pool
        self._data = data
        self._rows = rows
        self._count = count
        self._identity = identity
        self._tasks: set[asyncio.Task] = set()  # Only the pool's loop uses this.
        self._problem: str | None = None  # It ends the run, once all ranks have heard of it.
        self._relay: Relay | None = None
        self.groups: dict[int, list[Episode]] = {}

    def begin(self, requests: Mapping[int, Request]) -> dict[int, Request]:
        for index in requests:
            row = int(self._rows[index])
            prompt = self._data.prompt(row)
            self.groups[index] = []
            for member in range(self._count):
                identity = (*self._identity, row, member)
                self.groups[index].append(Episode(self._setup, prompt, identity))
        with suppress(heartbeat.Interrupted):
            self._pool.run(self._begin_all())
        self._agree()
        return {index: _with_prompts(requests[index], self.groups[index]) for index in requests}

    def respond(self, key: Key, turn: Sequence[int]) -> Future[Tokens]:
        reply: Future[Tokens] = Future()
        reply.set_running_or_notify_cancel()

        async def respond() -> None:
            tokens = None
            try:
                tokens = await self._noting_problems(self.groups[key[0]][key[1]].respond(turn))
            finally:
                reply.set_result(NO_TOKENS if tokens is None else tokens)

        self._pool.submit(respond())
        return reply

    def finish(self, sampled: Sequence[Sequence[Trajectory]]) -> None:
        """All ranks call this when the sampler has returned."""
        self._agree()
        for index, group in self.groups.items():
            for episode, trajectory in zip(group, sampled[index], strict=True):
                episode.finish(trajectory)

    def environments(self, index: int) -> list[Remote]:
        """A group's, for a reward function."""
        assert self._relay is not None
        return [self._relay.remote((index, member)) for member in range(self._count)]

    def ask_environments(self, call: Call) -> dict[int, list[Any]]:
        """All at once. The results are by group."""

        async def ask(group: list[Episode]) -> list[Any]:
            return await asyncio.gather(*(episode.ask_environment(call) for episode in group))

        async def ask_all() -> list[list[Any]]:
            return await asyncio.gather(*map(ask, self.groups.values()))

        return dict(zip(self.groups, self._pool.run(ask_all()), strict=True))

    def close(self) -> None:
        """Ends the calls that are still running, and gives the environments back."""

        async def close() -> None:
            if self._relay is not None:
                self._relay.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for group in self.groups.values():
                for episode in group:
                    episode.release()

        self._pool.submit(close()).result()

    async def _begin_all(self) -> None:
        episodes = [episode for group in self.groups.values() for episode in group]
        work = [episode.begin() for episode in episodes]
        if episodes and self._setup.config.environment:
            work.append(self._open_relay())
        await asyncio.gather(*map(self._noting_problems, work))

    async def _open_relay(self) -> None:
        async def ask(key: Key, call: Call) -> Any:
            return await self._noting_problems(self.groups[key[0]][key[1]].ask_environment(call))

        self._relay = Relay(ask)
        try:
            await self._relay.open()
        except OSError as error:
            raise RunError(
                f"algorithm.environment needs a Unix socket in the temporary folder ({error}). Set "
                "TMPDIR to a local folder with a short path."
            ) from None

    async def _noting_problems(self, work: Any) -> Any:
        """A failure here, on the owner alone, must not leave the other ranks waiting."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await task
        except RunError as error:
            self._problem = self._problem or str(error)
        except RowError as error:
            self._problem = self._problem or f"An episode cannot go on, because {error}"
        except Exception as error:
            self._problem = self._problem or f"An episode cannot go on, because of {error!r}."
        return None

    def _agree(self) -> None:
        """A signal to the whole job also ends the tools' processes, and that is no failure."""
        states = from_all_ranks((heartbeat.should_interrupt(), self._problem))
        if any(should_stop for should_stop, _ in states):
            raise heartbeat.Interrupted
        for _, problem in states:
            if problem:
                raise RunError(problem)


def _with_prompts(request: Request, group: Sequence[Episode]) -> Request:
    prompts = [episode.prompt.input_ids for episode in group]
    starts = np.stack([prompt[: min(map(len, prompts))] for prompt in prompts])
    shared = int((starts == starts[0]).all(axis=0).cumprod().sum())
    endings = [prompt[shared:] for prompt in prompts]
    if not any(map(len, endings)):
        endings = []
    return replace(request, prompt=prompts[0][:shared], endings=endings)
