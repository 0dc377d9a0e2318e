"""The names of the files in a Hugging Face model folder, and access to those that hold JSON.

We edit settings as plain JSON. transformers would write them back in its newest spelling, which
older versions and other programs cannot read.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from nemo_like.errors import UserError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # Where older processors keep the chat template.
# A model with a vision or an audio tower needs these to prepare its other inputs.
PROCESSOR_FILES = ["processor_config.json", "*preprocessor_config.json", PROCESSOR_TEMPLATE]
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"  # Only sharded weights have one.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGE_REPORT = "merge.json"  # Ours, beside the weights of a base with an adapter merged in.
NAMED_TEMPLATES = "additional_chat_templates"
SPECIAL_TOKENS = "special_tokens_map.json"
_TOKENIZER_FILES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    "tokenizer.*.json",
    "added_tokens.json",
    "*.model",
    "tokenizer.model.*",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)


def read_json(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    """With `missing_ok`, a file that does not exist is read as an empty object."""
    if missing_ok and not path.exists():
        return {}
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"model.name: {path} must hold a JSON object.")
    return content


def edit_json(path: Path, **changes: object) -> None:
    """Set some keys. A file that already has these values keeps its bytes."""
    content = read_json(path, missing_ok=True)
    if content | changes != content:
        write_json(path, content | changes)


def edit_config(folder: Path, **changes: object) -> None:
    """Set some keys of config.json, and of the text model's config if one is nested in it."""
    nested = read_json(folder / CONFIG).get("text_config")
    if nested:
        changes["text_config"] = nested | changes
    edit_json(folder / CONFIG, **changes)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def as_id_list(ids: int | list[int] | None) -> list[int]:
    """A setting such as `eos_token_id` may hold no id, one id or a list of them."""
    if ids is None:
        return []
    if isinstance(ids, list):
        return ids
    return [ids]


def remove_quantisation(folder: Path) -> None:
    """Quantised weights are trained, and exported, as ordinary ones."""
    config = read_json(folder / CONFIG)
    levels = [config, config.get("text_config") or {}]
    removed = [level.pop("quantization_config", None) for level in levels]
    if any(removed):
        write_json(folder / CONFIG, config)


def carried_files(folder: Path) -> list[str]:
    """The names of a model's tokenizer and processor files, and of the code that they name."""
    paths: list[Path] = []
    for pattern in [*_TOKENIZER_FILES, *PROCESSOR_FILES]:
        paths += folder.glob(pattern)
    if not (folder / TOKENIZER).exists():
        # Only as a last resort, because a tokenizer that reads this file ignores chat templates.
        paths.append(folder / "tekken.json")
    for settings in (CONFIG, TOKENIZER_CONFIG):
        classes = read_json(folder / settings, missing_ok=True).get("auto_map")
        for module in local_modules(classes):
            if (code := folder / f"{module}.py").is_file():
                paths += [code, *map(Path, get_relative_import_files(code))]
    return sorted({path.name for path in paths if path.is_file() and path.parent == folder})


def local_modules(classes: object) -> list[str]:
    """The modules that `auto_map`, or an entry of it, names. Not those of other repositories."""
    return re.findall(r'"(\w+)\.\w+"', json.dumps(classes))


def settings_files(folder: Path) -> list[str]:
    """The names of all that a model's folder has beside its weights, and that we read."""
    paths = [folder / name for name in (CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE)]
    paths += sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))
    names = [str(path.relative_to(folder)) for path in paths if path.is_file()]
    return names + carried_files(folder)


def copy_files(source: Path, names: list[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
