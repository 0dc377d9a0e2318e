"""The reward functions as a rank sees them: each is in a worker, and has its own keywords.

Users bring functions that were written for TRL or for verl. This module tells which kind each one
is, and turns a group into the calls that it expects.
"""

import copy
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from nemo_like.errors import UserError
from nemo_like.rewards import calling
from nemo_like.rewards.built_in import BUILT_IN
from nemo_like.rewards.calling import Scored, Signature
from nemo_like.rewards.reasoning import after_reasoning
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes import hosting
from nemo_like.rollout.episodes.episode_set import EpisodeSet
from nemo_like.user_code.messages import Call, Failure
from nemo_like.user_code.worker import Worker, describe_import_failure, import_limit_s

Arguments = dict[str, Any]

_TRL_KEYWORDS = (
    "prompts",
    "completions",
    "completion_ids",
    "reply_texts",
    "trainer_state",
    "log_extra",
    "log_metric",
)
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH_KEYWORDS = tuple(f"{name}s" for name in _VERL_KEYWORDS)


@dataclass(frozen=True)
class RewardQuery:
    """One group, as the rewards are asked about it."""

    arguments: Arguments  # TRL's keywords and the row's columns.
    texts: list[str]  # These two are for verl's functions.
    ground_truth: Any
    prefill: str  # How the row itself begins the reply.
    identity: tuple[int, ...]  # With a reward's name, this alone seeds its call.


def start_rewards(
    config: RolloutConfig, columns: Collection[str], environment_scores: bool = False
) -> dict[str, "Reward"]:
    """By name. The functions of one file or module share a worker, and so its state."""
    by_source = defaultdict(list)
    for spec in config.rewards:
        source, _, function = spec.rpartition(":")
        if not source and spec not in BUILT_IN:
            raise UserError(
                f"algorithm.rewards: {spec} is unknown. Use {', '.join(BUILT_IN)}, "
                "path/file.py:function or module:function."
            )
        by_source[source].append(function)
    started = {source: _start(source, names, config) for source, names in by_source.items()}
    rewards: dict[str, Reward] = {}
    for name, spec in zip(config.reward_names, config.rewards, strict=True):
        source, _, function = spec.rpartition(":")
        worker, signatures = started[source]
        if function not in signatures:
            raise UserError(f"algorithm.rewards: {source} has no function named {function}.")
        rewards[name] = reward = FunctionReward(name, spec, worker, signatures[function], config)
        reward.check_parameters(columns)
    if environment_scores:
        rewards[config.environment_reward_name] = EnvironmentReward(config)
    if not rewards:
        raise UserError(
            f"Nothing would score the episodes, as {config.environment} has no `get_reward`. Add "
            "one, or name a reward in algorithm.rewards, such as [exact_match]."
        )
    return rewards


def _start(
    source: str, functions: list[str], config: RolloutConfig
) -> tuple[Worker, dict[str, Signature]]:
    limit_s = import_limit_s(config.reward_timeout_s)
    worker = Worker(Call(calling.load, (source, functions), seed=0), limit_s)
    result = worker.start()
    if not isinstance(result, Failure):
        return worker, result
    reason = describe_import_failure(result, limit_s, "algorithm.reward_timeout_s")
    raise UserError(
        f"algorithm.rewards: cannot import {source or 'the built-in rewards'} for "
        f"{', '.join(functions)}: {reason}."
    )


class Reward(ABC):
    built_in: str | None = None

    @property
    def reads_answers(self) -> bool:
        return self.built_in not in (None, "format")

    @abstractmethod
    def score(
        self, queries: Sequence[RewardQuery], episodes: EpisodeSet | None
    ) -> list[Scored | str]:
        """For each of this rank's groups, its scores or what failed."""

    @abstractmethod
    def refusal(self, returned: str, size: int) -> UserError:
        """For something that it returned in place of scores."""


class EnvironmentReward(Reward):
    """Each episode's own `get_reward`."""

    def __init__(self, config: RolloutConfig) -> None:
        self._config = config

    def score(
        self, queries: Sequence[RewardQuery], episodes: EpisodeSet | None
    ) -> list[Scored | str]:
        assert episodes is not None
        by_group = episodes.ask_environments(Call(hosting.get_reward, (), seed=None))
        return [_join(by_group[index], self._config) for index in sorted(by_group)]

    def refusal(self, returned: str, size: int) -> UserError:
        return UserError(
            f"algorithm.environment: get_reward returned {returned}. Return a float or None."
        )


