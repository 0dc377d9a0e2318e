"""One training step: draw its rows, let the algorithm collect and update, and write up its metrics.

It is the same for every algorithm. What happens between steps, such as validating and saving, is
in `loop.py`.
"""

import logging
import time
from collections.abc import Iterator

import torch

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks
from nemo_like.data.store.order import BatchOrder, EpochOrder, Lookahead
from nemo_like.engine.trainer import MegatronTrainer, StepTotals
from nemo_like.metrics import Metric, Metrics, plain_numbers, renamed_if_taken
from nemo_like.runtime.devices import peak_tflops
from nemo_like.runtime.hardware import peak_memory_gb
from nemo_like.runtime.report import ROLLOUTS_TABLE, Records
from nemo_like.runtime.run_state import RunState
from nemo_like.training.collector import Collector
from nemo_like.training.job import Job
from nemo_like.training.schedule import learning_rate

logger = logging.getLogger(__name__)

_TOKENS_PER_S = Metric("train/tokens_per_s", headline="{:,.0f} tokens/s")
_MFU = Metric("train/mfu", headline="{:.0%} of peak")
SPEED_METRICS = (_TOKENS_PER_S, _MFU)


class StepRunner:
    """Makes a run's steps, one for each call. It changes `state` only once a step has finished."""

    def __init__(
        self, job: Job, state: RunState, total_steps: int, last_step: int, device: torch.device
    ) -> None:
        """`last_step` is where this job stops, which may be before the run's end."""
        self._job = job
        self._state = state
        self._total_steps = total_steps
        self._last_step = last_step
        self._device = device
        config = job.config
        self._needs = config.algorithm.needs
        data = job.corpus.train
        begun = EpochOrder(**state.begun_epoch) if state.begun_epoch else None
        order = BatchOrder(
            len(data), config.trainer.batch_size, config.data.shuffle, config.seed, begun
        )
        self._order = Lookahead(order, data.lengths, config.partition.lookahead)
        self._upcoming = self._draw_rows(state.position, state.pending)
        self._peak_tflops = config.trainer.peak_tflops or peak_tflops(device)
        if device.type == "cuda" and self._peak_tflops is None:
            logger.info("This GPU's peak is unknown. Set trainer.peak_tflops to log train/mfu.")
        self._tokens = 0
        self._seconds = 0.0

    @property
    def tokens_per_s(self) -> float:
        """Over all the steps of this job."""
        return self._tokens / (self._seconds or 1)

    def run(self, collector: Collector, trainer: MegatronTrainer) -> tuple[Metrics, Records]:
        """The step's line of metrics, and any completions that are worth showing."""
        started = time.perf_counter()
        heartbeat.beat()
        state = self._state
        step = state.step + 1
        rows, pending = self._upcoming
        if step < self._last_step:
            self._upcoming = self._draw_rows(state.position + len(rows), pending)
        # A learning rate of 0 would waste a whole rollout, so sampling warms up from above it.
        from_zero = self._needs.sampling is None
        lr = learning_rate(self._job.config.optim, step, self._total_steps, from_zero)

        later_rows = self._later_rows(step, state.position + len(rows), pending)
        experience, of_collector = collector.take(rows, later_rows)
        trainer.begin_step(lr)
        own_metrics = collector.algorithm.update(experience.data, collector.models, trainer)
        totals = trainer.end_step()
        optimizer = trainer.optimizer

        state.step = step
        state.updates = optimizer.updates
        state.position += len(rows)
        state.pending = pending
        state.skipped += totals.skipped_updates
        made_no_update = totals.skipped_updates == totals.updates
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if made_no_update else 0
        state.unscored_steps += experience.is_unscored

        save_wait_s = max(from_all_ranks(optimizer.snapshot_wait_s))
        optimizer.snapshot_wait_s = 0.0
        seconds = time.perf_counter() - started - save_wait_s
        line = {
            "step": step,
            "train/lr": lr,
            "train/skipped_updates": state.skipped,
            "time/save_wait_s": save_wait_s,
            **self._speed_and_memory(totals, seconds),
            **of_collector,
            **collector.sampler_metrics(),
        }
        from_algorithm = [experience.metrics, plain_numbers(own_metrics or {}), experience.logged]
        for metrics in (totals.log.reduced(), *from_algorithm):
            line |= renamed_if_taken(metrics, {*line, _MFU.name, ROLLOUTS_TABLE})
        return line, experience.records

    def rows_of_steps(self) -> Iterator[list[int]]:
        """Those of each step that this job has yet to make."""
        return self._later_rows(self._state.step, self._state.position, self._state.pending)

    def _draw_rows(self, position: int, pending: list[int]) -> tuple[list[int], list[int]]:
        """The next step's rows, and the rest of their lookahead window."""
        rows, pending = self._order.batch(position, pending)
        if self._needs.rows == "samples":  # Their lengths are known, so planning can start now.
            data = self._job.corpus.train
            lengths, targets = data.lengths[rows], data.target_counts[rows]
            self._job.planner.prepare(lengths.tolist(), targets.tolist())
        return rows, pending

    def _later_rows(self, step: int, position: int, pending: list[int]) -> Iterator[list[int]]:
        """Those of each of this job's steps after `step`, which leaves the data at `position`."""
        for _ in range(step, self._last_step):
            rows, pending = self._order.batch(position, pending)
            position += len(rows)
            yield rows

    def _speed_and_memory(self, totals: StepTotals, seconds: float) -> Metrics:
        self._tokens += totals.tokens
        self._seconds += seconds
        flops_per_s = totals.flops / seconds
        metrics = {
            _TOKENS_PER_S.name: totals.tokens / seconds,
            "train/flops_per_s": flops_per_s,
            "time/step_s": seconds,
            "memory/peak_gb": max(from_all_ranks(peak_memory_gb(self._device.type))),
        }
        if self._peak_tflops:
            metrics[_MFU.name] = flops_per_s / (self._peak_tflops * 1e12 * self._job.world_size)
        return metrics
