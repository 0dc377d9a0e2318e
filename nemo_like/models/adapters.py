"""LoRA adapters in PEFT's terms: their tensors, first values, merging and files."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_like.config import LoraConfig
from nemo_like.models.families import Architecture, Shapes

_MODULES = {
    "attention": [f"self_attn.{name}_proj" for name in "qkvo"],
    "mlp": [f"mlp.{name}_proj" for name in ("gate", "up", "down")],
}


def adapter_shapes(model: Architecture, lora: LoraConfig) -> Shapes:
    """Empty without LoRA. Experts get no adapters."""
    layer, shapes = model.layer_shapes(), {}
    modules = [name for target in lora.targets for name in _MODULES[target]] if lora.rank else []
    for index in range(model.layers):
        for module in modules:
            if shape := layer.get(f"{module}.weight"):
                shapes[f"model.layers.{index}.{module}.lora_A.weight"] = (lora.rank, shape[1])
                shapes[f"model.layers.{index}.{module}.lora_B.weight"] = (shape[0], lora.rank)
    return dict(shapes)


@dataclass(frozen=True)
class InitialAdapters:
    """PEFT's distribution (A uniform, B zero), drawn whole so that the layout does not matter."""

    shapes: Shapes
    seed: int

    def read(self, name: str, region: tuple[slice, ...] = (slice(None),)) -> Tensor:
        tensor = torch.zeros(self.shapes[name])
        if name.endswith("lora_A.weight"):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), self.seed))
            bound = tensor.size(1) ** -0.5
            tensor.uniform_(-bound, bound, generator=generator)
        return tensor[region]


def merged(name: str, weight: Tensor, adapters: dict[str, Tensor], scale: float) -> Tensor:
    a, b = (adapters.get(name.replace(".weight", f".lora_{x}.weight")) for x in "AB")
    return weight if a is None or b is None else torch.addmm(weight.float(), b, a, alpha=scale)


def peft_config(shapes: Shapes, lora: LoraConfig, base_model: str) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "target_modules": sorted({name.split(".")[-3] for name in shapes}),
    }
