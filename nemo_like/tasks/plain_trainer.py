"""The reference of `task=verify`: transformers and torch's AdamW in fp32, a sample at a time."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from nemo_like.config import Config
from nemo_like.models.adapters import InitialAdapters, adapter_shapes
from nemo_like.models.source import ModelSource
from nemo_like.policy import Objective, Targets
from nemo_like.sample import Sample, Tokens


class PlainTrainer:
    def __init__(self, config: Config, source: ModelSource) -> None:
        self._config, self._architecture = config, source.architecture
        self._model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32)
        self._trained = self._add_adapters() or dict(self._model.named_parameters())
        self._masters: dict[str, Tensor] = dict(self._trained)
        if config.precision == "bf16":
            self._masters = {name: p.detach().clone() for name, p in self._trained.items()}
            for parameter in (*self._model.parameters(), *self._trained.values()):
                parameter.data.copy_(parameter.data.bfloat16())
        optim = config.optim
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self._masters.values() if p.dim() > 1]},
            {"params": [p for p in self._masters.values() if p.dim() == 1], "weight_decay": 0.0},
        ]
        betas = optim.betas[0], optim.betas[1]
        self._optimizer = torch.optim.AdamW(groups, optim.lr, betas, optim.eps, optim.weight_decay)

    def train_step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        lr: float,
        inputs: Mapping[str, Tensor],
    ) -> tuple[float, float, dict[str, Tensor]]:
        """The loss, the gradient's norm, and the clipped gradients by their names on disk."""
        for parameter in self._trained.values():
            parameter.grad = None
        total, start = 0.0, 0
        for index, sample in enumerate(samples):
            at = torch.from_numpy(sample.target_positions)
            if not len(at):
                continue
            logits = self._model(_row(sample), logits_to_keep=at).logits[0]
            logits = logits / objective.temperature
            table = logits - logits.logsumexp(-1, keepdim=True)  # log_softmax sums less exactly.
            targets = Targets(
                logprobs=table.gather(1, torch.tensor(sample.labels).long()[at + 1, None])[:, 0],
                entropy=-(table.exp() * table).sum(-1) if objective.needs_entropy else None,
                sample_ids=torch.full_like(at, index),
                inputs={name: values[start : start + len(at)] for name, values in inputs.items()},
            )
            loss = objective.terms(targets)["train/loss"]
            loss.backward()
            total, start = total + loss.item(), start + len(at)
        if self._config.model.router_aux_coef:
            (self._config.model.router_aux_coef * self._router_loss(samples)).backward()
        parameters = list(self._trained.values())
        # In fp64, because torch's fp32 norm of a large tensor is off in the fourth digit.
        norm = sum(p.grad.double().square().sum() for p in parameters if p.grad is not None) ** 0.5
        if self._config.optim.clip_grad:
            limit = self._config.optim.clip_grad
            torch.nn.utils.clip_grads_with_norm_(parameters, limit, torch.as_tensor(norm).float())
        self._update(lr)
        return total, float(norm), self._gradients()

    def _update(self, lr: float) -> None:
        """A bf16 job computes with its master weights rounded, and so the reference does too.

        Small updates are then unseen for some steps, in which an fp32 model would run ahead.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        for name, master in self._masters.items():
            master.grad = self._trained[name].grad
        self._optimizer.step()
        if self._config.precision == "bf16":
            for name, master in self._masters.items():
                self._trained[name].data.copy_(master.bfloat16())

    @torch.no_grad()
    def logprobs(self, prompt: Tokens, completion: list[int], temperature: float) -> Tensor:
        """Of each token of the completion."""
        ids = torch.tensor([prompt.tolist() + completion])
        logits = self._model(ids[:, :-1], logits_to_keep=len(completion)).logits[0] / temperature
        return logits.gather(1, ids[0, len(prompt) :, None])[:, 0] - logits.logsumexp(-1)

    def _router_loss(self, samples: Sequence[Sample]) -> Tensor:
        outputs = [self._model.model(_row(sample), output_router_logits=True) for sample in samples]
        layers = zip(*(output.router_logits for output in outputs), strict=True)
        model = self._architecture
        logits: Any = tuple(torch.cat(layer) for layer in layers)
        return torch.as_tensor(
            load_balancing_loss_func(logits, model.experts, model.experts_per_token)
        )

    def _add_adapters(self) -> dict[str, torch.nn.Parameter]:
        shapes = adapter_shapes(self._architecture, self._config.lora)
        initial = InitialAdapters(shapes, self._config.seed)
        adapters = {name: torch.nn.Parameter(initial.read(name)) for name in shapes}

        def adapted(name: str, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            a, b = (adapters[f"{name}.lora_{x}.weight"] for x in "AB")
            return output + self._config.lora.scale * inputs[0] @ a.T @ b.T

        self._model.requires_grad_(not adapters)
        for name, module in self._model.named_modules():
            if f"{name}.lora_A.weight" in adapters:
                module.register_forward_hook(partial(adapted, name))
        return adapters

    def _gradients(self) -> dict[str, Tensor]:
        """In memory transformers stacks the experts; on disk each has its own tensors."""
        gradients = {}
        for name, parameter in self._trained.items():
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name):
                parts = stacked[2].split("_")
                for expert, both in enumerate(grad):
                    for part, values in zip(parts, both.chunk(len(parts)), strict=True):
                        gradients[f"{stacked[1]}.{expert}.{part}_proj.weight"] = values
            else:
                gradients[name] = grad
        return gradients


def _row(sample: Sample) -> Tensor:
    return torch.tensor(sample.input_ids).long()[None]
