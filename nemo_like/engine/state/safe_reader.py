"""Reading a checkpoint without trusting it: its `.metadata` is a pickle, which could run code."""

import pickle
from enum import Enum, EnumType
from pathlib import Path, PurePosixPath
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from nemo_like.errors import UserError

_ALLOWED = {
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # Its module depends on the Python that saved it.
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class SafeReader(dcp.FileSystemReader):
    """torch reads the tensors themselves with `weights_only`, but anything else as a pickle."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Read here, because dcp.load would wrap the refusal in an error of its own.
        path = folder / ".metadata"
        try:
            with path.open("rb") as file:
                self._metadata: Metadata = _Unpickler(file).load()
            _check(self._metadata)
        except Exception as error:  # A pickle can fail with any type of error.
            raise UserError(
                f"{path} is not as nemo-like writes it, and is not loaded: {error}. "
                "Use another checkpoint."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


def _check(metadata: Metadata) -> None:
    for name, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            raise ValueError(f"{name} is no tensor")
    for place in metadata.storage_data.values():
        if Path(place.relative_path).name != place.relative_path:
            raise ValueError(f"{place.relative_path} lies outside the checkpoint")
