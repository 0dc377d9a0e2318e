"""Telling models apart by their content, wherever they lie and however they are sharded.

A run must resume, and adapters must be merged, only on the model that they started from.
Checkpoints store a fingerprint for that, of one kind in format 1 and of another since. The values
of both kinds must never change, or stored runs could not resume. The five families have
theirs under either implementation, so that a run can change from one to the other.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import parse_local_safetensors_file_metadata
from huggingface_hub.utils import TensorInfo
from transformers import PreTrainedConfig

from nemo_like.errors import UserError
from nemo_like.models.architecture import Architecture
from nemo_like.models.derived import Derivation
from nemo_like.models.families import MegatronArchitecture, read_architecture
from nemo_like.models.files import CONFIG, read_json
from nemo_like.models.weight_files import WeightFiles
from nemo_like.models.weight_index import WeightIndex, index_weights
from nemo_like.storage.file_memo import remembered

_PREFIX = "whole:"  # The fingerprints in checkpoints of format 1 have none.
_BLOCK_BYTES = 2**22
_ROPE_NUMBERS = (
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "low_freq_factor",
    "high_freq_factor",
    "beta_fast",
    "beta_slow",
)
# These keys of config.json say nothing about the function that the weights compute.
_INCIDENTAL_KEYS = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def fingerprint(
    config: PreTrainedConfig, model: Architecture, index: WeightIndex, cache_dir: Path | None
) -> str:
    """A hash of the settings and of every byte of every tensor."""
    digests = _digests(index.paths, cache_dir)
    if family := _as_family(config, model, index):
        parts = _family_parts(config.rope_parameters, *family, digests)
    else:
        # The file's own keys and names, as transformers' may change with its version.
        parts = [_without_incidental_keys(read_json(index.folder / CONFIG))]
        for name, header in sorted(index.headers.items()):
            parts.append([name, header.shape, digests[name]])
    return _PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def stored_digest(index: WeightIndex, stored_names: list[str], cache_dir: Path | None) -> str:
    """A hash of these stored tensors alone, with the scales of those that are quantised."""
    names = []
    for name in stored_names:
        quantised = index.quantised.get(name)
        names += [quantised.values, quantised.scales] if quantised else [name]
    digests = _digests(index.paths, cache_dir)
    parts = [[name, index.headers[name].shape, digests[name]] for name in sorted(names)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def derived_fingerprint(derivation: Derivation) -> str:
    """Of a model that is made from another."""
    base = derivation.base
    digests = _digests(derivation.tensor_files, base.cache_dir)
    parts = [base.fingerprint(), derivation.settings, digests]
    return _PREFIX + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _digests(paths: Sequence[Path], cache_dir: Path | None) -> dict[str, str]:
    digests: dict[str, str] = {}
    for path in paths:
        if cache_dir is None:
            digests |= _tensor_digests(path)
        else:
            digests |= remembered(_tensor_digests, path, cache_dir / "weight-digests")
    return digests


def has_fingerprint(
    saved: str,
    config: PreTrainedConfig,
    model: Architecture,
    index: WeightIndex,
    cache_dir: Path | None,
) -> bool:
    """`saved` may be of either kind."""
    if saved.startswith(_PREFIX):
        return saved == fingerprint(config, model, index, cache_dir)
    family = _as_family(config, model, index)
    return family is not None and saved == _first_rows_fingerprint(config.rope_parameters, *family)


def _as_family(
    config: PreTrainedConfig, model: Architecture, index: WeightIndex
) -> tuple[MegatronArchitecture, WeightIndex] | None:
    """The model as implementation=megatron would open it. None if that would refuse it."""
    if isinstance(model, MegatronArchitecture):
        return model, index
    try:
        family = replace(read_architecture(config), tied=model.tied)
        return family, index_weights(index.folder, config, family)
    except UserError:
        return None


def _family_parts(
    rope: dict[str, Any], model: MegatronArchitecture, index: WeightIndex, digests: dict[str, str]
) -> list[Any]:
    yarn = [float(rope.get(key) or 0) for key in ("mscale", "mscale_all_dim")]
    parts = [_settings(model, rope), model.heads, yarn, bool(rope.get("truncate", True))]
    for name, shape in sorted(model.tensor_shapes().items()):
        parts.append([name, shape, digests[index.stored_name(name)]])
    return parts


def _without_incidental_keys(config: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key not in _INCIDENTAL_KEYS:
            kept[key] = _without_incidental_keys(value) if isinstance(value, dict) else value
    return kept


def _first_rows_fingerprint(
    rope: dict[str, Any], model: MegatronArchitecture, index: WeightIndex
) -> str:
    """The fingerprint in checkpoints of format 1, which covers four rows of each tensor."""
    files = WeightFiles(index)
    digest = hashlib.sha256(_settings(model, rope).encode())
    for name, shape in sorted(model.tensor_shapes().items()):
        digest.update(f"{name} {shape}".encode())
        digest.update(files.read(name, (slice(0, 4),)).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _settings(model: MegatronArchitecture, rope: dict[str, Any]) -> str:
    numbers = [rope.get(key) or 0 for key in _ROPE_NUMBERS]
    numbers += [model.norm_eps, model.experts_per_token, model.normalises_routing]
    return f"{rope['rope_type']} {list(map(float, numbers))}"


def _tensor_digests(path: Path) -> dict[str, str]:
    """A hash of each tensor in a safetensors file, by name.

    safetensors returns only whole or sliced tensors, and not where their bytes lie. Reading the
    bytes in blocks needs little memory, and lets hashlib work in several threads at once. The
    threads have ended before any rank is forked.
    """
    tensors = parse_local_safetensors_file_metadata(path).tensors
    # The format puts the tensors' bytes at the end of the file, without gaps.
    data_bytes = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    data_start = path.stat().st_size - data_bytes
    with path.open("rb") as file, ThreadPoolExecutor() as pool:
        digests = pool.map(partial(_tensor_digest, file.fileno(), data_start), tensors.values())
        return dict(zip(tensors, digests, strict=True))


def _tensor_digest(descriptor: int, data_start: int, tensor: TensorInfo) -> str:
    digest = hashlib.sha256(tensor.dtype.encode())
    start, stop = tensor.data_offsets
    for offset in range(start, stop, _BLOCK_BYTES):
        size = min(_BLOCK_BYTES, stop - offset)
        digest.update(os.pread(descriptor, size, data_start + offset))
    return digest.hexdigest()
