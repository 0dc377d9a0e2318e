"""Episodes on a server: one request for each turn, with all the tokens so far as its prompt.

A group stays on one server, whose prefix cache then holds the earlier turns. If that server is
lost, another one takes each episode up where it stands, so that no tool is called twice.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from nemo_like.interfaces import Episodes, Key, Sampling
from nemo_like.models.architecture import Architecture
from nemo_like.sample import Tokens
from nemo_like.servers.completions import checked_completions
from nemo_like.servers.kinds import Completion, Server, ServerError


class ServerEpisode:
    def __init__(
        self, key: Key, prompt: Tokens, episodes: Episodes, model: Architecture, sampling: Sampling
    ) -> None:
        self._key = key
        self._prompt = prompt
        self._episodes = episodes
        self._model = model
        self._sampling = sampling
        self._tokens = np.empty(0, np.int32)
        self._turns: list[Completion] = []
        self._replies: list[slice] = []
        self._awaited: Future[Tokens] | None = None
        self._truncated: bool | None = None  # None until it has ended.

    async def play(self, server: Server) -> Completion:
        """To its end. Its turns and replies are returned as one completion."""
        while self._truncated is None:
            if self._awaited is None:
                await self._take_turn(server)
            else:
                self._add_reply(await asyncio.wrap_future(self._awaited))
        # The last turn's routing is that of the whole sequence.
        return replace(
            self._turns[-1],
            tokens=self._tokens,
            logprobs=np.concatenate([turn.logprobs for turn in self._turns]),
            truncated=self._truncated,
            weights_label=" ".join(sorted({turn.weights_label for turn in self._turns})),
            replies=self._replies,
        )

    @property
    def _room(self) -> int:
        return self._sampling.room_after(len(self._prompt)) - len(self._tokens)

    async def _take_turn(self, server: Server) -> None:
        context = np.concatenate([self._prompt, self._tokens])
        sampling = replace(self._sampling, max_new_tokens=self._room)
        [turn] = await checked_completions(self._model, context, 1, sampling, server)
        self._turns.append(turn)
        self._tokens = np.concatenate([self._tokens, turn.tokens])
        if turn.truncated:
            self._truncated = True
        else:
            self._awaited = self._episodes.respond(self._key, turn.tokens.tolist())

    def _add_reply(self, reply: Tokens) -> None:
        self._awaited = None
        if not 0 < len(reply) < self._room:
            self._truncated = len(reply) > 0
            return
        self._replies.append(slice(len(self._tokens), len(self._tokens) + len(reply)))
        self._tokens = np.concatenate([self._tokens, reply])


async def play_group(group: Sequence[ServerEpisode], server: Server) -> list[Completion]:
    try:
        async with asyncio.TaskGroup() as tasks:
            plays = [tasks.create_task(episode.play(server)) for episode in group]
    except* ServerError as errors:
        raise errors.exceptions[0] from None
    return [play.result() for play in plays]
