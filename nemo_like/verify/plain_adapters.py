"""LoRA on the plain model, as forward hooks and parametrizations of transformers' own modules."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from nemo_like.config.lora import LoraConfig
from nemo_like.models.adapters import (
    adapted_linears,
    adapted_stacks,
    factor_names,
    token_rows_name,
    trained_tokens,
)
from nemo_like.models.architecture import Architecture


def attach_adapters(
    model: Any, architecture: Architecture, lora: LoraConfig, adapters: dict[str, nn.Parameter]
) -> None:
    if not adapters:
        return
    for weight in adapted_linears(architecture, lora):
        linear = model.get_submodule(weight.removesuffix(".weight"))
        linear.register_forward_hook(partial(_add_to_output, _Factors(weight, adapters, lora)))
    for stack in adapted_stacks(architecture, lora):
        module_name, _, attribute = stack.rpartition(".")
        experts = model.get_submodule(module_name)
        adapted = _AdaptedStack(_Factors(stack, adapters, lora), lora.rank, experts.is_transposed)
        parametrize.register_parametrization(experts, attribute, adapted)

    # The embedding keeps its own forward pass, which may scale the rows.
    embedding = model.get_input_embeddings()
    table = _AdaptedTable(architecture.embedding, adapters, lora, embedding.padding_idx)
    parametrize.register_parametrization(embedding, "weight", table)
    embedding.padding_idx = None  # `table` sees to that.
    if not architecture.tied:
        table = _AdaptedTable(architecture.head, adapters, lora, pad_id=None)
    model.get_output_embeddings().register_forward_hook(table.adapt_logits)


class _Factors:
    def __init__(self, weight: str, adapters: dict[str, nn.Parameter], lora: LoraConfig) -> None:
        self.a, self.b = (adapters[name] for name in factor_names(weight))
        self.scale = lora.scale


def _add_to_output(
    factors: _Factors, _: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    return output + factors.scale * inputs[0] @ factors.a.T @ factors.b.T


class _AdaptedStack(nn.Module):
    """Gives a stack of experts' matrices with each one's adapter added."""

    def __init__(self, factors: _Factors, rank: int, is_transposed: bool) -> None:
        super().__init__()
        self._factors = factors
        self._rank = rank
        self._equation = "eri,ero->eio" if is_transposed else "eri,ero->eoi"

    def forward(self, stack: Tensor) -> Tensor:
        a = self._factors.a.view(len(stack), self._rank, -1)
        b = self._factors.b.view(len(stack), self._rank, -1)
        return stack + self._factors.scale * torch.einsum(self._equation, a, b)


class _AdaptedTable(nn.Module):
    """The rows of `lora.tokens` replace the table's own, and any adapter is added to all rows."""

    def __init__(
        self, name: str, adapters: dict[str, nn.Parameter], lora: LoraConfig, pad_id: int | None
    ) -> None:
        super().__init__()
        self._tokens = torch.tensor(trained_tokens(lora))
        self._rows = adapters.get(token_rows_name(name))
        self._factors = None
        if factor_names(name)[0] in adapters:
            self._factors = _Factors(name, adapters, lora)
        self._pad_id = pad_id

    def forward(self, table: Tensor) -> Tensor:
        """What the embedding looks its tokens up in."""
        if self._rows is not None:
            table = self._with_fixed_pad_row(table.index_copy(0, self._tokens, self._rows))
        if self._factors is not None:
            by_token = self._with_fixed_pad_row(self._factors.b)
            table = torch.addmm(table, by_token, self._factors.a, alpha=self._factors.scale)
        return table

    def adapt_logits(self, head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        if self._rows is not None:
            trained = inputs[0] @ self._rows.T
            if isinstance(head.bias, Tensor):
                trained = trained + head.bias[self._tokens]
            logits = logits.index_copy(-1, self._tokens, trained)
        if self._factors is not None:
            logits = _add_to_output(self._factors, head, inputs, logits)
        return logits

    def _with_fixed_pad_row(self, by_token: Tensor) -> Tensor:
        """A lookup gives the pad token's row no gradient. In PEFT it still gives A one."""
        if self._pad_id is None:
            return by_token
        is_pad = torch.arange(len(by_token)) == self._pad_id
        return torch.where(is_pad[:, None], by_token.detach(), by_token)
