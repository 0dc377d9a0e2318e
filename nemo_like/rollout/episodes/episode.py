"""One episode on its owner: its environment, its tool calls and its transcript.

Its coroutines run on the fork pool's loop. Whatever goes wrong in a call becomes a reply that the
model reads. Only an environment that cannot be reset, or a fork that cannot start, ends the run.
"""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.tokens import NO_TOKENS
from nemo_like.data.chat.tool_replies import ToolReply
from nemo_like.errors import RunError
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes import hosting
from nemo_like.rollout.episodes.calls import ParsedCall
from nemo_like.rollout.episodes.chat import EpisodeChat, template_args
from nemo_like.rollout.episodes.counts import EpisodeCounts
from nemo_like.rollout.episodes.toolbox import Toolbox
from nemo_like.sample import Prompt, Tokens, Trajectory
from nemo_like.user_code.fork_pool import Fork
from nemo_like.user_code.messages import Call, Failure

_ATTEMPTS = 3  # To start a fork and reset its environment.
_CHARACTERS_IN_A_TOKEN = 32  # More than any real text has, on average.


@dataclass(frozen=True)
class EpisodeSetup:
    """What all the episodes of a run share."""

    config: RolloutConfig
    chat: EpisodeChat
    toolbox: Toolbox
    longest_prompt: int  # In tokens, with what `reset` adds.
    episodes_in_a_step: int


