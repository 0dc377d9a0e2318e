"""The worker that has imported a run's tools and environment, and the forks that call them."""

import secrets
from contextlib import closing
from typing import Any

from nemo_like.errors import UserError
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes import hosting
from nemo_like.user_code.fork_pool import Fork, ForkPool
from nemo_like.user_code.messages import Call, Failure
from nemo_like.user_code.worker import Worker, describe_import_failure, import_limit_s


def read_schemas(config: RolloutConfig) -> list[dict[str, Any]]:
    """The launcher calls this before it forks the ranks, so it leaves no process or thread."""
    with closing(_start_worker(config)) as worker:
        limit_s = import_limit_s(config.tool_timeout_s)
        [schemas] = worker.run([Call(hosting.schemas, (), seed=0)], limit_s)
    if isinstance(schemas, Failure):
        raise _cannot_start(config, schemas)
    if isinstance(schemas, str):
        raise UserError(schemas)
    return schemas


class Toolbox:
    def __init__(self, config: RolloutConfig) -> None:
        self._config = config
        self._worker = _start_worker(config)
        self._is_used = False
        self.pool = ForkPool(self._worker)
        self.has_reward = bool(config.environment) and self.pool.run(self._has_reward())

    async def take_fork(self) -> Fork | Failure:
        # Each fork has another seed, in case its environment draws a port or a folder's name.
        setup = Call(hosting.start_fork, (), seed=secrets.randbits(32))
        return await self.pool.take(setup, import_limit_s(self._config.tool_timeout_s))

    def note_use(self, has_episodes: bool) -> None:
        """Under TP or PP most ranks never have any, and need no worker. It can start again."""
        self._is_used |= has_episodes
        if not self._is_used:
            self._worker.close()

    async def _has_reward(self) -> bool:
        fork = await self.take_fork()
        if isinstance(fork, Failure):
            raise _cannot_start(self._config, fork)
        answer = await fork.call(Call(hosting.has_reward, (), None), self._config.reward_timeout_s)
        self.pool.give_back(fork)
        if isinstance(answer, Failure):
            raise _cannot_start(self._config, answer)
        return answer


def _start_worker(config: RolloutConfig) -> Worker:
    setup = Call(hosting.load, (config.tools, config.environment), seed=0)
    worker = Worker(setup, import_limit_s(config.tool_timeout_s))
    problem = worker.start()
    if isinstance(problem, Failure):
        raise _cannot_start(config, problem)
    if problem:
        worker.close()
        raise UserError(problem)
    return worker


def _cannot_start(config: RolloutConfig, failure: Failure) -> UserError:
    keys = [f"algorithm.{key}" for key in ("tools", "environment") if getattr(config, key)]
    limit_s = import_limit_s(config.tool_timeout_s)
    reason = describe_import_failure(failure, limit_s, "algorithm.tool_timeout_s")
    return UserError(f"{' and '.join(keys)}: cannot load {', '.join(config.tool_specs)}: {reason}.")
