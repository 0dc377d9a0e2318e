"""One step's `collect`, as it runs in a thread beside training.

It starts once the step before it has been sampled, so that the servers need not wait for slow
rewards. Its completions are held back until that step has been scored too, so the steps are scored
one at a time and in order.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NoReturn

from nemo_like.algorithms.base import Algorithm, Experience
from nemo_like.errors import UserError
from nemo_like.interfaces import Episodes, FrozenModels, Models, Request, Sampling
from nemo_like.sample import Trajectory


class InFlight:
    """It is also the `Sampler` that its `collect` sees."""

    def __init__(
        self, algorithm: Algorithm, models: Models, staleness: int, previous: "InFlight | None"
    ) -> None:
        self.staleness = staleness
        self.sampled: Future[None] = Future()  # It will ask no more of the sampler.
        self.collected: Future[Experience] = Future()
        self._algorithm = algorithm
        self._models = models
        self._previous = previous
        self._calls = 0

    def collect(self, rows: Sequence[int], step: int) -> None:
        """A failure goes into the futures, and so does that of the step before."""
        busy = _BusyModel()
        models = Models(busy, self, FrozenModels(dict.fromkeys(self._models.frozen, busy)))
        try:
            if self._previous is not None:
                self._previous.sampled.result()
            experience = self._algorithm.collect(rows, step, models)
            self._wait_for_previous()
        except BaseException as error:
            if not self.sampled.done():
                self.sampled.set_exception(error)
            self.collected.set_exception(error)
            return
        if not self.sampled.done():
            self.sampled.set_result(None)
        self.collected.set_result(experience)

    def sample(
        self,
        requests: Sequence[Request],
        count: int,
        sampling: Sampling,
        episodes: Episodes | None = None,
    ) -> list[list[Trajectory]]:
        if self.sampled.done():  # The servers may be in the middle of an update by now.
            raise UserError(
                f"The algorithm sampled more than {self._calls} time(s) in `collect`. Declare how "
                "often it does in `calls` of its SamplingNeeds, or set rollout.max_staleness=0."
            )
        groups = self._models.sampler.sample(requests, count, sampling, episodes)
        self._calls += 1
        if self._calls == self._algorithm.config.needs.sampling.calls:
            self.sampled.set_result(None)
        self._wait_for_previous()
        return groups

    def update_weights(self, version: int) -> NoReturn:
        raise UserError("The algorithm called `update_weights`. Leave that to the training loop.")

    def _wait_for_previous(self) -> None:
        if self._previous is not None:
            self._previous.collected.result()
            self._previous = None  # Or the chain would keep every rollout of the run in memory.


class _BusyModel:
    def logprobs(self, *args: object, **kwargs: object) -> NoReturn:
        raise UserError(
            "The algorithm asked for logprobs in `collect`, which under rollout.max_staleness runs "
            "while the model is being trained. Ask in `update`, or set rollout.max_staleness=0."
        )

    divergences = logprobs
