"""The first half of each step: running the algorithm's `collect`, if possible ahead of its step.

With `rollout.max_staleness=N`, threads collect the next N steps while the trainer updates. The
sampler gets new weights only when all of those steps have been sampled, so the schedule alone
decides which weights sample a step, and never the clock. The run's state moves on only when a step
has been trained, so a resume samples again whatever was in flight.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch.distributed as dist

from nemo_like import collectives, heartbeat
from nemo_like.algorithms.base import Algorithm, Experience
from nemo_like.interfaces import Models
from nemo_like.metrics import Metrics
from nemo_like.runtime.run_state import RunState
from nemo_like.servers.pool import NoServerLeft
from nemo_like.servers.sampler import ServerSampler
from nemo_like.training.in_flight import InFlight

Rows = Sequence[int]
T = TypeVar("T")

_THREADS = 2  # One step is scored while the next is sampled.


class Collector:
    """All ranks call each method."""

    def __init__(
        self, algorithm: Algorithm, models: Models, state: RunState, max_staleness: int
    ) -> None:
        self.algorithm = algorithm
        self.models = models
        self._state = state
        self._max_staleness = max_staleness
        self._ahead: deque[InFlight] = deque()  # The next steps, in order.
        self._threads = ThreadPoolExecutor(_THREADS, "collect")
        # A thread's collectives must not interleave with those of training, or of the other thread.
        self._groups = [
            dist.new_group(backend="gloo", timeout=heartbeat.GROUP_TIMEOUT)
            for _ in range(_THREADS if max_staleness else 0)
        ]
        self._waited_s = 0.0

    def take(self, rows: Rows, later_rows: Iterator[Rows]) -> tuple[Experience, Metrics]:
        """What the next step learns from. `later_rows` are those of this job's steps after it."""
        self._waited_s = 0.0
        if not self._max_staleness:
            self.update_sampler()
            started = time.perf_counter()
            with heartbeat.interruptible():
                experience = self.algorithm.collect(rows, self._state.step + 1, self.models)
            return experience, self._metrics(0, time.perf_counter() - started)

        if not self._ahead:
            self.update_sampler()
            self._start(rows, staleness=0, previous=None)
        current = self._ahead.popleft()
        if not self._ahead and (next_rows := list(islice(later_rows, self._max_staleness))):
            self._wait_for(current.sampled)
            self.update_sampler()
            previous = current
            for staleness, its_rows in enumerate(next_rows, 1):
                previous = self._start(its_rows, staleness, previous)
        experience = self._wait_for(current.collected)
        return experience, self._metrics(current.staleness, self._waited_s)

    def update_sampler(self) -> None:
        """Give it the present weights, once the steps that are ahead have been collected."""
        for step in self._ahead:
            self._wait_for(step.collected)
        self.models.sampler.update_weights(self._state.updates)

    def sampler_metrics(self) -> Metrics:
        sampler = self.models.sampler
        return sampler.take_metrics() if isinstance(sampler, ServerSampler) else {}

    def close(self) -> None:
        """Rollouts are still in flight only after a signal, which soon ends them."""
        self._threads.shutdown()

    def _start(self, rows: Rows, staleness: int, previous: InFlight | None) -> InFlight:
        step = self._state.step + 1 + staleness
        in_flight = InFlight(self.algorithm, self.models, staleness, previous)

        def collect() -> None:
            with collectives.within(self._groups[step % _THREADS]), heartbeat.interruptible():
                in_flight.collect(rows, step)

        self._threads.submit(collect)
        self._ahead.append(in_flight)
        return in_flight

    def _wait_for(self, future: Future[T]) -> T:
        started = time.perf_counter()
        try:
            return future.result()
        except NoServerLeft:
            # A scheduler's signal ends the servers too. Python notes a signal only in this thread,
            # so the other one may have missed it while this one was training.
            if collectives.on_any_rank(heartbeat.stop_requested())[0]:
                raise heartbeat.Interrupted from None
            raise
        finally:
            self._waited_s += time.perf_counter() - started

    def _metrics(self, staleness: int, waited_s: float) -> Metrics:
        if not isinstance(self.models.sampler, ServerSampler):
            return {}
        return {"rollout/staleness": staleness, "time/trainer_idle_s": waited_s}
