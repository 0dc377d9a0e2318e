"""Writing a Hugging Face model folder, a safetensors shard at a time."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from nemo_like.config import ExportConfig
from nemo_like.models.families import EMBEDDING, Shapes
from nemo_like.models.source import ModelSource
from nemo_like.models.weight_files import INDEX, SINGLE_FILE

_TENSORS = "tensors.json"
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def write_description(
    folder: Path,
    source: ModelSource,
    stop_ids: Sequence[int],
    chat_template: str | dict[str, str] | None,
    end_of_turn: int | None = None,
) -> None:
    """Everything of a model but its weights, so that an export needs no source model."""
    folder.mkdir()
    # The source's own spelling stays, for the older readers that it suited.
    shutil.copyfile(source.folder / "config.json", folder / "config.json")
    generation = source.generation_settings()
    generation.pop("_from_model_config", None)
    if stop_ids:
        generation["eos_token_id"] = list(stop_ids)
    write_json(folder / "generation_config.json", generation)
    if (tokenizer := source.tokenizer()) is not None:
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
    files = source.weights()
    tensors = {
        name: {"shape": shape, "dtype": str(files.dtype(name)).removeprefix("torch.")}
        for name, shape in source.architecture.tensor_shapes().items()
    }
    write_json(folder / _TENSORS, tensors)


def write_model(
    folder: Path,
    description: Path,
    read: Callable[[Shapes], dict[str, torch.Tensor]],
    config: ExportConfig,
    rank: int,
    ranks: int,
) -> None:
    """Write this rank's share of the folder. `read` gives whole tensors by name."""
    tensors = json.loads((description / _TENSORS).read_text())
    dtypes = {name: _DTYPE_NAMES.get(config.dtype, item["dtype"]) for name, item in tensors.items()}
    sizes = {
        name: math.prod(item["shape"]) * getattr(torch, dtypes[name]).itemsize
        for name, item in tensors.items()
    }
    shards = _shards(sizes, config.shard_gb * 1e9)
    for file, names in list(shards.items())[rank::ranks]:
        shard = read({name: tuple(tensors[name]["shape"]) for name in names})
        for name in names:
            shard[name] = shard[name].to(getattr(torch, dtypes[name]))
        save_file(shard, folder / file, metadata={"format": "pt"})
    if rank > 0:
        return
    shutil.copytree(
        description, folder, ignore=shutil.ignore_patterns(_TENSORS), dirs_exist_ok=True
    )
    model = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    for key in [key for key in ("torch_dtype", "dtype") if key in model] or ["dtype"]:
        model[key] = dtypes[EMBEDDING]
    write_json(folder / "config.json", model)
    if len(shards) > 1:
        files = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        write_json(folder / INDEX, index)


def write_adapter(folder: Path, adapters: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    folder.mkdir()
    tensors = {f"base_model.model.{name}": tensor for name, tensor in adapters.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    write_json(folder / "adapter_config.json", config)


def _shards(sizes: dict[str, int], limit: float) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    count = len(shards)
    return {f"model-{n:05}-of-{count:05}.safetensors": names for n, names in enumerate(shards, 1)}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
