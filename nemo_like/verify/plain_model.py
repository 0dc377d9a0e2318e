"""What `task=verify` compares a job with: transformers and torch's AdamW, a sample at a time.

It runs on the CPU of one process, without packing or any of the engine's layers, so it cannot share
a fault with them.
"""

import inspect
import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from nemo_like import heartbeat
from nemo_like.algorithms.plain import BySample, PlainLoss, PlainScores
from nemo_like.config import Config
from nemo_like.config.lora import LoraConfig
from nemo_like.models.adapters import initial_adapters, token_lr_factor, token_rows_name
from nemo_like.models.architecture import Architecture
from nemo_like.models.balancing import balancing_loss_function
from nemo_like.models.skeleton import build_skeleton
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture
from nemo_like.sample import Sample
from nemo_like.verify.near_ties import ChooseRunnersUp, MisrouteNearTies
from nemo_like.verify.plain_adapters import attach_adapters
from nemo_like.verify.plain_loading import load_plain_model
from nemo_like.verify.records import Pieces


@dataclass(frozen=True)
class PlainResult:
    """Of a forward and backward pass over a batch."""

    logprobs: BySample
    loss_terms: Tensor  # They add up to the loss.
    gradients: dict[str, Tensor]  # In fp32 and unclipped, by the job's names for them.


class PlainModel:
    """It computes in `dtype`. A bf16 job's weights are rounded to bf16 in either case."""

    def __init__(
        self,
        config: Config,
        source: ModelSource,
        dtype: torch.dtype,
        teacher: ModelSource | None = None,
    ) -> None:
        self._config = config
        self._teacher: PlainModel | None = None
        if teacher is not None:
            self._teacher = PlainModel(replace(config, lora=LoraConfig()), teacher, dtype)
            self._teacher.round_weights()
        self._architecture = source.architecture
        self._model = load_plain_model(source, dtype)
        self.trained = self._add_adapters(source, dtype) or dict(self._model.named_parameters())
        self._kept_in_fp32 = _kept_in_fp32(source)
        self._misroutes = dtype == torch.bfloat16 and source.architecture.experts > 0
        arguments = inspect.signature(self._model.forward).parameters
        self._can_skip_logits = "logits_to_keep" in arguments

    def round_weights(self) -> None:
        for name, parameter in (*self._model.named_parameters(), *self.trained.items()):
            parameter.data.copy_(self._as_job_holds(name, parameter.data))

    def set_weights(self, masters: dict[str, Tensor]) -> None:
        for name, master in masters.items():
            self.trained[name].data.copy_(self._as_job_holds(name, master))

    def _as_job_holds(self, name: str, weight: Tensor) -> Tensor:
        if self._config.precision == "bf16" and name not in self._kept_in_fp32:
            return weight.bfloat16()
        return weight

    def score(self, sample: Sample, temperature: float) -> PlainScores:
        logits = self._logits(sample) / temperature
        logprobs = _log_softmax(logits)
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        tokens = torch.tensor(sample.labels[sample.target_positions + 1]).long()[:, None]
        divergence = self._divergence(logits, sample, temperature)
        return PlainScores(logprobs.gather(1, tokens)[:, 0], entropy, divergence)

    def _logits(self, sample: Sample) -> Tensor:
        """At each target's position."""
        heartbeat.beat()
        positions = torch.from_numpy(sample.target_positions)
        if self._can_skip_logits:
            return self._run(sample, logits_to_keep=positions).logits[0].float()
        return self._run(sample).logits[0, positions].float()

    def _divergence(self, logits: Tensor, sample: Sample, temperature: float) -> Tensor:
        needs = self._config.algorithm.needs.teacher
        if self._teacher is None or needs is None:
            return torch.zeros(len(logits))
        with torch.no_grad():
            teacher_logits = self._teacher._logits(sample) / temperature
        vocab = min(logits.size(1), teacher_logits.size(1))  # The rest is padding.
        student, teacher = _log_softmax(logits[:, :vocab]), _log_softmax(teacher_logits[:, :vocab])
        if needs.reverse:
            return (student.exp() * (student - teacher)).sum(-1)
        return (teacher.exp() * (teacher - student)).sum(-1)

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        by_sample = {}
        for number, sample in enumerate(samples):
            by_sample[number] = self.score(sample, temperature).logprobs
        return by_sample

    def differentiate(
        self, samples: Sequence[Sample], loss: PlainLoss, temperature: float
    ) -> PlainResult:
        """The gradients add up in fp32, whatever the model computes in."""
        totals = {name: torch.zeros(weight.shape) for name, weight in self.trained.items()}

        def backward(value: Tensor) -> None:
            gradients = torch.autograd.grad(value, list(self.trained.values()), allow_unused=True)
            for total, gradient in zip(totals.values(), gradients, strict=True):
                if gradient is not None:
                    total += gradient

        by_sample = {}
        loss_terms = []
        for number, sample in enumerate(samples):
            if len(sample.target_positions):
                scores = self.score(sample, temperature)
                terms = loss(number, scores)
                backward(terms.sum())
                by_sample[number] = scores.logprobs.detach()
                loss_terms.append(terms.detach())
        if self._config.model.router_aux_coef:
            backward(self._config.model.router_aux_coef * self._router_loss(samples))
        gradients = _as_in_job(totals, self._architecture)
        return PlainResult(by_sample, torch.cat(loss_terms), gradients)

    def _run(self, sample: Sample, **options: Any) -> Any:
        input_ids = torch.tensor(sample.input_ids).long()[None]
        is_known = input_ids < self._architecture.vocab

        def zero_unknown(table: torch.nn.Module, inputs: Any, rows: Tensor) -> Tensor:
            """A teacher reads zeros for an id that is only padding of the student's vocabulary."""
            return rows if is_known.all() else rows * is_known[..., None]

        with (
            self._model.get_input_embeddings().register_forward_hook(zero_unknown),
            MisrouteNearTies() if self._misroutes else nullcontext(),
            parametrize.cached(),  # Or each expert would compute its whole adapted stack.
        ):
            return self._model(input_ids=input_ids * is_known, use_cache=False, **options)

    def _router_loss(self, samples: Sequence[Sample]) -> Tensor:
        by_sample = []
        for sample in samples:
            output = self._run(sample, output_router_logits=True, logits_to_keep=1)
            by_sample.append(output.router_logits)
        by_layer: Any = tuple(torch.cat(layer) for layer in zip(*by_sample, strict=True))
        experts = self._architecture.experts
        top_k = self._architecture.experts_per_token
        loss_function = balancing_loss_function(self._model)
        assert loss_function is not None
        return loss_function(by_layer, experts, top_k)

    def _add_adapters(
        self, source: ModelSource, dtype: torch.dtype
    ) -> dict[str, torch.nn.Parameter]:
        """Returns the adapters, of which there are none without LoRA."""
        initial = initial_adapters(source, self._config.lora, self._config.seed)
        adapters = {}
        for name in initial.shapes:
            adapters[name] = torch.nn.Parameter(initial.read(name).to(dtype))
        self._model.requires_grad_(not adapters)
        attach_adapters(self._model, self._architecture, self._config.lora, adapters)
        return adapters


