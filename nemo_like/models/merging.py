"""Adding LoRA's adapters to the base model's tensors, for an export or an inference server."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from nemo_like.config.lora import LoraConfig
from nemo_like.models.adapters import (
    adapted_stacks,
    adapter_shapes,
    factor_names,
    token_rows_name,
    trained_tokens,
)
from nemo_like.models.architecture import Architecture
from nemo_like.models.headers import Region

# megatron's layers name each expert's matrices, where the adapters go by transformers' stacks.
_OF_ONE_EXPERT = re.compile(
    r"(?P<module>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj\.weight"
)


class Merger:
    """Tensors go by the names that the trained model has for them."""

    def __init__(self, model: Architecture, lora: LoraConfig) -> None:
        self._lora = lora
        self._shapes = adapter_shapes(model, lora)
        self._stacks = adapted_stacks(model, lora)

    def adapters_of(self, name: str) -> list[str]:
        """The tensors that `merge` needs for this one. Without any, it never changes."""
        names = token_rows_name(name), *factor_names(_stack_of(name) or name)
        return [adapter for adapter in names if adapter in self._shapes]

    def merge(
        self, name: str, weight: Tensor, adapters: Mapping[str, Tensor], region: Region = ()
    ) -> Tensor:
        """The sum is in fp32. Only a stack may be given in part, as a `region` of its experts."""
        needed = {adapter: adapters[adapter].float() for adapter in self.adapters_of(name)}
        if not needed:
            return weight
        merged = weight.to(torch.float32, copy=True)
        rows = needed.pop(token_rows_name(name), None)
        if rows is not None:
            tokens = torch.tensor(trained_tokens(self._lora)).to(weight.device)
            merged.index_copy_(0, tokens, rows)
        if not needed:
            return merged
        lora_a, lora_b = needed.values()
        if name in self._stacks:
            lora_a, lora_b = self._by_expert(lora_a, lora_b)
            lora_a, lora_b = lora_a[region], lora_b[region]
            if self._stacks[name].is_transposed:
                return merged.baddbmm_(lora_a.mT, lora_b.mT, alpha=self._lora.scale)
            return merged.baddbmm_(lora_b, lora_a, alpha=self._lora.scale)
        if match := _OF_ONE_EXPERT.fullmatch(name):
            lora_a, lora_b = self._by_expert(lora_a, lora_b)
            lora_a, lora_b = lora_a[int(match["expert"])], lora_b[int(match["expert"])]
            # The gate's rows come before those of the up projection.
            first_row = len(weight) if match["projection"] == "up" else 0
            lora_b = lora_b.narrow(0, first_row, len(weight))
        return merged.addmm_(lora_b, lora_a, alpha=self._lora.scale)

    def _by_expert(self, lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
        """A stack's factors as [experts, rank, inputs] and [experts, outputs, rank]."""
        sizes = -1, self._lora.rank
        return lora_a.unflatten(0, sizes), lora_b.unflatten(0, sizes).mT


def _stack_of(name: str) -> str | None:
    """The stack that holds this tensor, if it is one expert's matrix."""
    match = _OF_ONE_EXPERT.fullmatch(name)
    if match is None:
        return None
    if match["projection"] == "down":
        return f"{match['module']}.down_proj"
    return f"{match['module']}.gate_up_proj"
