"""What `task=verify` compares a job with: transformers and torch's AdamW, a sample at a time.

It runs on the CPU of one process, without packing or any of the engine's layers, so it cannot share
a fault with them.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from nemo_like import heartbeat
from nemo_like.algorithms.plain import BySample, PlainLoss
from nemo_like.config import Config
from nemo_like.models.adapters import TOKEN_ROWS, initial_adapters, token_lr_factor, trained_tokens
from nemo_like.models.families import EMBEDDING, LM_HEAD
from nemo_like.models.source import ModelSource
from nemo_like.sample import Sample
from nemo_like.verify.records import Pieces

_NEAR_TIE = 0.03  # As a share of the spread of a router's logits.


@dataclass(frozen=True)
class PlainResult:
    """Of a forward and backward pass over a batch."""

    logprobs: BySample
    loss_terms: Tensor  # Each target's part of the loss.
    gradients: dict[str, Tensor]  # In fp32 and unclipped, by their names on disk.


class PlainModel:
    """It computes in `dtype`. A bf16 job's weights are rounded to bf16 in either case."""

    def __init__(self, config: Config, source: ModelSource, dtype: torch.dtype) -> None:
        self._config = config
        self._architecture = source.architecture
        self._model = AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=dtype, experts_implementation="eager"
        )
        self.trained = self._add_adapters(source, dtype) or dict(self._model.named_parameters())
        top_k = source.architecture.experts_per_token
        if dtype == torch.bfloat16 and top_k < source.architecture.experts:
            for layer in self._model.model.layers:
                layer.mlp.gate.register_forward_hook(partial(_misroute_near_ties, top_k))

    def round_weights(self) -> None:
        if self._config.precision == "bf16":
            for parameter in (*self._model.parameters(), *self.trained.values()):
                parameter.data.copy_(parameter.data.bfloat16())

    def score(self, sample: Sample, temperature: float) -> tuple[Tensor, Tensor]:
        """Each target's logprob, and the entropy at its position."""
        heartbeat.beat()
        positions = torch.from_numpy(sample.target_positions)
        logits = self._model(_input_ids(sample), logits_to_keep=positions).logits[0]
        logits = logits.float() / temperature
        logprobs = logits - logits.logsumexp(-1, keepdim=True)  # log_softmax sums less exactly.
        entropy = -(logprobs.exp() * logprobs).sum(-1)
        tokens = torch.tensor(sample.labels).long()[positions + 1, None]
        return logprobs.gather(1, tokens)[:, 0], entropy

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> BySample:
        by_sample = {}
        for number, sample in enumerate(samples):
            by_sample[number], _ = self.score(sample, temperature)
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
                logprobs, entropy = self.score(sample, temperature)
                terms = loss(number, logprobs, entropy)
                backward(terms.sum())
                by_sample[number] = logprobs.detach()
                loss_terms.append(terms.detach())
        if self._config.model.router_aux_coef:
            backward(self._config.model.router_aux_coef * self._router_loss(samples))
        return PlainResult(by_sample, torch.cat(loss_terms), _as_on_disk(totals))

    def _router_loss(self, samples: Sequence[Sample]) -> Tensor:
        by_sample = []
        for sample in samples:
            output = self._model.model(_input_ids(sample), output_router_logits=True)
            by_sample.append(output.router_logits)
        by_layer: Any = tuple(torch.cat(layer) for layer in zip(*by_sample, strict=True))
        experts = self._architecture.experts
        top_k = self._architecture.experts_per_token
        return torch.as_tensor(load_balancing_loss_func(by_layer, experts, top_k))

    def _add_adapters(
        self, source: ModelSource, dtype: torch.dtype
    ) -> dict[str, torch.nn.Parameter]:
        """LoRA as forward hooks. Returns the adapters, of which there are none without LoRA."""
        initial = initial_adapters(source, self._config.lora, self._config.seed)
        adapters = {}
        for name in initial.shapes:
            adapters[name] = torch.nn.Parameter(initial.read(name).to(dtype))

        def adapted(name: str, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            lora_a = adapters[f"{name}.lora_A.weight"]
            lora_b = adapters[f"{name}.lora_B.weight"]
            return output + self._config.lora.scale * inputs[0] @ lora_a.T @ lora_b.T

        self._model.requires_grad_(not adapters)
        for name, module in self._model.named_modules():
            if f"{name}.lora_A.weight" in adapters:
                module.register_forward_hook(partial(adapted, name))
        if (rows := adapters.get(TOKEN_ROWS[EMBEDDING])) is not None:
            self._use_token_rows(rows, adapters.get(TOKEN_ROWS[LM_HEAD], rows))
        return adapters

    def _use_token_rows(self, embedding_rows: Tensor, head_rows: Tensor) -> None:
        """These trained rows replace those of `lora.tokens` in the embedding and the LM head."""
        tokens = torch.tensor(trained_tokens(self._config.lora))

        def look_up(module: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
            table = module.weight.index_copy(0, tokens, embedding_rows)
            return torch.nn.functional.embedding(inputs[0], table, module.padding_idx)

        def score(_: torch.nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
            return logits.index_copy(-1, tokens, inputs[0] @ head_rows.T)

        self._model.get_input_embeddings().register_forward_hook(look_up)
        self._model.get_output_embeddings().register_forward_hook(score)


def _misroute_near_ties(
    top_k: int, router: Any, inputs: tuple[Tensor], output: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Rounding may send a token to another expert. Here it does so wherever it could.

    Otherwise a small batch might have such a token in the job, and none to calibrate on.
    """
    logits = inputs[0].flatten(0, -2).float() @ router.weight.float().T
    last, following = logits.topk(top_k + 1).values[:, -2:].unbind(1)
    is_close = last - following < _NEAR_TIE * logits.std()
    experts = output[-1].clone()
    experts[is_close, -1] = logits.argmin(1)[is_close]
    return *output[:-1], experts


class PlainTrainer:
    """`exact` computes in fp32. For a bf16 job, `rounded` shows what bf16 alone loses."""

    def __init__(self, config: Config, source: ModelSource) -> None:
        self.exact = PlainModel(config, source, torch.float32)
        self.rounded: PlainModel | None = None
        self._masters: dict[str, Tensor] = dict(self.exact.trained)
        if config.precision == "bf16":
            self.rounded = PlainModel(config, source, torch.bfloat16)
            for name, weight in self.exact.trained.items():
                self._masters[name] = weight.detach().clone()
        self.exact.round_weights()
        optim = config.optim
        groups: list[dict[str, Any]] = []
        for name, master in self._masters.items():
            group = {"params": [master], "lr_factor": 1.0}
            if master.dim() == 1:  # Norms and biases do not decay.
                group["weight_decay"] = 0.0
            if name in TOKEN_ROWS.values():
                group["lr_factor"] = token_lr_factor(source.architecture)
            groups.append(group)
        betas = optim.betas[0], optim.betas[1]
        self._optimizer = torch.optim.AdamW(groups, 0.0, betas, optim.eps, optim.weight_decay)

    def adopt_gradients(self, pieces: Pieces) -> dict[str, Tensor]:
        """Take the job's gradients for the next update, and return them by their names on disk.

        Adam would turn the rounding in our own into steps of full size, and the two sides would
        then be compared at different weights.
        """
        gradients = {}
        for name, master in self._masters.items():
            master.grad = gradients[name] = torch.zeros_like(master)
        on_disk = _as_on_disk(gradients)
        for name, region, values in pieces:
            on_disk[name][region] = values
        return on_disk

    def distance(self, pieces: Pieces) -> float:
        """Between these pieces of the job's master weights and our own."""
        on_disk = _as_on_disk({name: master.detach() for name, master in self._masters.items()})
        squares = 0.0
        for name, region, values in pieces:
            squares += (on_disk[name][region] - values).double().square().sum().item()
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
            for name, master in self._masters.items():
                for model in (self.exact, self.rounded):
                    model.trained[name].data.copy_(master.bfloat16())


def _as_on_disk(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """In memory transformers stacks the experts; on disk each has its own tensors. Gives views."""
    on_disk = {}
    for name, tensor in tensors.items():
        if stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name):
            prefix = stacked[1]
            projections = stacked[2].split("_")  # The gate and up projections are fused, too.
            for expert, fused in enumerate(tensor):
                chunks = fused.chunk(len(projections))
                for projection, values in zip(projections, chunks, strict=True):
                    on_disk[f"{prefix}.{expert}.{projection}_proj.weight"] = values
        else:
            on_disk[name] = tensor
    return on_disk


def _input_ids(sample: Sample) -> Tensor:
    return torch.tensor(sample.input_ids).long()[None]
