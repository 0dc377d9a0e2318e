"""LoRA adapters in PEFT's terms: their tensors, initial values, merging and files.

We follow PEFT's names and shapes, so that PEFT can load what we train.

Beside the low-rank factors, an adapter holds whole rows of the embedding and the LM head for
`lora.tokens`. A base model's rows for the end of a turn are untrained, and no change to the layers
can tell that token from the other untrained ones.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from nemo_like.config.lora import LoraConfig
from nemo_like.models.architecture import Architecture, Shapes
from nemo_like.models.peft_names import PeftNames
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture

_MEGATRON_MODULES = {
    "attention": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"],
    "mlp": ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
}


def token_rows_name(table: str) -> str:
    """PEFT's name for a table's trained rows. Despite the name, they replace the table's own."""
    return table.removesuffix("weight") + "token_adapter.trainable_tokens_delta"


def trained_tokens(lora: LoraConfig) -> list[int]:
    """The ids in `lora.tokens`, in the order in which their trained rows are stored."""
    return sorted(set(lora.tokens or []))


def token_lr_factor(model: Architecture) -> float:
    """The trained rows' learning rate, as a multiple of the run's.

    Adam moves each element of a row by about the rate, and so its logit by the rate times the
    model's width. Usual rates suit a width of 4,096, and leave a narrow model unable to stop.
    """
    return min(max(4096 / model.hidden, 1.0), 8.0)


def adapter_shapes(model: Architecture, lora: LoraConfig) -> Shapes:
    """Every tensor of the adapters. There are none without LoRA, and none for experts."""
    if not lora.rank:
        return {}
    shapes: Shapes = {}
    for index in range(model.layers):
        layer = model.layer_sizes(index)
        for target in lora.targets:
            for module in _adapted_modules(model, index, target):
                outputs, inputs = layer.shapes[f"{module}.weight"]
                shapes[f"{layer.name}.{module}.lora_A.weight"] = (lora.rank, inputs)
                shapes[f"{layer.name}.{module}.lora_B.weight"] = (outputs, lora.rank)
    tokens = trained_tokens(lora)
    if shapes and tokens:
        for table, (_, width) in _tables(model).items():
            shapes[token_rows_name(table)] = (len(tokens), width)
    return shapes


def _adapted_modules(model: Architecture, index: int, target: str) -> list[str]:
    """By their names within the layer."""
    if not isinstance(model, TransformersArchitecture):
        shapes = model.layer_sizes(index).shapes
        return [module for module in _MEGATRON_MODULES[target] if f"{module}.weight" in shapes]
    layer = model.layer_sizes(index)
    # A weight that several layers share could not be merged with each one's adapter.
    shared = {*model.aliases, *model.aliases.values()}
    modules = layer.lora_targets[target]
    return [module for module in modules if f"{layer.name}.{module}.weight" not in shared]


def _tables(model: Architecture) -> Shapes:
    """The embedding and, unless it is tied, the LM head. They are not always `hidden` wide."""
    if isinstance(model, TransformersArchitecture):
        tables = {model.embedding: model.outer_shapes[model.embedding]}
        tables[model.head] = model.head_shape
    else:
        tables = dict.fromkeys((model.embedding, model.head), (model.vocab, model.hidden))
    if model.tied:
        del tables[model.head]
    return tables


@dataclass(frozen=True)
class InitialAdapters:
    """PEFT's distribution (A uniform, B zero), drawn whole so that the layout does not matter."""

    shapes: Shapes
    seed: int
    given: dict[str, Tensor] = field(default_factory=dict)  # These tensors are not drawn.

    def read(self, name: str, region: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if name in self.given:
            return self.given[name][region].clone()
        tensor = torch.zeros(self.shapes[name])
        if name.endswith("lora_A.weight"):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), self.seed))
            bound = tensor.size(1) ** -0.5
            tensor.uniform_(-bound, bound, generator=generator)
        return tensor[region]


def initial_adapters(source: ModelSource, lora: LoraConfig, seed: int) -> InitialAdapters:
    """Adapters that change nothing yet. The trained rows start as the source's own."""
    shapes = adapter_shapes(source.architecture, lora)
    token_rows = {}
    for table in _tables(source.architecture):
        name = token_rows_name(table)
        if name in shapes:
            files = source.weights()
            rows = [files.read(table, (slice(token, token + 1),)) for token in trained_tokens(lora)]
            token_rows[name] = torch.cat(rows).float()
    return InitialAdapters(shapes, seed, token_rows)


def adapter_names(name: str) -> tuple[str, str, str]:
    """The trained rows, the A and the B that a tensor of the base model may have."""
    return (
        token_rows_name(name),
        name.replace(".weight", ".lora_A.weight"),
        name.replace(".weight", ".lora_B.weight"),
    )


def merge_adapter(
    name: str, weight: Tensor, adapters: dict[str, Tensor], scale: float, tokens: Sequence[int] = ()
) -> Tensor:
    """One whole tensor of the base model, with its adapter. `tokens` are the `trained_tokens`."""
    rows, lora_a, lora_b = map(adapters.get, adapter_names(name))
    if rows is not None:
        return weight.float().index_copy(0, torch.tensor(tokens).to(weight.device), rows)
    if lora_a is None or lora_b is None:
        return weight
    return torch.addmm(weight.float(), lora_b, lora_a, alpha=scale)


def peft_adapter(
    base: ModelSource, lora: LoraConfig, adapters: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config from which PeftModel.from_pretrained makes the trained model."""
    names = PeftNames(base.hf_config)
    tensors = dict(adapters)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.locator,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": _peft_targets(base.architecture, adapters, names),
    }
    if base.commit:
        config["revision"] = base.commit

    token_indices = {}
    for table in _tables(base.architecture):  # PEFT gives a tied head the embedding's rows itself.
        name = token_rows_name(table)
        if name not in adapters:
            continue
        tokens = trained_tokens(lora)
        if table == base.architecture.head and _declares_tied_head(base.hf_config):
            # The head is not tied, though config.json says so. PEFT believes config.json unless the
            # two tables list different tokens, so the head lists its last one twice.
            tokens.append(tokens[-1])
            tensors[name] = torch.cat([tensors[name], tensors[name][-1:]])
        [module] = names.endings([table.removesuffix(".weight")])
        token_indices[module] = tokens
    if token_indices:
        config["trainable_token_indices"] = token_indices
    return names.rename(tensors), config


def _peft_targets(model: Architecture, adapters: dict[str, Tensor], names: PeftNames) -> list[str]:
    modules = []
    for name in adapters:
        if name.endswith(".lora_A.weight"):
            modules.append(name.removesuffix(".lora_A.weight"))
    # In a mixture of experts, PEFT would take a bare up_proj to mean the experts' too.
    min_parts = 2 if model.experts and isinstance(model, TransformersArchitecture) else 1
    return sorted(set(names.endings(modules, min_parts)))


def _declares_tied_head(config: PreTrainedConfig) -> bool:
    parts = (config, text_config(config))
    return any(getattr(part, "tie_word_embeddings", False) for part in parts)
