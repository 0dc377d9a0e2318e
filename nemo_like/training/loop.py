"""The one training loop that SFT and GRPO share."""

import logging
import math
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks, on_any_rank, own_rank
from nemo_like.data.store.order import BatchOrder, EpochOrder, Lookahead
from nemo_like.engine.state.checkpoint import load_state
from nemo_like.errors import Diverged, RunError
from nemo_like.interfaces import Metrics
from nemo_like.runtime import signals
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.devices import peak_tflops
from nemo_like.runtime.hardware import peak_memory_gb
from nemo_like.runtime.profiling import profiled
from nemo_like.runtime.report import Report
from nemo_like.runtime.run_state import RunState
from nemo_like.training.best import BestStep
from nemo_like.training.export import export
from nemo_like.training.job import Job
from nemo_like.training.ranks import make_algorithm, make_policy, try_largest_microbatch
from nemo_like.training.saver import Saver
from nemo_like.training.schedule import learning_rate

logger = logging.getLogger(__name__)


class Loop:
    """`state` is always that of the last finished step, so that it can be saved at any moment."""

    def __init__(
        self, job: Job, state: RunState, total: int, run_dir: Path, device: torch.device
    ) -> None:
        self.job, self.config, self.state, self.total = job, job.config, state, total
        self.run_dir, self.checkpoints = run_dir, Checkpoints(run_dir)
        config, data = job.config, job.corpus.train
        self.algorithm = make_algorithm(job, total)
        self.last = min(total, config.trainer.stop_after or total)
        begun = EpochOrder(**state.begun_epoch) if state.begun_epoch else None
        order = BatchOrder(
            len(data), config.trainer.batch_size, config.data.shuffle, config.seed, begun
        )
        self.order = Lookahead(order, data.lengths, config.partition.lookahead)
        self.upcoming = self.draw_batch(state.position, state.pending)
        self.policy = make_policy(job, device)
        resumes = state.step in self.checkpoints.steps()
        if resumes:
            load_state(self.policy.optimizer, self.checkpoints.folder(state.step), state.updates)
        if device.type == "cuda":
            try_largest_microbatch(job, self.policy)
        self.peak_tflops = config.trainer.peak_tflops or peak_tflops(device)
        if device.type == "cuda" and self.peak_tflops is None:
            logger.info("This GPU's peak is unknown. Set trainer.peak_tflops to log train/mfu.")
        self.checkpoints.tidy(state.step)
        self.saver = Saver(job, state, self.policy.optimizer, self.checkpoints, device)
        self.best = BestStep(job, state)
        self.report = Report(config, run_dir, state, total, own_rank() == 0, resumes)

    def run(self, model_dir: Path) -> None:
        state, first_step = self.state, self.state.step
        try:
            with suppress(heartbeat.Interrupted):
                self.train()
        except Exception as error:
            is_worth_saving = self.has_learnt and not isinstance(error, Diverged)
            self.saver.save_before_failing(error, is_worth_saving)
            raise
        is_signalled = state.step < self.last or state.validation_due
        if is_signalled and own_rank() == 0:
            signals.announce_stop()
        if state.step:
            self.saver.save()
        self.job.planner.close()
        self.saver.wait()
        if state.step >= self.total and not is_signalled:
            export(self.checkpoints.folder(state.step), model_dir, self.config)
            self.report.finish(f"Finished {state.step} steps. The model is in {model_dir}")
            return
        if is_signalled and own_rank() == 0:
            signals.mark_stopped(self.config.trainer.stop_marker, state.step - first_step)
        cause = "a signal" if is_signalled else "trainer.stop_after"
        outcome = f"Saved step {state.step} and stopped" if state.step else "Stopped before step 1"
        self.report.finish(f"{outcome} for {cause}. run_dir={self.run_dir} resumes.")

    def train(self) -> None:
        """Returns early for a signal."""
        config, state = self.config, self.state
        has_validation = self.job.corpus.validation is not None
        state.validation_due = has_validation and (state.validation_due or state.step == 0)
        if self.best.needs_starting_score() or state.validation_due:
            self.validate()
        while state.step < self.last:
            if on_any_rank(heartbeat.stop_requested())[0]:
                return
            with self.profiler():
                row = self.step()
            validates = _is_due(state.step, config.trainer.validate_every)
            state.validation_due = has_validation and (validates or state.step == self.total)
            self.report.keep("train", state.step, self.algorithm.records)
            self.report.log(row, more_follows=state.validation_due)
            self.stop_if_diverged()
            if state.step == self.total:
                require_rewards(state)
            # Before the validation, which may take long, fail, or be killed.
            is_due = state.step == self.last or _is_due(state.step, config.checkpoint.every)
            if on_any_rank(is_due or self.saver.is_overdue or heartbeat.stop_requested())[0]:
                self.saver.save()
            if state.validation_due:
                self.validate()

    @property
    def has_learnt(self) -> bool:
        return self.state.step > self.state.unscored_steps

    def step(self) -> Metrics:
        state, started = self.state, time.perf_counter()
        step, (rows, pending) = state.step + 1, self.upcoming
        heartbeat.beat()
        if step < self.last:
            self.upcoming = self.draw_batch(state.position + len(rows), pending)
        lr = learning_rate(self.config.optim, step, self.total, not self.config.new_tokens)
        metrics = self.algorithm.step(self.policy, rows, step, lr)
        optimizer = self.policy.optimizer
        state.step, state.updates = step, optimizer.updates
        state.position, state.pending = state.position + len(rows), pending
        made_no_update = not math.isfinite(metrics["train/grad_norm"])
        state.skipped += int(metrics.get("train/skipped_updates", made_no_update))
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if made_no_update else 0
        state.unscored_steps += metrics.get("reward/unscored") == 1
        waited = max(from_all_ranks(optimizer.snapshot_wait_s))
        seconds, optimizer.snapshot_wait_s = time.perf_counter() - started - waited, 0.0
        row = {
            "step": step,
            **metrics,
            "train/lr": lr,
            "train/skipped_updates": state.skipped,
            "train/tokens_per_s": metrics["train/tokens"] / seconds,
            "train/flops_per_s": metrics["train/flops"] / seconds,
            "time/step_s": seconds,
            "time/save_wait_s": waited,
            "memory/peak_gb": max(from_all_ranks(peak_memory_gb(self.config.device))),
        }
        if self.peak_tflops:
            peak = self.peak_tflops * 1e12 * self.job.world_size
            row["train/mfu"] = row["train/flops_per_s"] / peak
        return row

    def draw_batch(self, position: int, pending: list[int]) -> tuple[list[int], list[int]]:
        """The next rows, and the rest of their window. In SFT, planning for them starts now."""
        rows, pending = self.order.batch(position, pending)
        if not self.config.new_tokens:
            data = self.job.corpus.train
            self.job.planner.prepare(data.lengths[rows].tolist(), data.target_counts[rows].tolist())
        return rows, pending

    def profiler(self) -> AbstractContextManager[None]:
        step = self.state.step + 1
        if step != self.config.trainer.profile_step:
            return nullcontext()
        return profiled(self.run_dir / "profile", step, self.config.device == "cuda")

    def validate(self) -> None:
        """It is logged only if it was due, and not if it only starts a new comparison."""
        state, data = self.state, self.job.corpus.validation
        assert data is not None
        heartbeat.beat()
        with heartbeat.interruptible():
            metrics = self.algorithm.validate(self.policy, data, state.step)
        if state.validation_due:
            self.report.keep("validation", state.step, self.algorithm.records)
            self.report.amend(state.step, metrics)
        state.validation_due = False
        is_best = self.best.compare(metrics)
        if self.saver.is_saved:
            self.saver.add_validation()
        elif is_best:
            self.saver.save()

    def stop_if_diverged(self) -> None:
        count, limit = self.state.skipped_in_a_row, self.config.trainer.max_skipped_updates
        # A run that ends sooner than the limit must not deliver a diverged model either.
        ends_so = self.state.step == self.total and count >= min(2, self.total)
        if count >= limit or ends_so:
            cause = f"trainer.max_skipped_updates={limit}" if count >= limit else "the run's last"
            raise Diverged(
                f"The gradient was not finite for {count} steps in a row ({cause}). Lower "
                "optim.lr, or try precision=fp32. The run_dir resumes from its last checkpoint."
            )
        if count and own_rank() == 0:
            logger.warning("Step %d made no update: its gradient is not finite.", self.state.step)


def require_rewards(state: RunState) -> None:
    if state.unscored_steps == state.step:
        raise RunError(
            f"No completion of the run's {state.step} step(s) got a reward, so nothing was learnt. "
            "Check algorithm.rewards, and that the rows have the columns that it reads."
        )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
