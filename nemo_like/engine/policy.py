"""The policy that algorithms see, on megatron-core's pipeline schedules."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks
from nemo_like.config import Config
from nemo_like.engine.decoding.generation import generate
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.layers.kernel_check import check_fast_kernels
from nemo_like.engine.layers.lm_head import target_logprobs
from nemo_like.engine.layers.lora import adapters_off
from nemo_like.engine.layers.router import balance_experts
from nemo_like.engine.layers.stage import Stage, transformer_config
from nemo_like.engine.microbatches import ProcessedTargets, process_global_batch
from nemo_like.engine.passes import Terms, run_passes
from nemo_like.engine.scheduling import Schedule, schedule_batch
from nemo_like.engine.state.optimizer import ShardedOptimizer
from nemo_like.engine.state.weights import Placement, add_adapters, load_pieces, load_weights, place
from nemo_like.engine.topology import connect, create_topology
from nemo_like.engine.transfer import wait_for_compute
from nemo_like.interfaces import (
    Completion,
    Item,
    Metrics,
    Objective,
    Request,
    Result,
    Sampling,
    Targets,
)
from nemo_like.models.adapters import InitialAdapters, initial_adapters
from nemo_like.models.source import ModelSource
from nemo_like.planning.bundles import Bundle
from nemo_like.planning.packing import numbered
from nemo_like.planning.planner import Planner
from nemo_like.sample import Sample


class MegatronPolicy:
    """See nemo_like.interfaces.Policy."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        planner: Planner,
        device: torch.device,
        adapters: InitialAdapters | None = None,
    ) -> None:
        self._config, self._source, self._planner = config, source, planner
        self._adapters = adapters or initial_adapters(source, config.lora, config.seed)
        self.topology = create_topology(config.parallel, device)
        if device.type == "cuda":
            connect(self.topology, source.architecture, config.parallel.vpp > 1)
        dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
        self._megatron_config = transformer_config(
            source.architecture, config.parallel, dtype, bool(config.trainer.recompute)
        )
        self.stages, placements = self._load_model()
        if device.type == "cuda" and dtype == torch.bfloat16:
            check_fast_kernels(self.stages[-1], planner.packing.max_tokens, config.needs_entropy)
        self._computed_at = 0.0
        if config.task == "eval":
            return
        self.optimizer = ShardedOptimizer(self.stages, placements, config.optim)
        # Lambdas, because megatron deep-copies its config and would copy a method's object.
        self._megatron_config.no_sync_func = lambda: self.optimizer.no_sync()
        self._megatron_config.finalize_model_grads_func = lambda models, _, **options: (
            self._reduce_gradients(models, **options)
        )
        if dtype != torch.float32:  # The masters keep the digits that the model's copy rounds off.
            masters = (piece for piece, _ in self.optimizer.pieces("weight"))
            load_pieces(masters, source.weights(), self._adapters)

    def generate(
        self, requests: Sequence[Request], count: int, sampling: Sampling
    ) -> list[list[Completion]]:
        self._prepare_inference(self.stages)
        max_tokens, layers = self._planner.packing.max_tokens, self._planner.pipeline.stage_layers
        return generate(self.stages, requests, count, sampling, max_tokens, layers)

    @torch.no_grad()
    def logprobs(
        self,
        samples: Sequence[Sample],
        temperature: float = 1.0,
        *,
        reference: bool = False,
        needed: Sequence[int] | None = None,
    ) -> Tensor:
        batch = process_global_batch(samples)
        result = torch.zeros(batch.global_valid_toks, device=self.topology.device)
        if not batch.global_valid_toks:
            return result.cpu()
        stages = self._reference if reference and not self._config.lora.rank else self.stages
        self._prepare_inference(stages)

        def record(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            logprobs = self._score(stages[-1], hidden, targets, temperature, False).logprobs
            if self.topology.leads_loss:
                result[targets.ids] = logprobs
            return {}

        plan = schedule_batch(batch, needed, self._planner, self._config, quick=True)
        with adapters_off(stages if reference else []):
            interruptible = heartbeat.is_interruptible()
            run_passes(stages, plan, self._planner.packing, record, interruptible=interruptible)
        raise_if_interrupted()
        dist.all_reduce(result)
        return result.cpu()

    def train_step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        lr: float,
        inputs: Mapping[str, Tensor] | None = None,
        needed: Sequence[int] | None = None,
    ) -> Metrics:
        batch = process_global_batch(samples, inputs)
        plan = schedule_batch(batch, needed, self._planner, self._config)
        _set_training(self.stages, True)
        started = self._computed_at = time.perf_counter()
        reports, norm, extra = [], 0.0, {}
        # Without targets there is no gradient, and Adam's momentum must not move the weights.
        if batch.global_valid_toks:
            if coefficient := self._config.model.router_aux_coef:
                count = partial(run_passes, self.stages, plan, self._planner.packing, lambda *_: {})
                with torch.no_grad():
                    extra["train/router_aux_loss"] = balance_experts(
                        self.stages, count, coefficient
                    )
            reports = self.compute_gradients(plan, objective)
            norm = self.optimizer.step(lr)
        wait_for_compute(self.topology.device)  # The update belongs to this step's time.
        metrics = plan.metrics | self._summarise(reports, self._computed_at - started)
        return {"train/loss": 0.0, "train/grad_norm": norm, **metrics, **extra}

    def compute_gradients(self, plan: Schedule, objective: Objective) -> list[Terms]:
        """Forward, backward and the sum over replicas. Returns each microbatch's terms."""

        def terms(hidden: Tensor, targets: ProcessedTargets) -> Terms:
            options = objective.temperature, objective.needs_entropy
            return objective.terms(self._score(self.stages[-1], hidden, targets, *options))

        self.optimizer.zero_grad()
        return run_passes(self.stages, plan, self._planner.packing, terms, self.optimizer.models)

    def try_microbatches(self, microbatches: Sequence[Sequence[int]]) -> None:
        """Take the memory that training on samples of these lengths would, and change nothing."""
        rng, samples = np.random.default_rng(0), []
        lengths, indices = numbered(microbatches)
        for length in lengths:
            ids = rng.integers(self._source.architecture.vocab, size=length, dtype=np.int32)
            samples.append(Sample(ids, ids))
        own: list[list[Bundle]] = [[(index,) for index in members] for members in indices]
        plan = Schedule(process_global_batch(samples), [own] * self.topology.dp.size(), {})
        if self._config.has_reference_model:
            _ = self._reference
        _set_training(self.stages, True)
        self.compute_gradients(plan, Objective(lambda one: {"train/loss": one.logprobs.sum()}))

    def map(
        self, function: Callable[[Sequence[Item]], Result], items: Sequence[Item]
    ) -> list[Result]:
        rank, size = self.topology.replicas.rank(), self.topology.replicas.size()
        share = items[len(items) * rank // size : len(items) * (rank + 1) // size]
        own = {rank: function(share)} if self.topology.leads_weights and share else {}
        results = {rank: result for found in from_all_ranks(own) for rank, result in found.items()}
        return [results[rank] for rank in sorted(results)]

    def _load_model(self) -> tuple[list[Stage], list[Placement]]:
        parallel, stages, placements = self._config.parallel, [], []
        assert parallel.stage_layers
        for chunk in range(parallel.vpp):
            stage = Stage(
                self._megatron_config, self._source, self.topology, parallel.stage_layers, chunk
            )
            if self._config.lora.rank:
                add_adapters(stage, self._config.lora, self._adapters.shapes)
            stages.append(stage)
            placements += place(stage, self._adapters.shapes)
        load_weights(placements, self._source.weights(), self._adapters)
        return stages, placements

    @cached_property
    def _reference(self) -> list[Stage]:
        """Read from the source's files, so it is the starting model after a resume too."""
        return self._load_model()[0]

    def _prepare_inference(self, stages: Sequence[Stage]) -> None:
        _set_training(stages, False)
        if self._config.task != "eval":
            # Gathering cannot wait for a forward pass here, as a replica may have none to run.
            self.optimizer.finish_gathering()

    def _score(
        self,
        stage: Stage,
        hidden: Tensor,
        targets: ProcessedTargets,
        temperature: float,
        needs_entropy: bool,
    ) -> Targets:
        def whole(values: Tensor) -> Tensor:
            """Every CP rank computes the whole loss, and differentiates only its own targets."""
            if self.topology.cp.size() == 1 or not len(targets.ids):
                return values
            spread = values.new_zeros(len(targets.ids)).index_copy(0, targets.slots, values)
            return reduce_from_tensor_model_parallel_region(spread, group=self.topology.cp)

        logprobs, entropy = target_logprobs(
            hidden.index_select(0, targets.rows),
            stage.head_weight,
            targets.tokens,
            stage.architecture.vocab,
            temperature,
            needs_entropy,
            self.topology.tp,
            stage.head_rows,
        )
        return Targets(
            logprobs=whole(logprobs),
            entropy=None if entropy is None else whole(entropy),
            sample_ids=targets.sample_ids,
            inputs=targets.loss_inputs,
        )

    def _reduce_gradients(self, models: list[torch.nn.Module], **options: Any) -> None:
        wait_for_compute(self.topology.device)
        self._computed_at = time.perf_counter()  # From here on a rank waits for the other replicas.
        # Given a token count, megatron would divide by it. The objective has already divided.
        finalize_model_grads(models, None, **options)

    def _summarise(self, reports: list[Terms], compute_s: float) -> Metrics:
        own = {}
        if reports and self.topology.leads_loss:
            table = torch.stack([torch.stack(list(report.values())) for report in reports])
            own = dict(zip(reports[0], table.double().sum(0).tolist(), strict=True))
        terms: Counter[str] = Counter()
        times: Metrics = {}
        for found, dp_rank, seconds in from_all_ranks((own, self.topology.dp.rank(), compute_s)):
            terms.update(found)
            name = f"compute_s/dp_rank_{dp_rank}"
            times[name] = max(times.get(name, 0.0), seconds)
        return {**terms, **times}


def _set_training(stages: Sequence[Stage], training: bool) -> None:
    for stage in stages:
        if stage.training != training:
            stage.train(training)
