"""Reading slices of a model's safetensors files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nemo_like.errors import UserError
from nemo_like.models.families import EMBEDDING, LM_HEAD, Architecture

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _paths(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE_FILE]
    names = json.loads((folder / INDEX).read_text())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def has_weights(folder: Path) -> bool:
    return all(path.exists() for path in _paths(folder))


class WeightFiles:
    """Opening reads only the headers, and checks them against the architecture."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._slices: dict[str, Any] = {}
        for path in _paths(folder):
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"model.name: cannot read {path} ({error}). Weights must be whole safetensors "
                    "files: download them again, or convert them with save_pretrained."
                ) from None
            self._slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        self._check(folder, architecture)

    def read(self, name: str, region: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        return self._slices[name][region]

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._slices[name].get_dtype()]

    def _check(self, folder: Path, architecture: Architecture) -> None:
        expected = architecture.tensor_shapes()
        # Older exports store the rotary table, which the config determines.
        found = {name for name in self._slices if not name.endswith("rotary_emb.inv_freq")}
        problems = [f"{name} is missing" for name in expected if name not in found]
        if architecture.tied and {LM_HEAD, EMBEDDING} <= found:
            found.remove(LM_HEAD)
            # numpy, because a launcher that has started torch's threads cannot fork ranks.
            head, embedding = (self.read(n).view(torch.uint8).numpy() for n in (LM_HEAD, EMBEDDING))
            if head.shape != embedding.shape or (head != embedding).any():
                problems.append(f"{LM_HEAD} differs from the embedding that it is tied to")
        for name in sorted(found):
            shape, dtype = tuple(self._slices[name].get_shape()), self._slices[name].get_dtype()
            if name not in expected:
                problems.append(f"{name} has no place in the model")
            elif shape != expected[name]:
                problems.append(f"{name} has shape {shape}, not {expected[name]}")
            elif dtype not in _DTYPES:
                problems.append(f"{name} is {dtype}, not one of {', '.join(_DTYPES)}")
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            raise UserError(
                f"model.name: the weights in {folder} do not match its config.json: "
                f"{'; '.join(problems[:5])}{more}. Use the config that was saved with them."
            )
