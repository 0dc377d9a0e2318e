"""Reads a checkpoint without trusting it.

torch reads the tensors themselves with `weights_only`. But it reads `.metadata`, and any entry that
is not a tensor, as a pickle, which could run code. This reader allows only what we write.
"""

import pickle
from enum import Enum, EnumType
from pathlib import Path, PurePosixPath
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from nemo_like.errors import UserError

# For each module, the names that `.metadata` may use.
_ALLOWED_NAMES = {
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def _enum_member(owner: Any, name: str) -> Enum:
    """Python 3.11.2, which Debian 12 ships, pickles an enum's member as a call of `getattr`."""
    if not isinstance(owner, EnumType):
        raise pickle.UnpicklingError("it names builtins.getattr")
    return owner[name]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # Its module depends on the Python that saved it.
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class CheckpointReader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Read here, because dcp.load would wrap the refusal in an error of its own.
        path = folder / ".metadata"
        try:
            with path.open("rb") as file:
                self._metadata: Metadata = _RestrictedUnpickler(file).load()
            _check_entries(self._metadata)
        except Exception as error:  # A pickle can fail with any type of error.
            raise UserError(
                f"{path} is not as nemo-like writes it, and is not loaded: {error}. "
                "Use another checkpoint."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


def _check_entries(metadata: Metadata) -> None:
    """Every entry must be a tensor, stored in a file of the checkpoint's own folder."""
    for name, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            raise ValueError(f"{name} is no tensor")
    for storage in metadata.storage_data.values():
        if Path(storage.relative_path).name != storage.relative_path:
            raise ValueError(f"{storage.relative_path} lies outside the checkpoint")
