"""The `Trainer`: gradients and optimizer steps for a model, and the metrics that describe them.

An algorithm may make several updates in one step. The trainer adds their metrics up as it goes, so
that no algorithm has to.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from megatron.core.distributed import finalize_model_grads
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.collectives import from_all_ranks
from nemo_like.config.training import OptimConfig
from nemo_like.engine.layers.balancing import balance_experts
from nemo_like.engine.layers.divergence import HeadInput
from nemo_like.engine.microbatches import ProcessedTargets, process_global_batch
from nemo_like.engine.model import MegatronModel
from nemo_like.engine.passes import Terms, run_passes
from nemo_like.engine.scheduling import Microbatches, PlacedBatch, require_same_on_all_ranks
from nemo_like.engine.state.initial_weights import load_pieces
from nemo_like.engine.state.optimizer import ShardedOptimizer
from nemo_like.engine.transfer import wait_for_compute
from nemo_like.errors import UserError
from nemo_like.interfaces import Batch, LossInputs, Objective, Targets, TargetValues
from nemo_like.metrics import LOSS, Metric, MetricLog, Metrics, Stopwatch, renamed_if_taken
from nemo_like.planning.packing import index_microbatches
from nemo_like.sample import Sample, Samples

_GRAD_NORM = "train/grad_norm"


@dataclass
class StepTotals:
    """What the updates of one step add up to."""

    log: MetricLog = field(default_factory=MetricLog)
    tokens: int = 0
    flops: float = 0.0
    updates: int = 0
    skipped_updates: int = 0  # Their gradient was not finite.


@dataclass(frozen=True)
class _RankReport:
    """What one rank tells the others after an update."""

    dp_rank: int
    seconds: Metrics
    sums: Metrics  # Of its DP rank. They are empty on all but one of that DP rank's ranks.
    computed_tokens: int
    flops: float


class MegatronTrainer:
    """See `nemo_like.interfaces.Trainer`. `begin_step` and `end_step` are for the training loop."""

    def __init__(
        self,
        model: MegatronModel,
        optim: OptimConfig,
        router_aux_coef: float = 0.0,
        declared_metrics: Sequence[Metric] = (),
    ) -> None:
        self.model = model
        self._topology = model.topology
        self._router_aux_coef = router_aux_coef
        self._reductions = {metric.name: metric.reduction for metric in declared_metrics}
        self.optimizer = ShardedOptimizer(model.stages, model.parameter_mappings, optim)
        model.wait_for_weights = self.optimizer.finish_gathering
        # These are lambdas, because megatron deep-copies its config and would copy a method's self.
        model.megatron_config.no_sync_func = lambda: self.optimizer.no_sync()
        model.megatron_config.finalize_model_grads_func = lambda models, _, **options: (
            self._reduce_gradients(models, **options)
        )
        if model.setup.dtype != torch.float32:
            # The master weights keep the digits that the model's own copy has rounded off.
            masters = (piece for piece, _ in self.optimizer.pieces("weight"))
            load_pieces(masters, model.setup.source.weights(), model.setup.adapters)
        self._computed_at = 0.0
        self.begin_step(lr=0.0)

    def begin_step(self, lr: float) -> None:
        """The updates from here on use this learning rate, and count towards a new step."""
        self._lr = lr
        self._totals = StepTotals()
        self._counted_batches: set[PlacedBatch] = set()

    def end_step(self) -> StepTotals:
        if not self._totals.updates:  # An empty update gives the step its metrics, all of them 0.
            self.update(self.place([]), Objective(_sum_of_logprobs))
        totals = self._totals
        self.begin_step(self._lr)
        return totals

    def place(self, samples: Samples, needed: Sequence[int] | None = None) -> PlacedBatch:
        return self.model.scheduler.place(samples, needed)

    def update(
        self, batch: Batch, objective: Objective, inputs: LossInputs | None = None
    ) -> Metrics:
        assert isinstance(batch, PlacedBatch)
        for name, values in (inputs or {}).items():
            if not isinstance(values, TargetValues):
                as_used = np.asarray(values, np.float32)
                require_same_on_all_ranks(f"values of the loss input {name}", as_used)
                if np.isnan(as_used).any():  # The update would be skipped as if it had diverged.
                    raise UserError(
                        f"The algorithm's loss input {name} holds NaN. Give a number for every "
                        "sample, also for a completion that has no reward."
                    )
        stopwatch = Stopwatch()
        started = self._computed_at = time.perf_counter()
        terms: list[Terms] = []
        metrics = {_GRAD_NORM: 0.0}
        # Without targets there is no gradient, and Adam's momentum must not move the weights.
        if batch.global_valid_toks:
            self.model.set_training(True)
            if self._router_aux_coef:
                metrics["train/router_aux_loss"] = self._balance_experts(batch)
            terms = self.compute_gradients(batch, objective, inputs, stopwatch)
            metrics[_GRAD_NORM] = self.optimizer.step(self._lr)
        wait_for_compute(self._topology.device)  # The update belongs to this step's time.
        seconds = {"compute_s": self._computed_at - started, "data_s": 0.0} | stopwatch.seconds
        return self._record(batch, metrics, from_all_ranks(self._report(batch, terms, seconds)))

    def compute_gradients(
        self,
        batch: PlacedBatch,
        objective: Objective,
        inputs: LossInputs | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> list[Terms]:
        """Forward, backward and the sum over replicas. Returns each microbatch's terms."""
        taught: Iterator[HeadInput | None] = repeat(None)
        if objective.needs_divergence:
            taught = self.model.teacher_inputs(batch)

        def terms_of(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            scored = self.model.score(
                hidden, targets, objective.temperature, objective.needs_entropy, next(taught)
            )
            return _checked(objective.terms(scored), scored)

        data = replace(batch.data, loss_inputs=self._by_sample(inputs or {}, batch))
        self.optimizer.zero_grad()
        return run_passes(
            self.model.stages,
            replace(batch, data=data),
            terms_of,
            trained=self.optimizer.models,
            straggler_timer=partial((stopwatch or Stopwatch()).timing, "data_s"),
        )

    def try_microbatches(self, microbatch_lengths: Sequence[Sequence[int]]) -> None:
        """Take the memory that training on samples of these lengths would, and change nothing."""
        rng = np.random.default_rng(0)
        vocab = self.model.setup.source.architecture.vocab
        lengths, numbers = index_microbatches(microbatch_lengths)
        samples = []
        for length in lengths:
            ids = rng.integers(vocab, size=length, dtype=np.int32)
            samples.append(Sample(ids, ids))
        microbatches: Microbatches = [[(number,) for number in members] for members in numbers]
        packing = self.model.scheduler.planner.packing
        batch = PlacedBatch(process_global_batch(samples), microbatches, packing)
        self.model.set_training(True)
        objective = Objective(_sum_of_logprobs)
        if self.model.teacher is not None:
            objective = Objective(_sum_of_divergences, needs_divergence=True)
        self.compute_gradients(batch, objective)

    def _by_sample(
        self, inputs: LossInputs, batch: PlacedBatch
    ) -> dict[str, Mapping[int, NDArray[np.float32]]]:
        """Each input as one value for each target of this rank's samples."""
        by_name: dict[str, Mapping[int, NDArray[np.float32]]] = {}
        counts = batch.target_counts
        for name, values in inputs.items():
            if isinstance(values, TargetValues):
                if values.batch is not batch:
                    raise ValueError(f"The loss input {name} was computed for another batch.")
                by_name[name] = values.held
            elif len(values) == len(counts):
                by_name[name] = {
                    number: np.full(counts[number], values[number], np.float32)
                    for number in batch.own_samples
                }
            else:
                raise ValueError(
                    f"The loss input {name} has {len(values)} values for {len(counts)} samples."
                )
        return by_name if self._topology.has_last_stage else {}

    @torch.no_grad()
    def _balance_experts(self, batch: PlacedBatch) -> float:
        count_choices = partial(run_passes, self.model.stages, batch, lambda hidden, targets: {})
        return balance_experts(self.model.stages, count_choices, self._router_aux_coef)

    def _reduce_gradients(self, models: list[torch.nn.Module], **options: Any) -> None:
        wait_for_compute(self._topology.device)
        self._computed_at = time.perf_counter()  # From here on a rank waits for the other replicas.
        # Given a token count, megatron would divide by it. The objective has already divided.
        finalize_model_grads(models, None, **options)
        for stage in self.model.stages:
            stage.finish_gradients()

    def _report(self, batch: PlacedBatch, terms: list[Terms], seconds: Metrics) -> _RankReport:
        dp_rank = self._topology.dp.rank()
        if not self._topology.leads_loss:
            return _RankReport(dp_rank, seconds, {}, 0, 0)
        sums = _sum_over_microbatches(terms)
        return _RankReport(dp_rank, seconds, sums, batch.own_computed_tokens, batch.own_flops)

    def _record(self, batch: PlacedBatch, metrics: Metrics, reports: list[_RankReport]) -> Metrics:
        """Add an update to the step's totals, and return its own metrics."""
        sums: Metrics = defaultdict(float)
        seconds: Metrics = {}
        for report in reports:
            for name, value in report.sums.items():
                sums[name] += value
            for phase, value in report.seconds.items():
                name = f"{phase}/dp_rank_{report.dp_rank}"
                seconds[name] = max(seconds.get(name, 0.0), value)
        is_made = math.isfinite(metrics[_GRAD_NORM])
        if not is_made:  # A step without an update has no norm, whether it was infinite or NaN.
            metrics[_GRAD_NORM] = math.nan
        of_batch = MetricLog()
        of_batch.extend(batch.description)
        computed_tokens = sum(report.computed_tokens for report in reports)
        of_batch.add({"train/computed_tokens": computed_tokens}, "sum")

        flops = sum(report.flops for report in reports)
        of_update = MetricLog()
        of_update.add({"train/flops": flops, **seconds}, "sum")
        metrics[LOSS] = sums.pop(LOSS, 0.0)
        taken = {*metrics, *of_batch.reduced(), *of_update.reduced()}
        for name, value in (metrics | renamed_if_taken(sums, taken)).items():
            reduction = self._reductions.get(name, "mean")
            weight = batch.needed_targets if reduction == "target_mean" else 1
            of_update.add({name: value}, reduction, weight * is_made)

        totals = self._totals
        totals.log.extend(of_update)
        totals.flops += flops
        totals.updates += 1
        totals.skipped_updates += not is_made
        if batch not in self._counted_batches:  # Token counts are of one pass over the samples.
            self._counted_batches.add(batch)
            totals.log.extend(of_batch)
            totals.tokens += sum(batch.data.lengths)
        return of_update.reduced() | of_batch.reduced()


def _sum_of_logprobs(targets: Targets) -> Terms:
    return {LOSS: targets.logprobs.sum()}


def _sum_of_divergences(targets: Targets) -> Terms:
    assert targets.divergence is not None
    return {LOSS: targets.divergence.sum()}


def _checked(terms: Terms, targets: Targets) -> Terms:
    """A user's own loss can return anything."""
    if not (isinstance(terms, dict) and LOSS in terms):
        raise UserError(f'The algorithm\'s objective must return a dict with the key "{LOSS}".')
    for name, value in terms.items():
        if not (isinstance(value, Tensor) and value.dim() == 0):
            raise UserError(f"The objective's term {name} must be a scalar tensor, such as a sum.")
    # A term such as torch.tensor(count) is on the host, and is later stacked with the others.
    device = targets.logprobs.device
    terms = {name: value.to(device, non_blocking=True) for name, value in terms.items()}
    if terms[LOSS].requires_grad:
        return terms
    if len(targets.logprobs):
        raise UserError(
            f"The objective's term {LOSS} has no gradient. Compute it from targets.logprobs, "
            "without .item() or .detach(). For a loss of 0, use 0 * targets.logprobs.sum()."
        )
    # megatron would skip the backward pass, in whose collectives the other ranks wait for this one.
    return terms | {LOSS: terms[LOSS] + targets.logprobs.sum()}


def _sum_over_microbatches(terms: Sequence[Terms]) -> Metrics:
    names: list[str] = []
    values: list[Tensor] = []
    for of_microbatch in terms:
        names += of_microbatch
        values += of_microbatch.values()
    sums: Metrics = {}
    if values:  # One copy to the host, which is the only wait for the device.
        for name, value in zip(names, torch.stack(values).tolist(), strict=True):
            sums[name] = sums.get(name, 0.0) + value
    return sums
