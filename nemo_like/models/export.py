"""Writing a trained model's weights into a Hugging Face folder.

A model may be larger than any host's memory, so the ranks share the safetensors shards out, and
each holds one at a time.
"""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, split_state_dict_into_shards_factory
from safetensors.torch import save_file

from nemo_like import heartbeat
from nemo_like.errors import UserError
from nemo_like.models.families import EMBEDDING
from nemo_like.models.files import (
    CONFIG,
    MERGE_REPORT,
    WEIGHTS_INDEX,
    copy_files,
    read_json,
    write_json,
)
from nemo_like.models.headers import DTYPES, read_headers
from nemo_like.models.tensor_list import ListedTensor, TensorList, read_tensor_list

EXPORTED_ADAPTER_CONFIG = "adapter/adapter_config.json"
EXPORTED_ADAPTER_WEIGHTS = "adapter/adapter_model.safetensors"
EXPORTED_BASE = "base"
_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DTYPE_KEYS = ("torch_dtype", "dtype")


@dataclass(frozen=True)
class ExportedTensors:
    """The tensors of an export, and the dtype that each has there."""

    listed: TensorList
    dtypes: dict[str, str]  # By torch's names.
    model_dtype: str  # The embedding's.

    @classmethod
    def choose(cls, description: Path, dtype: str, validated_in_bf16: bool) -> "ExportedTensors":
        """`dtype` is export.dtype. `validated_in_bf16` says that the run's model was in bf16.

        Rounding loses the updates that are small beside their weight, so "auto" rounds only where
        the run itself did, and the source is in bf16 too.
        """
        listed = read_tensor_list(description)
        embedding = EMBEDDING if EMBEDDING in listed else next(iter(listed))
        unrounded = []
        if dtype == "auto":
            unrounded = [name for name, tensor in listed.items() if tensor.is_kept_in_fp32]
            source_is_bf16 = listed[embedding].dtype == "bfloat16"
            trained_dtypes = {tensor.dtype for tensor in listed.values() if not tensor.is_untrained}
            keeps_source = validated_in_bf16 and source_is_bf16 and "float16" not in trained_dtypes
            dtype = "source" if keeps_source else "fp32"
        dtypes = {name: _exported_dtype(tensor, dtype) for name, tensor in listed.items()}
        return cls(listed, dtypes | dict.fromkeys(unrounded, "float32"), dtypes[embedding])

    @property
    def untrained(self) -> list[str]:
        return [name for name, tensor in self.listed.items() if tensor.is_untrained]

    def sizes(self) -> dict[str, int]:
        """In bytes."""
        sizes = {}
        for name, tensor in self.listed.items():
            sizes[name] = math.prod(tensor.shape) * getattr(torch, self.dtypes[name]).itemsize
        return sizes

    def are_in(self, paths: list[Path]) -> bool:
        """Whether these safetensors files are whole, and hold the tensors in these dtypes."""
        try:
            headers = read_headers(paths)
        except UserError:
            return False
        return {name: DTYPES.get(header.dtype) for name, header in headers.items()} == self.dtypes


def _exported_dtype(tensor: ListedTensor, dtype: str) -> str:
    is_copied = tensor.is_untrained and not tensor.is_dequantised
    if is_copied or dtype == "source":
        return tensor.dtype
    return _DTYPE_NAMES[dtype]


def write_weights(
    folder: Path,
    tensors: ExportedTensors,
    read: Callable[[list[str]], Iterable[tuple[str, torch.Tensor]]],
    shard_gb: float,
    rank: int,
    ranks: int,
) -> None:
    """Write this rank's share of the shards. `read` gives the named tensors, in any order.

    huggingface_hub plans the shards from the sizes alone. Its `save_torch_state_dict` would need
    the whole model in one process, where we hold one shard at a time.
    """
    split = split_state_dict_into_shards_factory(
        tensors.sizes(),
        get_storage_size=int,
        filename_pattern=constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=int(shard_gb * 1e9),
    )
    for file, names in list(split.filename_to_tensors.items())[rank::ranks]:
        shard = {}
        for name, tensor in read(names):
            # safetensors refuses tensors that share memory, as the experts of one stack do.
            dtype = getattr(torch, tensors.dtypes[name])
            shard[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        save_file(shard, folder / file, metadata={"format": "pt"})
        heartbeat.beat()
    if rank == 0 and split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / WEIGHTS_INDEX, index)


def declare_dtype(folder: Path, tensors: ExportedTensors) -> None:
    """Set the dtype in config.json. The key keeps the source's spelling, for older readers."""
    config = read_json(folder / CONFIG)
    declared = copy.deepcopy(config)
    if config.keys().isdisjoint(_DTYPE_KEYS):
        declared["dtype"] = tensors.model_dtype
    for level in (declared, declared.get("text_config") or {}):
        for key in level.keys() & _DTYPE_KEYS:
            level[key] = tensors.model_dtype
    if declared != config:
        write_json(folder / CONFIG, declared)


def write_adapter(folder: Path, adapters: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    """Add adapter/ to a folder that so far holds only a description, and give it a copy of that.

    config.json is left out: beside one, transformers would look there for the base weights too.
    """
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    names.remove(CONFIG)
    copy_files(folder, names, (folder / EXPORTED_ADAPTER_CONFIG).parent)
    tensors = {f"base_model.model.{name}": tensor for name, tensor in adapters.items()}
    save_file(tensors, folder / EXPORTED_ADAPTER_WEIGHTS, metadata={"format": "pt"})
    write_json(folder / EXPORTED_ADAPTER_CONFIG, config)


def write_base(folder: Path, base: Path, rank: int, ranks: int) -> None:
    """Add this rank's share of base/, for adapters whose base is otherwise only in the cache."""
    names = sorted(str(path.relative_to(base)) for path in base.rglob("*") if path.is_file())
    for name in names[rank::ranks]:
        if name != MERGE_REPORT:
            copy_files(base, [name], folder / EXPORTED_BASE)
            heartbeat.beat()