class FunctionReward(Reward):
    def __init__(
        self, name: str, spec: str, worker: Worker, signature: Signature, config: RolloutConfig
    ) -> None:
        self.name = name
        self.spec = spec
        self.worker = worker
        self.built_in = signature.built_in
        self._function = spec.rpartition(":")[2]
        self._signature = signature
        self._config = config
        # The names of its parameters tell whether it was written for TRL or for verl.
        names = set(signature.names)
        is_trl = bool(names & {"completions", "completion_ids"})
        is_unnamed_verl = self._function == "compute_score" and not names
        self._is_verl = not is_trl and ("solution_str" in names or is_unnamed_verl)
        self._is_verl_batch = not is_trl and "solution_strs" in names

    def check_parameters(self, columns: Collection[str]) -> None:
        available = {*_TRL_KEYWORDS, *columns}
        if self._config.environment:
            available.add("environments")
        if self._is_verl or self._is_verl_batch:
            available = set(_VERL_KEYWORDS if self._is_verl else _VERL_BATCH_KEYWORDS)
            if "answer" not in columns:
                available -= {"ground_truth", "ground_truths"}
        elif self.built_in == "format":
            return
        for name in self._signature.required:
            if name in available:
                continue
            cure = f"It can have: {', '.join(sorted(available))}."
            if name in ("answer", "ground_truth", "ground_truths") and "answer" not in columns:
                cure += " Name the column of the answers with data.columns.answer."
            elif name == "environments":
                cure += " Name their class with algorithm.environment."
            raise UserError(
                f"algorithm.rewards: {self.spec} needs `{name}`, and the data has no such "
                f"column. {cure}"
            )

    def score(
        self, queries: Sequence[RewardQuery], episodes: EpisodeSet | None
    ) -> list[Scored | str]:
        calls: list[Call] = []
        call_counts = []
        for query in queries:
            of_group = self._calls(query)
            calls += of_group
            call_counts.append(len(of_group))
        results = iter(self.worker.run(calls, self._config.reward_timeout_s))
        return [_join(list(islice(results, count)), self._config) for count in call_counts]

    def _calls(self, query: RewardQuery) -> list[Call]:
        """One for the group; for verl's `compute_score`, one for each completion."""
        size: int | None = len(query.arguments["completions"])
        if self._is_verl:
            size = None  # Each call returns one score, and not a list.
            argument_sets = [
                dict(zip(_VERL_KEYWORDS, row, strict=True)) for row in _verl_rows(query)
            ]
        elif self._is_verl_batch:
            columns = map(list, zip(*_verl_rows(query), strict=True))
            argument_sets = [dict(zip(_VERL_BATCH_KEYWORDS, columns, strict=True))]
        elif self.built_in:
            argument_sets = [self._built_in_arguments(query)]
        else:
            argument_sets = [query.arguments]
        calls = []
        for index, arguments in enumerate(argument_sets):
            if not self._signature.takes_any:
                arguments = {k: v for k, v in arguments.items() if k in self._signature.names}
            seed = zlib.crc32(f"{self.name} {query.identity} {index}".encode())
            calls.append(Call(calling.call, (self._function, arguments, size), seed))
        return calls

    def _built_in_arguments(self, query: RewardQuery) -> Arguments:
        replies = query.arguments["reply_texts"]
        if self.built_in == "format":
            return {"completions": replies, "pattern": self._config.format_regex}
        prefill = query.prefill
        # After a prefill such as "The answer is", the words to match are the model's own.
        if self.built_in != "math" and after_reasoning(prefill) is not None:
            replies = [reply.removeprefix(prefill) for reply in replies]
        return {"completions": replies, "answer": query.arguments["answer"]}

    def refusal(self, returned: str, size: int) -> UserError:
        if self._is_verl:
            cure = ". Return a float, or a dict with `score`."
        else:
            cure = f" for {size} completions. Return a list with a float or None for each."
        return UserError(f"algorithm.rewards: {self.spec} returned {returned}{cure}")


def _join(results: Sequence[Scored | Failure], config: RolloutConfig) -> Scored | str:
    """A group's calls as one."""
    parts = []
    for result in results:
        if isinstance(result, Failure):
            limit = f"it took over algorithm.reward_timeout_s={config.reward_timeout_s:g}"
            return limit if result.timed_out else result.reason
        parts.append(result)
    if len(parts) == 1:
        return parts[0]
    joined = Scored()
    for index, part in enumerate(parts):
        joined.scores += part.scores
        joined.refused = joined.refused or part.refused
        for key, [value] in part.details.items():
            joined.details.setdefault(key, [None] * len(parts))[index] = value
    return joined


def _verl_rows(query: RewardQuery) -> list[tuple[Any, ...]]:
    """The values of _VERL_KEYWORDS for each completion."""
    arguments = query.arguments
    source = arguments.get("data_source", [None])[0]
    extra_info = arguments.get("extra_info", [None])[0] or {}
    return [(source, text, query.ground_truth, copy.deepcopy(extra_info)) for text in query.texts]
