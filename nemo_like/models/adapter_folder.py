"""A PEFT adapter as `model.name`: what it needs of its base, and the folder of the two merged.

All but the weights comes from the adapter's small files, so planning and previewing need neither
PEFT nor the base's weights. peft_merge.py makes the weights.
"""

import logging
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_like.errors import UserError
from nemo_like.models.derived import Derivation, derived_folder
from nemo_like.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    copy_files,
    read_json,
    remove_quantisation,
    settings_files,
)
from nemo_like.models.headers import has_weights, read_headers
from nemo_like.models.tokenizer import has_tokenizer, load_tokenizer, vocabulary_files
from nemo_like.models.vocabulary import set_vocabulary_size

if TYPE_CHECKING:
    from nemo_like.models.source import ModelSource

logger = logging.getLogger(__name__)

# Settings with which an adapter is more than a change of the base's weights.
_UNMERGEABLE = ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens", "layer_replication")
_NEVER_MERGED = ("XLORA", "POLY")
# These say where the base is and who wrote the file, and not what the adapter computes.
_INCIDENTAL_KEYS = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")


@dataclass(frozen=True)
class AdapterFolder:
    name: str  # As model.name gives it.
    folder: Path
    settings: dict[str, Any]  # Those in adapter_config.json.

    def refusal(self, problem: str) -> UserError:
        return UserError(f"model.name={self.name} is a PEFT adapter, and {problem}")


def read_adapter(name: str, folder: Path) -> AdapterFolder:
    """Refuses what can be refused before the base is downloaded."""
    settings = read_json(folder / ADAPTER_CONFIG)
    adapter = AdapterFolder(name, folder, settings)
    if has_weights(folder):
        raise adapter.refusal(
            "holds a whole model too. transformers would put the adapter on that model, and PEFT "
            "on the base that it names. Give the one or the other a folder of its own."
        )
    if not isinstance(settings.get("base_model_name_or_path") or None, str):
        raise adapter.refusal(f"names no base. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise adapter.refusal(
            f"has no {ADAPTER_WEIGHTS}. If it has a .bin file, load and save that with PEFT."
        )
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise adapter.refusal(f"has task_type={settings['task_type']}. Use one for CAUSAL_LM.")
    unmergeable = [key for key in _UNMERGEABLE if settings.get(key)]
    if settings.get("peft_type") in _NEVER_MERGED:
        unmergeable.append("peft_type")
    for key in unmergeable:
        raise adapter.refusal(
            f"with {key}={settings[key]} it cannot be merged into its base's weights. Start from "
            "the base, or from another kind of adapter."
        )
    return adapter


def merge(adapter: AdapterFolder, base: "ModelSource", weights: bool) -> tuple[Path, Derivation]:
    """The folder of the merged model. It has weights only if `weights` is set."""
    settings = {key: adapter.settings[key] for key in adapter.settings.keys() - _INCIDENTAL_KEYS}
    derivation = Derivation(base, sorted(settings.items()), (adapter.folder / ADAPTER_WEIGHTS,))
    inputs = [adapter.folder / name for name in settings_files(adapter.folder)]
    if weights:
        inputs += base.weight_index.paths
    return derived_folder(derivation, inputs, partial(_write, adapter, base, weights)), derivation


def _write(adapter: AdapterFolder, base: "ModelSource", weights: bool, folder: Path) -> None:
    token_count = _write_settings(adapter, base, folder)
    remove_quantisation(folder)
    size = _saved_rows(adapter, base) or max(base.architecture.vocab, token_count)
    set_vocabulary_size(folder, base.architecture.vocab, size)
    if not weights:
        return
    if find_spec("peft") is None:
        raise adapter.refusal("PEFT, which merges it, is not installed. Run `pip install peft`.")
    from nemo_like.models.peft_merge import write_merged

    logger.info("Merging %s into %s. The cache keeps the result.", adapter.name, base.name)
    write_merged(adapter, base, size, folder)


def _write_settings(adapter: AdapterFolder, base: "ModelSource", folder: Path) -> int:
    """The adapter's files win over the base's. Returns the length of its tokenizer, or 0."""
    from_base = settings_files(base.folder)
    from_adapter = [name for name in settings_files(adapter.folder) if name != CONFIG]
    token_count = 0
    if has_tokenizer(adapter.folder):
        try:
            tokenizer = load_tokenizer(adapter.folder, base.trust_remote_code)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise adapter.refusal(
                f"its tokenizer cannot be loaded: {error} Check that its files are whole, or "
                "remove them to use the base's."
            ) from None
        token_count = len(tokenizer)
        from_adapter += vocabulary_files(tokenizer, adapter.folder)
        from_base = [name for name in from_base if _is_apart_from_tokenizer(name)]
    elif base.shared_tokenizer is not None:
        from_base += vocabulary_files(base.shared_tokenizer, base.folder)
    copy_files(base.folder, from_base, folder)
    copy_files(adapter.folder, from_adapter, folder)
    return token_count


def _is_apart_from_tokenizer(name: str) -> bool:
    return any(map(Path(name).match, [CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES]))


def _saved_rows(adapter: AdapterFolder, base: "ModelSource") -> int | None:
    """If the adapter holds the embedding or the head whole, it was trained with that many rows."""
    endings: tuple[str, ...] = ()
    for table in (base.architecture.embedding, base.architecture.head):
        module = table.split(".")[-2]
        for wrapper in ("", ".base_layer", ".token_adapter.base_layer"):
            endings += (f".{module}{wrapper}.weight",)
    for name, header in read_headers([adapter.folder / ADAPTER_WEIGHTS]).items():
        if name.endswith(endings):
            return header.shape[0]
    return None
