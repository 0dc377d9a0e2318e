"""The `Model`: this rank's share of a model's weights, and the logprobs that they give.

The policy and its frozen reference are both of this class. Updating the weights is the trainer's
job and decoding is the sampler's, so a job that only evaluates builds no optimizer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from numpy.typing import NDArray
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.config.model import LoraConfig
from nemo_like.config.parallel import ParallelConfig
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.layers.linear import adapters_off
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
from nemo_like.interfaces import Batch, Logprobs, Model, Targets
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
    """See `nemo_like.interfaces.Model`."""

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
        if isinstance(samples, Sequence):
            samples = self.scheduler.place(samples, quick=True)
        batch = samples
        assert isinstance(batch, PlacedBatch)
        by_microbatch: list[Tensor] = []

        def record(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            by_microbatch.append(self.score(hidden, targets, temperature).logprobs)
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
            for number, logprobs in held.items():
                sums[number] = logprobs.sum(dtype=np.float64)
        if len(sums):
            dist.all_reduce(torch.from_numpy(sums))
        return Logprobs(batch, held, sums)

    def score(
        self,
        hidden: Tensor,
        targets: ProcessedTargets,
        temperature: float,
        needs_entropy: bool = False,
    ) -> Targets:
        """From the last stage's hidden states to what a loss sees."""
        stage = self.stages[-1]
        logprobs, entropy = target_logprobs(
            hidden.index_select(0, targets.rows),
            stage.head_weight,
            targets.tokens,
            stage.architecture.vocab,
            temperature,
            needs_entropy,
            self.topology.tp,
            stage.trained_head_rows,
            stage.logit_transform,
        )
        logprobs = self._from_all_cp_ranks(logprobs, targets)
        if entropy is not None:
            entropy = self._from_all_cp_ranks(entropy, targets)
        return Targets(
            logprobs, entropy, targets.loss_inputs, targets.sample_of_target, targets.samples
        )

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
