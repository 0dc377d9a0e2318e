"""The one training loop, which every algorithm shares.

It decides when to step, validate, save and stop, and sees to it that a signal or a failure loses no
finished step. The step itself is in `step.py`.
"""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.collectives import on_any_rank, own_rank
from nemo_like.engine.state.checkpoint import load_state
from nemo_like.errors import Diverged, RunError
from nemo_like.metrics import LOSS, Metric
from nemo_like.runtime import signals
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.profiling import profiled
from nemo_like.runtime.report import Reporter
from nemo_like.runtime.run_state import RunState
from nemo_like.servers.fleet import Fleet
from nemo_like.training.best import BestStep, export_best
from nemo_like.training.collector import Collector
from nemo_like.training.export import export
from nemo_like.training.job import Job
from nemo_like.training.ranks import (
    load_policy,
    make_algorithm,
    make_models,
    make_trainer,
    try_largest_microbatch,
)
from nemo_like.training.reference_pass import ReferencePass
from nemo_like.training.saver import Saver
from nemo_like.training.step import SPEED_METRICS, StepRunner

logger = logging.getLogger(__name__)


class Loop:
    """`state` is always that of the last finished step, so that it can be saved at any moment."""

    def __init__(
        self,
        job: Job,
        state: RunState,
        total_steps: int,
        run_dir: Path,
        device: torch.device,
        fleet: Fleet | None = None,
    ) -> None:
        self.job = job
        self.config = config = job.config
        self.state = state
        self.run_dir = run_dir
        self.total_steps = total_steps
        self.last_step = min(total_steps, config.trainer.stop_after or total_steps)
        self.checkpoints = Checkpoints(run_dir)

        # The algorithm comes first, so that it can refuse its settings before any weights load.
        self.algorithm = make_algorithm(job, total_steps)
        self.steps = StepRunner(job, state, total_steps, self.last_step, device)
        policy = load_policy(job, device)
        self.trainer = make_trainer(job, policy)
        self.models = make_models(job, policy, fleet)
        self.collector = Collector(self.algorithm, self.models, state, config.rollout.max_staleness)
        if device.type == "cuda":
            try_largest_microbatch(job, self.trainer)
        # Until a checkpoint is loaded the policy is the starting model, so that needs no copy.
        self.reference_pass = ReferencePass(job, self.algorithm.context.reference, run_dir, state)
        with suppress(heartbeat.Interrupted):  # `train` then returns at once.
            self.reference_pass.run(policy, self.steps.rows_of_steps())
        resumes = state.step in self.checkpoints.steps()
        if resumes:
            load_state(self.trainer.optimizer, self.checkpoints.folder(state.step), state.updates)

        self.checkpoints.tidy(state.step)
        self.saver = Saver(job, state, self.trainer.optimizer, self.checkpoints, device)
        self.best = BestStep(job, state)
        results = [Metric(LOSS, headline="loss {:z.4f}"), *config.algorithm.needs.metrics]
        self.reporter = Reporter(
            config, run_dir, state, total_steps, results, SPEED_METRICS, resumes
        )

    @property
    def is_signalled(self) -> bool:
        """Once `train` has returned: whether a signal has cut it short."""
        return self.state.step < self.last_step or self.state.validation_due

    def run(self, model_dir: Path) -> None:
        first_step = self.state.step
        try:
            with suppress(heartbeat.Interrupted):
                self.train()
        except Exception as error:
            has_learnt = self.state.step > self.state.unscored_steps
            self.saver.save_before_failing(error, has_learnt and not isinstance(error, Diverged))
            raise
        self.collector.close()
        outcome = self.finish(model_dir, self.state.step - first_step)
        if self.config.checkpoint.best and self.state.best:
            folder = None
            if not self.is_signalled:  # A scheduler leaves little time.
                folder = export_best(self.state, self.run_dir, self.config)
            self.reporter.name_best(self.state.best, folder)
        self.reporter.finish(outcome, self.steps.tokens_per_s)

    def train(self) -> None:
        """Returns early for a signal."""
        config, state = self.config, self.state
        has_validation = self.job.corpus.validation is not None
        state.validation_due = has_validation and (state.validation_due or state.step == 0)
        if not self.reference_pass.is_complete:
            return
        self.collector.update_sampler()  # Step 1's time is not to include a server's start.
        if self.best.needs_starting_score() or state.validation_due:
            self.validate()
        while state.step < self.last_step:
            if on_any_rank(heartbeat.stop_requested())[0]:
                return
            with self.profiler():
                metrics, records = self.steps.run(self.collector, self.trainer)
            metrics |= self.reference_pass.take_metrics()
            is_final = state.step == self.total_steps
            validates = is_final or _is_due(state.step, config.trainer.validate_every)
            state.validation_due = has_validation and validates
            self.reporter.keep("train", state.step, records)
            self.reporter.log(metrics, more_follows=state.validation_due)
            self.stop_if_diverged()
            if is_final:
                require_rewards(state)
            # Saving comes before the validation, which may take long, fail, or be killed.
            saves = state.step == self.last_step or _is_due(state.step, config.checkpoint.every)
            if on_any_rank(saves or self.saver.is_overdue or heartbeat.stop_requested())[0]:
                self.saver.save()
            if state.validation_due:
                self.validate()

    def validate(self) -> None:
        """It is logged only if it was due, and not if it only starts a new comparison."""
        state = self.state
        data = self.job.corpus.validation
        assert data is not None
        heartbeat.beat()
        self.collector.update_sampler()
        with heartbeat.interruptible():
            validation = self.algorithm.validate(data, state.step, self.models)
        if state.validation_due:
            self.reporter.keep("validation", state.step, validation.records)
            self.reporter.amend(state.step, validation.metrics)
        state.validation_due = False
        is_best = self.best.compare(validation.metrics)
        if self.saver.is_saved:
            self.saver.add_validation()
        elif is_best:
            self.saver.save()

    def finish(self, model_dir: Path, steps_of_this_job: int) -> str:
        """Save, and export if the run is complete. Returns what to tell the user."""
        state = self.state
        is_signalled = self.is_signalled
        if is_signalled and own_rank() == 0:
            signals.announce_stop()
        if state.step:
            self.saver.save()
        self.job.planner.close()
        self.saver.wait()
        if state.step >= self.total_steps and not is_signalled:
            export(self.checkpoints.folder(state.step), model_dir, self.config)
            return f"Finished {state.step} steps. The model is in {model_dir}"
        if is_signalled and own_rank() == 0:
            # A job that has only scored pairs has made progress too, and may be started again.
            only_scored = not steps_of_this_job and self.reference_pass.scored_pairs
            signals.mark_stopped(
                self.config.trainer.stop_marker, None if only_scored else steps_of_this_job
            )
        cause = "a signal" if is_signalled else "trainer.stop_after"
        outcome = f"Saved step {state.step} and stopped" if state.step else "Stopped before step 1"
        return f"{outcome} for {cause}. run_dir={self.run_dir} resumes."

    def profiler(self) -> AbstractContextManager[None]:
        step = self.state.step + 1
        if step != self.config.trainer.profile_step:
            return nullcontext()
        return profiled(self.run_dir / "profile", step, self.config.device == "cuda")

    def stop_if_diverged(self) -> None:
        count = self.state.skipped_in_a_row
        limit = self.config.trainer.max_skipped_updates
        # A run that ends sooner than the limit must not deliver a diverged model either.
        ends_diverged = self.state.step == self.total_steps and count >= min(2, self.total_steps)
        if count >= limit or ends_diverged:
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
