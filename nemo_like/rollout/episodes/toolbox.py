"""The worker that has imported a run's tools and environment, and the forks that call them."""

import logging
import secrets
from collections.abc import Callable
from contextlib import closing
from typing import Any

from nemo_like.errors import UserError
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes import hosting
from nemo_like.user_code.fork_pool import Fork, ForkPool
from nemo_like.user_code.messages import Call, Failure
from nemo_like.user_code.worker import Worker, describe_import_failure, import_limit_s

logger = logging.getLogger(__name__)


def read_schemas(config: RolloutConfig) -> list[dict[str, Any]]:
    schemas, remarks = _ask_once(config, hosting.describe)
    for remark in remarks:
        logger.info(remark)
    if isinstance(schemas, str):
        raise UserError(schemas)
    return schemas


class Toolbox:
    """Its worker starts with the first fork. Under TP or PP most ranks never need one."""

    def __init__(self, config: RolloutConfig) -> None:
        self._limit_s = import_limit_s(config.tool_timeout_s)
        self.pool = ForkPool(_worker(config))
        self.has_reward = bool(config.environment) and _ask_once(config, hosting.has_reward)

    async def take_fork(self) -> Fork | Failure:
        # Each fork has another seed, in case its environment draws a port or a folder's name.
        setup = Call(hosting.start_fork, (), seed=secrets.randbits(32))
        return await self.pool.take(setup, self._limit_s)


def _worker(config: RolloutConfig) -> Worker:
    setup = Call(hosting.load, (config.tools, config.environment), seed=0)
    return Worker(setup, import_limit_s(config.tool_timeout_s))


def _ask_once(config: RolloutConfig, question: Callable[[], Any]) -> Any:
    """In a worker of its own, so that the forks inherit nothing that the question leaves behind."""
    with closing(_worker(config)) as worker:
        answer = worker.start()
        if isinstance(answer, str):
            raise UserError(answer)
        if answer is None:
            [answer] = worker.run([Call(question, (), 0)], import_limit_s(config.tool_timeout_s))
    if isinstance(answer, Failure):
        raise _cannot_start(config, answer)
    return answer


def _cannot_start(config: RolloutConfig, failure: Failure) -> UserError:
    keys = [f"algorithm.{key}" for key in ("tools", "environment") if getattr(config, key)]
    limit_s = import_limit_s(config.tool_timeout_s)
    reason = describe_import_failure(failure, limit_s, "algorithm.tool_timeout_s")
    return UserError(f"{' and '.join(keys)}: cannot load {', '.join(config.tool_specs)}: {reason}.")
