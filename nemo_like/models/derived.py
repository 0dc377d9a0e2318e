"""Models that are made from another: with an adapter merged in, or with more tokens.

Each is written to the cache once, as an ordinary model folder. So nothing else has to know how it
came about, and transformers and inference servers can load it too.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from nemo_like.errors import UserError
from nemo_like.models.files import settings_files
from nemo_like.storage import build_once
from nemo_like.storage.file_memo import file_state

if TYPE_CHECKING:
    from nemo_like.models.source import ModelSource

_CACHE_FOLDER = "derived-models-1"  # Raise the number when what is written there changes.


@dataclass(frozen=True)
class Derivation:
    """What a model was made from. This tells it apart, as its own last bits depend on the CPU."""

    base: "ModelSource"
    settings: Any  # A JSON value.
    tensor_files: tuple[Path, ...] = ()


def derived_folder(
    derivation: Derivation, inputs: list[Path], write: Callable[[Path], None]
) -> Path:
    """The folder that `write` fills, once for each state of the base's settings and of `inputs`."""
    base = derivation.base
    assert base.cache_dir is not None
    paths = [base.folder / name for name in settings_files(base.folder)]
    states = []
    for path in [*paths, *derivation.tensor_files, *inputs]:
        states.append([path.name, str(path.resolve()), *file_state(path)])
    key = hashlib.sha256(json.dumps([derivation.settings, states]).encode()).hexdigest()
    folder = base.cache_dir / _CACHE_FOLDER / key[:32]
    try:
        build_once(folder, write)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The model that is made from {base.name} cannot be written to {folder.parent} "
            f"({error}). Make room there, or choose another cache_dir."
        ) from None
    return folder
