"""LoRA adapters in PEFT's terms: their tensors, first values, merging and files.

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

from nemo_like.config import LoraConfig
from nemo_like.models.families import EMBEDDING, LM_HEAD, Architecture, Shapes
from nemo_like.models.source import ModelSource

_MODULES = {
    "attention": [f"self_attn.{name}_proj" for name in "qkvo"],
    "mlp": [f"mlp.{name}_proj" for name in ("gate", "up", "down")],
}
# PEFT's names for each table's trained rows. Despite the name, they replace the table's own.
TOKEN_ROWS = {
    EMBEDDING: "model.embed_tokens.token_adapter.trainable_tokens_delta",
    LM_HEAD: "lm_head.token_adapter.trainable_tokens_delta",
}


def trained_tokens(lora: LoraConfig) -> list[int]:
    """In the order of the trained rows."""
    return sorted(set(lora.tokens or []))


def token_lr_factor(model: Architecture) -> float:
    """The trained rows' learning rate, as a multiple of the run's.

    Adam moves each element of a row by about the rate, and so its logit by the rate times the
    model's width. Usual rates suit a width of 4,096, and leave a narrow model unable to stop.
    """
    return min(max(4096 / model.hidden, 1.0), 8.0)


def adapter_shapes(model: Architecture, lora: LoraConfig) -> Shapes:
    """Empty without LoRA. Experts get no adapters."""
    layer, shapes = model.layer_shapes(), {}
    modules = [name for target in lora.targets for name in _MODULES[target]] if lora.rank else []
    for index in range(model.layers):
        for module in modules:
            if shape := layer.get(f"{module}.weight"):
                shapes[f"model.layers.{index}.{module}.lora_A.weight"] = (lora.rank, shape[1])
                shapes[f"model.layers.{index}.{module}.lora_B.weight"] = (shape[0], lora.rank)
    if shapes and (tokens := trained_tokens(lora)):
        for table in [EMBEDDING] if model.tied else [EMBEDDING, LM_HEAD]:
            shapes[TOKEN_ROWS[table]] = (len(tokens), model.hidden)
    return dict(shapes)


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
    shapes, token_rows = adapter_shapes(source.architecture, lora), {}
    for table, name in TOKEN_ROWS.items():
        if name in shapes:
            files = source.weights()
            rows = [files.read(table, (slice(token, token + 1),)) for token in trained_tokens(lora)]
            token_rows[name] = torch.cat(rows).float()
    return InitialAdapters(shapes, seed, token_rows)


def merged(
    name: str, weight: Tensor, adapters: dict[str, Tensor], scale: float, tokens: Sequence[int] = ()
) -> Tensor:
    """One whole tensor of the base model, with its adapter. `tokens` are the `trained_tokens`."""
    if name in TOKEN_ROWS and TOKEN_ROWS[name] in adapters:
        return weight.float().index_copy(0, torch.tensor(tokens), adapters[TOKEN_ROWS[name]])
    a, b = (adapters.get(name.replace(".weight", f".lora_{x}.weight")) for x in "AB")
    return weight if a is None or b is None else torch.addmm(weight.float(), b, a, alpha=scale)


def peft_config(shapes: Shapes, lora: LoraConfig, base_model: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted({name.split(".")[-3] for name in shapes if ".lora_A." in name}),
    }
    tables = [name.split(".")[-3] for name in TOKEN_ROWS.values() if name in shapes]
    if tables:  # PEFT gives a tied head the embedding's rows by itself.
        config["trainable_token_indices"] = {table: trained_tokens(lora) for table in tables}
    return config


def peft_adapter(
    base: ModelSource, lora: LoraConfig, adapters: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config from which PeftModel.from_pretrained makes the trained model."""
    tensors = dict(adapters)
    config = peft_config(adapter_shapes(base.architecture, lora), lora, base.locator)
    if base.commit:
        config["revision"] = base.commit
    head = TOKEN_ROWS[LM_HEAD]
    if head in tensors and base.hf_config.tie_word_embeddings:
        # The head is not tied, though config.json says so. PEFT believes config.json unless the two
        # tables list different tokens, so the head lists its last one twice.
        config["trainable_token_indices"]["lm_head"].append(trained_tokens(lora)[-1])
        tensors[head] = torch.cat([tensors[head], tensors[head][-1:]])
    return tensors, config
