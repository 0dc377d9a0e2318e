"""Trained adapters as the tensors and the config that PeftModel.from_pretrained reads."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_like.config.lora import LoraConfig
from nemo_like.models.adapters import (
    adapted_linears,
    adapted_stacks,
    adapted_tables,
    factor_names,
    table_shapes,
    token_rows_name,
    trained_tokens,
)
from nemo_like.models.peft_names import PeftNames
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture


def peft_adapter(
    base: ModelSource, lora: LoraConfig, adapters: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config from which PEFT makes the trained model out of `base`."""
    return _PeftAdapter(base, lora, adapters).build()


class _PeftAdapter:
    def __init__(self, base: ModelSource, lora: LoraConfig, adapters: dict[str, Tensor]) -> None:
        self._base = base
        self._model = base.architecture
        self._lora = lora
        self._adapters = adapters
        self._names = PeftNames(base.hf_config)
        self._tensors: dict[str, Tensor] = {}
        self._config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.locator,
            "r": lora.rank,
            "lora_alpha": lora.scale * lora.rank,
            "target_modules": [],
        }
        if base.commit:
            self._config["revision"] = base.commit

    def build(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        self._add_linears()
        self._add_tables()
        self._add_experts()
        if trained_tokens(self._lora):
            for table in table_shapes(self._model):
                self._add_token_rows(table)
        return self._names.rename(self._tensors), self._config

    def _add_linears(self) -> None:
        weights = adapted_linears(self._model, self._lora)
        for weight in weights:
            for name in factor_names(weight):
                self._tensors[name] = self._adapters[name]
        # In a mixture of experts, PEFT would take a bare up_proj to mean the experts' too.
        has_stacks = self._model.experts and isinstance(self._model, TransformersArchitecture)
        self._add_targets(weights, min_parts=2 if has_stacks else 1)

    def _add_tables(self) -> None:
        embedding, head = self._model.embedding, self._model.head
        for table in adapted_tables(self._model, self._lora):
            lora_a, lora_b = self._factors(table)
            if table == embedding:  # PEFT sees it as a linear layer on one-hot tokens.
                self._tensors[f"{_module_of(table)}.lora_embedding_A"] = _copy(lora_b.T)
                self._tensors[f"{_module_of(table)}.lora_embedding_B"] = _copy(lora_a.T)
                self._add_targets([embedding])
            if table == head or self._model.tied:
                self._tensors.update(zip(factor_names(head), (lora_a, lora_b), strict=True))
                self._add_targets([head])
            if self._model.tied:
                self._config["ensure_weight_tying"] = True

    def _add_experts(self) -> None:
        by_module: dict[str, list[str]] = {}
        for stack in adapted_stacks(self._model, self._lora):
            by_module.setdefault(_module_of(stack), []).append(stack)
        targets = set()
        endings = self._names.endings(list(by_module))
        for (module, stacks), ending in zip(by_module.items(), endings, strict=True):
            # PEFT wraps the module once for each stack, so the last stack's wrapper is outermost.
            for depth, stack in enumerate(reversed(stacks)):
                lora_a, lora_b = self._factors(stack)
                name_a, name_b = factor_names(module + ".base_layer" * depth)
                self._tensors[name_a] = lora_a
                # PEFT's B is [outputs, rank x experts].
                by_expert = lora_b.unflatten(0, (-1, self._lora.rank))
                self._tensors[name_b] = _copy(by_expert.permute(2, 1, 0)).flatten(1)
                targets.add(ending + stack.removeprefix(module))
        if targets:
            self._config["target_parameters"] = sorted(targets)

    def _add_token_rows(self, table: str) -> None:
        """PEFT gives a tied head the embedding's rows itself."""
        tokens = trained_tokens(self._lora)
        rows = self._adapters[token_rows_name(table)]
        with_factors = adapted_tables(self._model, self._lora)
        declares_tie = _declares_tied_head(self._base.hf_config)
        if table in with_factors or (with_factors and declares_tie):
            # PEFT cannot give one module both trained rows and factors. It can load a whole table.
            whole = self._base.weights().read(table).float()
            name = f"{_module_of(table)}.base_layer.weight" if table in with_factors else table
            self._tensors[name] = whole.index_copy(0, torch.tensor(tokens), rows)
            return
        if table == self._model.head and declares_tie:
            # The head is not tied, though config.json says so. PEFT believes config.json unless the
            # two tables list different tokens, so the head lists its last one twice.
            tokens.append(tokens[-1])
            rows = torch.cat([rows, rows[-1:]])
        self._tensors[token_rows_name(table)] = rows
        [module] = self._names.endings([_module_of(table)])
        self._config.setdefault("trainable_token_indices", {})[module] = tokens

    def _add_targets(self, weights: Iterable[str], min_parts: int = 1) -> None:
        endings = self._names.endings([_module_of(weight) for weight in weights], min_parts)
        self._config["target_modules"] += sorted(set(endings))

    def _factors(self, weight: str) -> tuple[Tensor, Tensor]:
        lora_a, lora_b = factor_names(weight)
        return self._adapters[lora_a], self._adapters[lora_b]


def _module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def _copy(view: Tensor) -> Tensor:
    """safetensors takes only contiguous tensors that share no memory."""
    return view.clone(memory_format=torch.contiguous_format)


def _declares_tied_head(config: PreTrainedConfig) -> bool:
    parts = (config, text_config(config))
    return any(getattr(part, "tie_word_embeddings", False) for part in parts)