class Episode:
    def __init__(self, setup: EpisodeSetup, prompt: Prompt, identity: tuple[int, ...]) -> None:
        """`identity` alone seeds its environment and its calls."""
        self._setup = setup
        self._config = setup.config
        self._row = {"prompt": prompt.content, **prompt.columns}
        self._identity = identity
        self._fork: Fork | None = None  # With an environment, it keeps one until it is released.
        self._tokens: list[int] = []  # Its turns and replies so far.
        self._turn_start = 0  # Of its latest turn, in those.
        self.prompt = prompt
        self.messages: list[Message] = []
        self.counts = EpisodeCounts()

    async def begin(self) -> None:
        if not self._config.environment:
            return
        observation, is_cut = await self._start_fork()
        if not observation:
            return
        limit = self._setup.longest_prompt
        self.prompt = self._setup.chat.with_observation(self.prompt, observation, limit)
        if is_cut or len(self.prompt.input_ids) > limit:
            raise RunError(
                f"algorithm.environment: the text from `reset` makes a prompt longer than the "
                f"{limit:,} tokens that there is room for. Set data.max_length to hold the longest "
                "prompt and its completion, and raise packing.max_tokens if it is set."
            )

    async def respond(self, turn: Sequence[int]) -> Tokens:
        """See `nemo_like.interfaces.Episodes`."""
        calls = self._add_turn(turn)
        if not calls:
            return NO_TOKENS
        if self.counts.turns == self._config.max_turns:
            self.counts.is_out_of_turns = True
            return NO_TOKENS
        replies = []
        for call in calls:  # In order, as a call may change the environment for the next.
            replies.append(ToolReply(call.name, await self._reply_to(call), call.call_id))
        chat = self._setup.chat
        room = self._config.room_after(len(self.prompt.input_ids)) - len(self._tokens)
        has_stop_token = turn[-1] in chat.stop_ids
        tokens = chat.replies.encode(replies, template_args(self.prompt), has_stop_token, room)
        if len(tokens) < room:  # Otherwise the model never sees them.
            self._tokens += tokens.tolist()
            for reply in replies:
                self.messages.append({"role": "tool", "name": reply.name, "content": reply.text})
        return tokens

    def finish(self, trajectory: Trajectory) -> None:
        """The sampler has not handed over a turn that it had to cut off."""
        if last_turn := trajectory.completion_ids[len(self._tokens) :]:
            self._add_turn(last_turn)

    def last_turn(self, trajectory: Trajectory) -> tuple[Prompt, Trajectory]:
        """As a completion of its own, whose prompt is all that came before it."""
        if not self._turn_start:
            return self.prompt, trajectory
        earlier = np.array(self._tokens[: self._turn_start], np.int32)
        context = np.concatenate([self.prompt.input_ids, earlier])
        prompt = Prompt(context, [{"role": "tool", "content": ""}], {})
        return prompt, replace(trajectory, prompt_length=len(context))

    async def ask_environment(self, call: Call) -> Any:
        """For a reward, once the episode has ended."""
        assert self._fork is not None
        return await self._fork.call(call, self._config.reward_timeout_s)

    def release(self) -> None:
        if self._fork is not None:
            self._setup.toolbox.pool.give_back(self._fork)
            self._fork = None

    @property
    def _tool_tokens(self) -> int:
        return self._config.tool_tokens(len(self.prompt.input_ids))

    def _add_turn(self, turn: Sequence[int]) -> list[ParsedCall]:
        context = [*self.prompt.input_ids.tolist(), *self._tokens]
        message, calls = self._setup.chat.parser.parse(context, turn)
        self.messages.append(message)
        self.counts.turns += 1
        self._turn_start = len(self._tokens)
        self._tokens += turn
        return calls

    async def _reply_to(self, call: ParsedCall) -> str:
        self.counts.calls += 1
        names = self._setup.chat.tool_names
        result: hosting.Text | str  # Text alone says what went wrong.
        if call.problem:
            result = call.problem
        elif call.name not in names:
            result = f"Tool {call.name} not found. There are: {', '.join(names)}."
        else:
            result = await self._call(call)
        if isinstance(result, str):
            self.counts.failures += 1
            result = str({"error": result}), False  # As TRL writes it.
        text, is_cut = self._setup.chat.replies.cut(result[0], self._tool_tokens, result[1])
        self.counts.cut_replies += is_cut
        return text

    async def _call(self, call: ParsedCall) -> hosting.Text | str:
        if self._fork is None:
            await self._start_fork()
        assert self._fork is not None
        most_characters = _CHARACTERS_IN_A_TOKEN * self._tool_tokens
        # An environment's random streams go on from its reset, which may have seeded them itself.
        seed = None if self._config.environment else self._seed(self.counts.calls)
        request = Call(hosting.call, (call.name, call.arguments, most_characters), seed)
        started = time.perf_counter()
        result = await self._fork.call(request, self._config.tool_timeout_s)
        seconds = time.perf_counter() - started
        self.counts.tool_s += seconds
        self.counts.slowest_call_s = max(self.counts.slowest_call_s, seconds)
        if isinstance(result, Failure):
            self.counts.timeouts += result.timed_out
            self.counts.causes.setdefault(call.name, self._cause(result))
            result = result.message or self._told_to_model(result)
        if not self._config.environment:
            self.release()
        elif self._fork.has_ended:
            self.counts.has_lost_environment = True
            await self._start_fork()
            if isinstance(result, str):
                result += " The environment has been reset."
        return result

    async def _start_fork(self) -> hosting.Text:
        """Returns the text of the environment's `reset`."""
        for _ in range(_ATTEMPTS):
            self.release()
            result: Any = await self._setup.toolbox.take_fork()
            if not isinstance(result, Failure):
                self._fork = result
                result = await self._reset(result)
            if not isinstance(result, Failure):
                return result
        what = "algorithm.tools: a process for a call could not be started"
        if self._config.environment:
            what = f"algorithm.environment: {self._config.environment} could not be made and reset"
        raise RunError(f"{what}, in {_ATTEMPTS} attempts: {self._cause(result)}")

    async def _reset(self, fork: Fork) -> hosting.Text | Failure:
        if not self._config.environment:
            return "", False
        most_characters = _CHARACTERS_IN_A_TOKEN * self._setup.longest_prompt
        call = Call(hosting.reset, (self._row, most_characters), self._seed(0))
        return await fork.call(call, self._config.tool_timeout_s)

    def _seed(self, call_number: int) -> int:
        return zlib.crc32(f"{self._identity} {call_number}".encode())

    def _cause(self, failure: Failure) -> str:
        limit = f"it took over algorithm.tool_timeout_s={self._config.tool_timeout_s:g}"
        return limit if failure.timed_out else failure.reason

    def _told_to_model(self, failure: Failure) -> str:
        if failure.timed_out:
            return f"The tool took over {self._config.tool_timeout_s:g} seconds."
        return f"The tool failed: {failure.reason}."
