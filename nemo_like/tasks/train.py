"""`task=train`: the one loop that SFT and GRPO share."""

import copy
import logging
import math
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from transformers import set_seed

from nemo_like.algorithms.base import Algorithm
from nemo_like.algorithms.schedule import learning_rate
from nemo_like.collectives import from_all_ranks, on_any_rank, own_rank
from nemo_like.config import Config
from nemo_like.data.order import Lookahead
from nemo_like.engine.checkpoint import PendingSave, load_state
from nemo_like.errors import RunError, UserError
from nemo_like.models.export import write_description
from nemo_like.policy import Metrics
from nemo_like.runtime import signals, watchdog
from nemo_like.runtime.background import Background
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.devices import peak_tflops
from nemo_like.runtime.hardware import peak_memory_gb
from nemo_like.runtime.profiling import profiled
from nemo_like.runtime.report import Report
from nemo_like.runtime.run_dir import enter_run_dir
from nemo_like.runtime.run_state import RunState
from nemo_like.tasks.export import DESCRIPTION, check_replaceable, export, exported_step
from nemo_like.tasks.job import Job, prepare_job
from nemo_like.tasks.ranks import make_algorithm, make_policy, on_all_ranks, try_largest_microbatch
from nemo_like.tasks.resume import judged_by, starting_state

logger = logging.getLogger(__name__)

_SAVE_GRACE_S = 120  # How long a failing run waits for a save that it has already begun.


def run(config: Config) -> None:
    job = prepare_job(config)
    on_all_ranks(job, partial(train, job))


def train(job: Job, device: torch.device) -> None:
    config = job.config
    run_dir = enter_run_dir(config.run_dir)
    config.run_dir = str(run_dir)
    model_dir = Path(config.export.dir or run_dir / "hf").expanduser().absolute()
    checkpoints = Checkpoints(run_dir)
    checkpoint, exported = checkpoints.newest(), from_all_ranks(exported_step(model_dir))[0]
    if checkpoint is None and exported is not None:
        raise UserError(
            f"{model_dir} holds a trained model, and there is no checkpoint to resume from. "
            "Choose another run_dir, or move the model."
        )
    state = starting_state(job, checkpoint)
    total = job.total_steps(state.step, state.position)
    if state.step < total or exported != state.step:
        check_replaceable(model_dir)
    if state.step >= total:
        assert checkpoint is not None
        if exported != state.step:  # The last job ended between its checkpoint and its export.
            export(checkpoint, model_dir, config)
        logger.info(
            "This run is already finished, at step %d. Its model is in %s. To train on, raise "
            "trainer.max_steps or trainer.epochs.",
            state.step,
            model_dir,
        )
    elif state.step >= (config.trainer.stop_after or total):
        logger.info("This run has already reached trainer.stop_after. Remove it to go on.")
    else:
        loop = Loop(job, make_algorithm(job, total), state, total, checkpoints, device)
        try:
            loop.run(run_dir, model_dir)
        except Exception:
            loop.background.wait(_SAVE_GRACE_S)
            raise


