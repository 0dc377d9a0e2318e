"""The seconds of a whole step, put together from what the algorithm declares in its `Needs`.

The first minibatch is planned and timed, and stands for the others.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Self

from nemo_like.config import Config
from nemo_like.estimate.decoders import Decoders, decoders_of, model_bytes
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.generation_time import GenerationTimer
from nemo_like.estimate.gpu import Rates, rates_of, training_ranks
from nemo_like.estimate.steps import DrawnStep, StepLengths
from nemo_like.estimate.training_time import FORWARD, TEACHER, TrainingTimer
from nemo_like.estimate.updates import PlannedBatch


@dataclass(frozen=True)
class StepTime:
    gpus: int  # With those of the servers.
    training_s: float  # Forward and backward.
    optimizer_s: float
    logprobs_s: float  # The old ones, and those of frozen models.
    teacher_s: float
    reference_s: float  # It is spent before step 1, and only on the rows of one epoch.
    generation_s: float = 0.0
    weight_update_s: float = 0.0  # Sending the weights to the servers once.
    decoding_at_once: int = 0  # These two count completions, on the busiest replica or server.
    completions_per_decoder: int = 0
    staleness: int = 0

    @property
    def trainer_s(self) -> float:
        return self.training_s + self.optimizer_s + self.logprobs_s + self.teacher_s

    @property
    def step_s(self) -> float:
        if not self.staleness:
            return self.weight_update_s + self.generation_s + self.trainer_s
        return self.weight_update_s / self.staleness + max(self.generation_s, self.trainer_s)

    def hours(self, steps: StepLengths) -> float:
        scored_steps = min(steps.steps_in_run, steps.steps_in_epoch)
        return (steps.steps_in_run * self.step_s + scored_steps * self.reference_s) / 3600

    def figures(self, steps: StepLengths) -> dict[str, float]:
        """As estimates.json has them."""
        hours = self.hours(steps)
        totals = {"step_s": self.step_s, "hours": hours, "gpu_hours": hours * self.gpus}
        return totals | asdict(self)

    @classmethod
    def mean(cls, times: Sequence[Self]) -> Self:
        """The counts are those of the first."""
        means = {}
        for name in asdict(times[0]):
            if name.endswith("_s"):
                means[name] = fmean(getattr(time, name) for time in times)
        return replace(times[0], **means)  # type: ignore[arg-type]


def time_step(config: Config, facts: Facts, step: DrawnStep, minibatch: PlannedBatch) -> StepTime:
    """For a resolved config. `minibatch` is the step's first."""
    time = _time_trainer(config, facts, step, minibatch)
    if config.algorithm.needs.sampling is None:
        return time
    return with_generation(time, config, facts, step)


def _time_trainer(
    config: Config, facts: Facts, step: DrawnStep, minibatch: PlannedBatch
) -> StepTime:
    needs, rates = config.algorithm.needs, rates_of(config)
    assert config.parallel.dp
    timer = TrainingTimer(config, facts.model, rates)
    # How many such batches make up the step.
    batches = sum(step.lengths) / config.parallel.dp / minibatch.tokens_per_rank
    updates = needs.epochs * min(needs.minibatches, len(step.lengths) // needs.samples_per_row)
    scoring_passes = len(needs.frozen_models) + needs.scored_minibatches / needs.minibatches
    forward_s = teacher_s = 0.0
    if scoring_passes or needs.reference_logprobs:
        forward_s = batches * timer.seconds(minibatch, FORWARD)
    if facts.teacher:
        teacher_s = batches * replace(timer, model=facts.teacher).seconds(minibatch, TEACHER)
    training_s = batches * timer.seconds(minibatch, timer.training_work(minibatch))
    return StepTime(
        gpus=training_ranks(config),
        training_s=needs.epochs * training_s,
        optimizer_s=updates * timer.optimizer_seconds(),
        logprobs_s=scoring_passes * forward_s,
        teacher_s=needs.epochs * teacher_s,
        reference_s=needs.reference_logprobs * forward_s,
    )


def with_generation(time: StepTime, config: Config, facts: Facts, step: DrawnStep) -> StepTime:
    """The trainer's times stay. All else becomes that of this config's sampler."""
    rates, decoders = rates_of(config), decoders_of(config, facts)
    gpus, weight_update_s = training_ranks(config), 0.0
    if config.rollout.uses_servers:
        gpus += decoders.count * decoders.parallel.tp
        weight_update_s = model_bytes(config, facts.model) * _seconds_a_byte(
            config, decoders, rates
        )
        # A server keeps to one node if it can, wherever the training ranks lie.
        rates = replace(rates, node_ranks=min(decoders.parallel.tp, config.plan.node_gpus))
    generation = GenerationTimer(config, facts.model, decoders, rates).estimate(step)
    return replace(
        time,
        gpus=gpus,
        generation_s=generation.seconds,
        weight_update_s=weight_update_s,
        decoding_at_once=generation.at_once,
        completions_per_decoder=generation.completions,
        staleness=config.rollout.max_staleness,
    )


def _seconds_a_byte(config: Config, servers: Decoders, rates: Rates) -> float:
    """Rank 0 gathers the weights, and sends them to one server after another."""
    on_own_node = config.rollout.servers if config.rollout.starts_servers else 0
    gathering = 1 / rates.between(training_ranks(config))
    return gathering + on_own_node / rates.link + (servers.count - on_own_node) / rates.network