def _log_softmax(logits: Tensor) -> Tensor:
    return logits - logits.logsumexp(-1, keepdim=True)  # torch's own sums less exactly.


def _kept_in_fp32(source: ModelSource) -> set[str]:
    """The weights that transformers, and so the job, does not round when it computes in bf16."""
    weights = build_skeleton(source.hf_config, torch.bfloat16).named_parameters()
    return {name for name, weight in weights if weight.dtype == torch.float32}


class PlainTrainer:
    """`exact` computes in fp32. For a bf16 job, `rounded` shows what bf16 alone loses."""

    def __init__(self, config: Config, source: ModelSource, teacher: ModelSource | None) -> None:
        architecture = self._architecture = source.architecture
        self.exact = PlainModel(config, source, torch.float32, teacher)
        self.rounded: PlainModel | None = None
        self._has_experts = any(model.architecture.experts for model in (source, teacher) if model)
        self._masters: dict[str, Tensor] = dict(self.exact.trained)
        if config.precision == "bf16":
            self.rounded = PlainModel(config, source, torch.bfloat16, teacher)
            for name, weight in self.exact.trained.items():
                self._masters[name] = weight.detach().clone()
        self.exact.round_weights()
        optim = config.optim
        token_rows = (token_rows_name(architecture.embedding), token_rows_name(architecture.head))
        groups: list[dict[str, Any]] = []
        for name, master in self._masters.items():
            group = {"params": [master], "lr_factor": 1.0}
            if master.dim() == 1 or name.endswith("bias"):  # Norms and biases do not decay.
                group["weight_decay"] = 0.0
            if name in token_rows:
                group["lr_factor"] = token_lr_factor(architecture)
            groups.append(group)
        betas = optim.betas[0], optim.betas[1]
        self._optimizer = torch.optim.AdamW(groups, 0.0, betas, optim.eps, optim.weight_decay)

    def inexact_results(
        self, samples: Sequence[Sample], loss: PlainLoss, temperature: float
    ) -> list[PlainResult]:
        """What rounding alone can make of a batch. For a job in fp32 there are none."""
        if self.rounded is None:
            return []
        results = [self.rounded.differentiate(samples, loss, temperature)]
        if self._has_experts:
            with ChooseRunnersUp():
                results.append(self.exact.differentiate(samples, loss, temperature))
        return results

    def adopt_gradients(self, pieces: Pieces) -> dict[str, Tensor]:
        """Take the job's gradients for the next update, and return them by the job's names.

        Adam would turn the rounding in our own into steps of full size, and the two sides would
        then be compared at different weights.
        """
        gradients = {}
        for name, master in self._masters.items():
            master.grad = gradients[name] = torch.zeros_like(master)
        gradients = _as_in_job(gradients, self._architecture)
        for name, region, values in pieces:
            gradients[name][region] = values
        return gradients

    def distance(self, pieces: Pieces) -> float:
        """Between these pieces of the job's master weights and our own."""
        masters = {name: master.detach() for name, master in self._masters.items()}
        masters = _as_in_job(masters, self._architecture)
        squares = 0.0
        for name, region, values in pieces:
            squares += (masters[name][region] - values).double().square().sum().item()
        return math.sqrt(squares)

    def update(self, lr: float) -> None:
        """A bf16 job computes with its master weights rounded, and so these models do too.

        Small updates are then unseen for some steps, in which an fp32 model would run ahead.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self.rounded is not None:
            self.exact.set_weights(self._masters)
            self.rounded.set_weights(self._masters)


def _as_in_job(tensors: dict[str, Tensor], architecture: Architecture) -> dict[str, Tensor]:
    """transformers stacks the experts, and megatron's layers name each one. Gives views."""
    if isinstance(architecture, TransformersArchitecture):
        return tensors
    by_expert = {}
    for name, tensor in tensors.items():
        if stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name):
            prefix = stacked[1]
            projections = stacked[2].split("_")  # The gate and up projections are fused, too.
            for expert, fused in enumerate(tensor):
                chunks = fused.chunk(len(projections))
                for projection, values in zip(projections, chunks, strict=True):
                    by_expert[f"{prefix}.{expert}.{projection}_proj.weight"] = values
        else:
            by_expert[name] = tensor
    return by_expert