class Loop:
    def __init__(
        self,
        job: Job,
        algorithm: Algorithm,
        state: RunState,
        total: int,
        checkpoints: Checkpoints,
        device: torch.device,
    ) -> None:
        self.job, self.config, self.algorithm = job, job.config, algorithm
        self.state, self.total, self.checkpoints = state, total, checkpoints
        self.last = min(total, job.config.trainer.stop_after or total)
        self.order = Lookahead(job.order, job.corpus.train.lengths, job.config.partition.lookahead)
        self.upcoming = self.draw_batch()
        self.policy = make_policy(job, device)
        if state.step:
            load_state(self.policy.optimizer, checkpoints.folder(state.step), state.updates)
        if device.type == "cuda":
            try_largest_microbatch(job, self.policy)
        self.peak_tflops = self.config.trainer.peak_tflops or peak_tflops(device)
        if device.type == "cuda" and self.peak_tflops is None:
            logger.info("This GPU's peak is unknown. Set trainer.peak_tflops to log train/mfu.")
        checkpoints.tidy(state.step)
        self.background = Background(device, self.config.trainer.timeout_s)
        self.saved_at = time.monotonic()

    def run(self, run_dir: Path, model_dir: Path) -> None:
        config, state = self.config, self.state
        report = Report(config, run_dir, state, self.total, writes=own_rank() == 0)
        if state.step == 0 and self.job.corpus.validation is not None:
            report.log({"step": 0, **self.validate(report)})
        signalled = False
        while state.step < self.last and not signalled:
            with self.profiler(run_dir):
                row = self.step()
            report.keep("train", state.step, self.algorithm.records)
            if state.step == self.total or _is_due(state.step, config.trainer.validate_every):
                row |= self.validate(report)
            report.log(row)
            self.stop_if_diverged()
            overdue = 0 < config.checkpoint.minutes * 60 <= time.monotonic() - self.saved_at
            signalled, overdue = on_any_rank(signals.stop_requested(), overdue)
            due = state.step == self.last or _is_due(state.step, config.checkpoint.every)
            if self.is_best(row) or due or overdue or signalled:
                self.save()
        self.job.planner.close()
        self.background.wait()
        if state.step == self.total:
            export(self.checkpoints.folder(state.step), model_dir, config)
            report.finish(f"Finished {state.step} steps. The model is in {model_dir}")
            return
        if signalled and own_rank() == 0:
            signals.mark_stopped(config.trainer.stop_marker)
        cause = "a signal" if signalled else "trainer.stop_after"
        report.finish(
            f"Saved step {state.step} and stopped for {cause}. run_dir={run_dir} resumes."
        )

    def step(self) -> Metrics:
        state, started = self.state, time.perf_counter()
        state.step += 1
        self.begin_work()
        rows, state.pending = self.upcoming
        state.position += len(rows)
        if state.step < self.last:
            self.upcoming = self.draw_batch()
        lr = learning_rate(self.config.optim, state.step, self.total)
        metrics = self.algorithm.step(self.policy, rows, state.step, lr)
        skipped = not math.isfinite(metrics["train/grad_norm"])
        state.skipped += skipped
        state.skipped_in_a_row = state.skipped_in_a_row + 1 if skipped else 0
        optimizer = self.policy.optimizer
        waited = max(from_all_ranks(optimizer.snapshot_wait_s))
        seconds, optimizer.snapshot_wait_s = time.perf_counter() - started - waited, 0.0
        row = {
            "step": state.step,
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

    def draw_batch(self) -> tuple[list[int], list[int]]:
        """The next rows, and the rest of their window. In SFT, planning for them starts now."""
        rows, pending = self.order.batch(self.state.position, self.state.pending)
        if not self.config.new_tokens:
            data = self.job.corpus.train
            self.job.planner.prepare(data.lengths[rows].tolist(), data.target_counts[rows].tolist())
        return rows, pending

    def profiler(self, run_dir: Path) -> AbstractContextManager[None]:
        step = self.state.step + 1
        if step != self.config.trainer.profile_step:
            return nullcontext()
        return profiled(run_dir / "profile", step, self.config.device == "cuda")

    def validate(self, report: Report) -> Metrics:
        if self.job.corpus.validation is None:
            return {}
        self.begin_work()
        metrics = self.algorithm.validate(self.policy, self.job.corpus.validation, self.state.step)
        report.keep("validation", self.state.step, self.algorithm.records)
        return metrics

    def begin_work(self) -> None:
        watchdog.made_progress()
        # Our own streams are seeded where they are used. This is for users' reward functions.
        set_seed(hash((self.config.seed, self.state.step, own_rank())) % 2**32)

    def stop_if_diverged(self) -> None:
        count, limit = self.state.skipped_in_a_row, self.config.trainer.max_skipped_updates
        if count >= limit:
            raise RunError(
                f"The gradient was not finite for {count} steps in a row "
                f"(trainer.max_skipped_updates={limit}). Lower optim.lr, or try precision=fp32; "
                "the same run_dir resumes from its last checkpoint."
            )
        if count and own_rank() == 0:
            logger.warning("Step %d made no update: its gradient is not finite.", self.state.step)

    def is_best(self, row: Metrics) -> bool:
        """Also records the row in the state if it is."""
        metric, best = self.config.checkpoint.best, self.state.best
        if metric is None or not any(name.startswith("val/") for name in row):
            return False
        sign = -1 if "loss" in metric else 1
        if not sign * row[metric] > (sign * best["value"] if best else -math.inf):
            return False
        self.state.best = {**judged_by(self.job), "value": row[metric], "step": self.state.step}
        return True

    def save(self) -> None:
        """Returns at once, unless the save before is still running."""
        watchdog.made_progress()
        self.background.wait()
        self.state.updates = self.policy.optimizer.updates
        tensors = PendingSave(self.policy.optimizer, self.config.checkpoint.buffer_gb * 2**30)

        def write(folder: Path) -> dict[str, int]:
            checksums = tensors.write(folder)
            if own_rank() == 0:
                corpus, source = self.job.corpus, self.job.source
                write_description(
                    folder / DESCRIPTION,
                    source,
                    corpus.stop_ids,
                    corpus.chat_template,
                    corpus.end_of_turn,
                )
            return checksums

        state, keep = copy.deepcopy(self.state), self.config.checkpoint.keep
        self.background.start(partial(self.checkpoints.save, state, write, keep))
        self.saved_at = time.monotonic()


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
