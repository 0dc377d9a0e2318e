"""The first half of each step: running the algorithm's `collect`, if possible ahead of its step.

With `rollout.max_staleness=N`, a thread collects the next N steps while the trainer updates. The
sampler gets new weights only when that thread has nothing left to do, so the schedule alone decides
which weights sample a step, and never the clock. The run's state moves on only when a step has been
trained, so a resume samples again whatever was in flight.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import NoReturn

import torch.distributed as dist

from nemo_like import collectives, heartbeat
from nemo_like.algorithms.base import Algorithm, Experience
from nemo_like.errors import UserError
from nemo_like.interfaces import FrozenModels, Models
from nemo_like.metrics import Metrics
from nemo_like.runtime.run_state import RunState
from nemo_like.servers.sampler import ServerSampler

Rows = Sequence[int]


class Collector:
    """All ranks call each method."""

    def __init__(
        self, algorithm: Algorithm, models: Models, state: RunState, max_staleness: int
    ) -> None:
        self.algorithm = algorithm
        self.models = models
        self._state = state
        self._max_staleness = max_staleness
        # For the next steps in order: what they will get, and how stale that will be.
        self._ahead: deque[tuple[Future[Experience], int]] = deque()
        self._thread = ThreadPoolExecutor(1, "collect")
        self._has_failed = False
        if max_staleness:  # Its collectives must not interleave with those of training.
            self._group = dist.new_group(backend="gloo", timeout=heartbeat.GROUP_TIMEOUT)

    def take(self, rows: Rows, later_rows: Iterator[Rows]) -> tuple[Experience, Metrics]:
        """What the next step learns from. `later_rows` are those of this job's steps after it."""
        step = self._state.step + 1
        if not self._ahead:
            self.update_sampler()
        started = time.perf_counter()
        if self._ahead:
            future, staleness = self._ahead.popleft()
            experience = future.result()
        else:
            with heartbeat.interruptible():
                experience, staleness = self.algorithm.collect(rows, step, self.models), 0
        waited_s = time.perf_counter() - started

        if not self._ahead:
            for distance, its_rows in enumerate(islice(later_rows, self._max_staleness), 1):
                if distance == 1:
                    self.update_sampler()
                future = self._thread.submit(self._collect_ahead, its_rows, step + distance)
                self._ahead.append((future, distance))
        if not isinstance(self.models.sampler, ServerSampler):
            return experience, {}
        return experience, {"rollout/staleness": staleness, "time/trainer_idle_s": waited_s}

    def update_sampler(self) -> None:
        """Give it the present weights, once the rollouts in flight have finished."""
        for future, _ in self._ahead:
            future.result()
        self.models.sampler.update_weights(self._state.updates)

    def sampler_metrics(self) -> Metrics:
        sampler = self.models.sampler
        return sampler.take_metrics() if isinstance(sampler, ServerSampler) else {}

    def close(self) -> None:
        """Rollouts are still in flight only after a signal, which soon ends them."""
        self._thread.shutdown()

    def _collect_ahead(self, rows: Rows, step: int) -> Experience:
        if self._has_failed:  # The earlier step will report it.
            raise heartbeat.Interrupted
        busy = _BusyModel()
        frozen = FrozenModels(dict.fromkeys(self.models.frozen, busy))
        models = replace(self.models, policy=busy, frozen=frozen)
        try:
            with collectives.within(self._group), heartbeat.interruptible():
                return self.algorithm.collect(rows, step, models)
        except BaseException:
            self._has_failed = True
            raise


class _BusyModel:
    def logprobs(self, *args: object, **kwargs: object) -> NoReturn:
        raise UserError(
            "The algorithm asked for logprobs in `collect`, which under rollout.max_staleness runs "
            "while the model is being trained. Ask in `update`, or set rollout.max_staleness=0."
        )
