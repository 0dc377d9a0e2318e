"""The `Model`: this rank's share of a model's weights, and the logprobs that they give.

The policy and the frozen models are all of this class. Updating the weights is the trainer's job
and decoding is the sampler's, so a job that only evaluates builds no optimizer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from numpy.typing import NDArray
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.config.lora import LoraConfig
from nemo_like.config.parallel import ParallelConfig
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.layers.adapters import adapters_off
from nemo_like.engine.layers.divergence import HeadInput, target_divergences
from nemo_like.engine.layers.lm_head import target_logprobs
from nemo_like.engine.layers.megatron_config import transformer_config
from nemo_like.engine.layers.megatron_stage import MegatronStage
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.transformers_stage.stage import TransformersStage
from nemo_like.engine.microbatches import ProcessedTargets
from nemo_like.engine.passes import Terms, run_passes
from nemo_like.engine.scheduling import BatchScheduler, PlacedBatch
from nemo_like.engine.state.initial_weights import adapt_and_map, load_buffers, load_weights
from nemo_like.engine.state.weight_mapping import ParameterMapping
from nemo_like.engine.teacher import Teacher
from nemo_like.errors import UserError
from nemo_like.interfaces import Batch, Divergences, Logprobs, Model, Targets
from nemo_like.models.adapters import InitialAdapters
from nemo_like.models.families import MegatronArchitecture
from nemo_like.models.source import ModelSource
from nemo_like.sample import Samples


@dataclass(frozen=True)
class ModelSetup:
    """Which weights are loaded, and how they are laid out."""

    source: ModelSource
    parallel: ParallelConfig
    lora: LoraConfig
    adapters: InitialAdapters
    dtype: torch.dtype
    recompute: bool


class MegatronModel:
    """See `nemo_like.interfaces.Policy`."""

    def __init__(self, setup: ModelSetup, scheduler: BatchScheduler) -> None:
        self.setup = setup
        self.scheduler = scheduler
        self.topology = scheduler.topology
        self.megatron_config = transformer_config(
            setup.source.architecture, setup.parallel, setup.dtype, setup.recompute
        )
        self.stages: list[Stage] = []  # One for each virtual pipeline stage.
        self.parameter_mappings: list[ParameterMapping] = []
        self._load_stages()
        # A trainer sets this, because its updates reach the other replicas in the background.
        self.wait_for_weights: Callable[[], None] | None = None
        self.teacher: Teacher | None = None

    def starting_model(self) -> Model:
        """It is read from the source's files, so it is the starting model after a resume too."""
        if self.setup.lora.rank:
            return _StartingModel(self)
        return _StartingModel(MegatronModel(self.setup, self.scheduler))

    @property
    def layers(self) -> list[int]:
        """The indices of those that this rank holds."""
        return [index for stage in self.stages for index in stage.layer_range]

    @property
    def routing_columns(self) -> int:
        """The width of a sample's routing on this rank."""
        return len(self.layers) * self.setup.source.architecture.experts_per_token

    @torch.no_grad()
    def logprobs(
        self, samples: Batch | Samples, temperature: float = 1.0, replays_routing: bool = True
    ) -> Logprobs:
        def logprobs_of(hidden: Tensor, targets: ProcessedTargets) -> Tensor:
            return self.score(hidden, targets, temperature).logprobs

        batch = self._placed(samples)
        return Logprobs(batch, *self._measure(batch, logprobs_of, replays_routing))

    @torch.no_grad()
    def divergences(self, samples: Batch | Samples, temperature: float = 1.0) -> Divergences:
        batch = self._placed(samples)
        taught = self.teacher_inputs(batch)

        def divergences_of(hidden: Tensor, targets: ProcessedTargets) -> Tensor:
            hidden = hidden.index_select(0, targets.rows)
            return self._divergences(hidden, next(taught), targets, temperature)

        return Divergences(batch, *self._measure(batch, divergences_of))

    def teacher_inputs(self, batch: PlacedBatch) -> Iterator[HeadInput]:
        """Run the teacher now. The last stage then gets its head's input for each microbatch."""
        if self.teacher is None:
            raise UserError("The algorithm asked for a divergence. Declare `teacher` in its needs.")
        return self.teacher.head_inputs(batch)

    def _placed(self, samples: Batch | Samples) -> PlacedBatch:
        if isinstance(samples, Sequence):
            return self.scheduler.place(samples, quick=True)
        assert isinstance(samples, PlacedBatch)
        return samples

    def _measure(
        self,
        batch: PlacedBatch,
        values_of: Callable[[Tensor, ProcessedTargets], Tensor],
        replays_routing: bool = True,
    ) -> tuple[dict[int, NDArray[np.float32]], NDArray[np.float64]]:
        """A forward pass that gives a value for each target: by sample, and each sample's sum."""
        by_microbatch: list[Tensor] = []

        def record(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            by_microbatch.append(values_of(hidden, targets))
            return {}

        if batch.global_valid_toks:
            self.prepare_inference()
            run_passes(
                self.stages,
                batch,
                record,
                interruptible=heartbeat.is_interruptible(),
                replays_routing=replays_routing,
            )
        raise_if_interrupted()
        held = _split_by_sample(by_microbatch, batch)
        sums = np.zeros(len(batch.target_counts))
        if self.topology.leads_loss:
            for number, values in held.items():
                sums[number] = values.sum(dtype=np.float64)
        if len(sums):
            dist.all_reduce(torch.from_numpy(sums))
        return held, sums

    def score(
        self,
        hidden: Tensor,
        targets: ProcessedTargets,
        temperature: float,
        needs_entropy: bool = False,
        taught: HeadInput | None = None,
    ) -> Targets:
        """From the last stage's hidden states to what a loss sees. `taught` is the teacher's."""
        stage = self.stages[-1]
        hidden = hidden.index_select(0, targets.rows)
        logprobs, entropy = target_logprobs(
            hidden,
            stage.head_weight,
            targets.tokens,
            stage.architecture.vocab,
            temperature,
            needs_entropy,
            self.topology.tp,
            stage.trained_head_rows,
            stage.logit_transform,
            keeps_logits=taught is None,
        )
        logprobs = self._from_all_cp_ranks(logprobs, targets)
        if entropy is not None:
            entropy = self._from_all_cp_ranks(entropy, targets)
        divergence = None
        if taught is not None:
            divergence = self._divergences(hidden, taught, targets, temperature)
        inputs = targets.loss_inputs
        return Targets(
            logprobs, entropy, inputs, targets.sample_of_target, targets.samples, divergence
        )

    def _divergences(
        self, hidden: Tensor, taught: HeadInput, targets: ProcessedTargets, temperature: float
    ) -> Tensor:
        """`hidden` has a row for each of this CP rank's targets."""
        assert self.teacher is not None
        stage = self.stages[-1]
        own = HeadInput(hidden, stage.head_weight, stage.logit_transform)
        divergences = target_divergences(
            own,
            taught,
            self.teacher.reverse,
            temperature,
            self.topology.tp,
            stage.trained_head_rows,
        )
        return self._from_all_cp_ranks(divergences, targets)

    def prepare_inference(self) -> None:
        self.set_training(False)
        # This cannot be left to the next forward pass, as a replica may have none to run.
        if self.wait_for_weights is not None:
            self.wait_for_weights()

    def set_training(self, training: bool) -> None:
        for stage in self.stages:
            if stage.training != training:
                stage.train(training)

    def _from_all_cp_ranks(self, values: Tensor, targets: ProcessedTargets) -> Tensor:
        """Every CP rank computes the whole loss, and differentiates only its own targets."""
        count = len(targets.sample_of_target)
        if self.topology.cp.size() == 1 or not count:
            return values
        spread = values.new_zeros(count).index_copy(0, targets.target_indices, values)
        return reduce_from_tensor_model_parallel_region(spread, group=self.topology.cp)

    def _load_stages(self) -> None:
        setup = self.setup
        stage_layers = setup.parallel.stage_layers
        assert stage_layers
        stage_class: type[MegatronStage | TransformersStage] = TransformersStage
        if isinstance(setup.source.architecture, MegatronArchitecture):
            stage_class = MegatronStage
        files = setup.source.weights()
        for chunk in range(setup.parallel.vpp):
            stage = stage_class(
                self.megatron_config, setup.source, self.topology, stage_layers, chunk
            )
            self.stages.append(stage)
            self.parameter_mappings += adapt_and_map(stage, setup.lora, setup.adapters.shapes)
            load_buffers(stage, files)
        load_weights(self.parameter_mappings, files, setup.adapters)


@dataclass(frozen=True)
class _StartingModel:
    """Under LoRA it is the policy with its adapters off, and takes no memory.

    It chooses its own experts, since the sampler's choices are those of other weights.
    """

    model: MegatronModel

    def logprobs(self, samples: Batch | Samples, temperature: float = 1.0) -> Logprobs:
        with adapters_off(self.model.stages):
            return self.model.logprobs(samples, temperature, replays_routing=False)


def _split_by_sample(
    by_microbatch: Sequence[Tensor], batch: PlacedBatch
) -> dict[int, NDArray[np.float32]]:
    """Only the last stage has any values. One copy takes them all to the host."""
    if not by_microbatch:
        return {}
    values = torch.cat(list(by_microbatch)).cpu().numpy()
    by_sample = {}
    for number in batch.own_samples:
        by_sample[number], values = np.split(values, [batch.target_counts[number]])
    return by_sample
