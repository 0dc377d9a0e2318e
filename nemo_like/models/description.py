"""Everything of a model but its weights: its config, generation settings and tokenizer.

Each checkpoint holds a description, so that an export needs no source model. It is a copy of the
source's own files, which therefore load wherever the source does. A file is rewritten only where
training has made it untrue.
"""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from nemo_like.models.files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    NAMED_TEMPLATES,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    as_id_list,
    carried_files,
    edit_config,
    edit_json,
    local_modules,
    read_json,
    remove_quantisation,
    write_json,
)
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource
from nemo_like.models.tensor_list import list_tensors, write_tensor_list
from nemo_like.models.tokenizer import names_wrong_class, vocabulary_files

UNTRAINED = "untrained.json"  # It has the digest of the untrained tensors, if there are any.

Templates = str | dict[str, str] | None  # One chat template, or several by name.


def write_description(
    folder: Path,
    source: ModelSource,
    stop_ids: Sequence[int],
    chat_template: Templates,
    end_of_turn: int | None = None,
) -> None:
    """Write the description into a new folder.

    `end_of_turn` is the token with which the model has learnt to end a reply, if any.
    """
    folder.mkdir()
    for name in carried_files(source.folder):
        shutil.copyfile(source.folder / name, folder / name)
    shutil.copyfile(source.folder / CONFIG, folder / CONFIG)
    _declare_tying(folder, source)
    remove_quantisation(folder)
    _remove_missing_code(folder)
    _write_generation_config(folder, source.generation_settings())
    _set_stop_ids(folder, stop_ids, end_of_turn)

    tokenizer = source.shared_tokenizer
    if tokenizer is not None:
        for name in vocabulary_files(tokenizer, source.folder):
            if not (folder / name).exists():
                shutil.copyfile(source.folder / name, folder / name)
        _edit_tokenizer(folder, tokenizer, chat_template or tokenizer.chat_template, end_of_turn)
    write_tensor_list(folder, list_tensors(source.weight_index, source.architecture))
    if source.untrained_digest:
        write_json(folder / UNTRAINED, {"digest": source.untrained_digest})


def read_untrained_digest(folder: Path) -> str | None:
    return read_json(folder / UNTRAINED, missing_ok=True).get("digest")


def _declare_tying(folder: Path, source: ModelSource) -> None:
    """The source's files may have a head of their own, or none, whatever its config says."""
    tied = source.architecture.tied
    for config in (source.hf_config, text_config(source.hf_config)):
        if bool(getattr(config, "tie_word_embeddings", tied)) != tied:
            edit_config(folder, tie_word_embeddings=tied)


def _remove_missing_code(folder: Path) -> None:
    """A hub model comes without its code, and trust_remote_code=True would fail to find that."""
    for path in (folder / CONFIG, folder / TOKENIZER_CONFIG):
        settings = read_json(path, missing_ok=True)
        classes = settings.get("auto_map")
        if not isinstance(classes, dict):
            continue
        kept = {key: entry for key, entry in classes.items() if _has_code(folder, entry)}
        if kept == classes:
            continue
        settings["auto_map"] = kept
        if not kept:
            del settings["auto_map"]
        write_json(path, settings)


def _has_code(folder: Path, entry: object) -> bool:
    """A tokenizer's entry names a slow class and a fast one, and the last is the one in use."""
    modules = local_modules(entry)
    return not modules or (folder / f"{modules[-1]}.py").is_file()


def _write_generation_config(folder: Path, settings: dict[str, Any]) -> None:
    is_derived_from_config = settings.pop("_from_model_config", not settings)
    if is_derived_from_config:
        settings = _generation_settings_in_config(folder) | settings
    write_json(folder / GENERATION_CONFIG, settings)


def upgrade_description(folder: Path) -> None:
    """Bring a copy of a format 1 description, which transformers 5 wrote, up to date."""
    generation = read_json(folder / GENERATION_CONFIG, missing_ok=True)
    stop_ids = as_id_list(generation.get("eos_token_id"))
    if generation.keys() <= {"eos_token_id"}:  # The source had no such file.
        write_json(folder / GENERATION_CONFIG, _generation_settings_in_config(folder) | generation)
    if not (folder / TOKENIZER).exists():
        return

    # These two spellings are the ones that transformers 4 does not know.
    settings = read_json(folder / TOKENIZER_CONFIG, missing_ok=True)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    write_json(folder / TOKENIZER_CONFIG, settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        _use_generic_class(folder)

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    end_of_turn = _appended_end_of_turn(folder, tokenizer, stop_ids)
    _set_stop_ids(folder, stop_ids, end_of_turn)
    _edit_tokenizer(folder, tokenizer, tokenizer.chat_template, end_of_turn)


def _appended_end_of_turn(
    folder: Path, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]
) -> int | None:
    """Format 1 appended the end of a turn to the stop ids, if the source did not name it."""
    if not stop_ids or stop_ids[-1] in [tokenizer.eos_token_id, *_eos_ids_in_config(folder)]:
        return None
    last_token = tokenizer.convert_ids_to_tokens(stop_ids[-1])
    if last_token and str(last_token) in str(tokenizer.chat_template):
        return stop_ids[-1]
    return None


def _eos_ids_in_config(folder: Path) -> list[int]:
    return as_id_list(read_json(folder / CONFIG).get("eos_token_id"))


def _generation_settings_in_config(folder: Path) -> dict[str, Any]:
    """transformers reads these only from a model without the generation_config.json that we add."""
    keys = GenerationConfig().to_dict().keys() - {"transformers_version", "_from_model_config"}
    config = read_json(folder / CONFIG)
    settings: dict[str, Any] = {}
    for level in (config.get("text_config") or {}, config):
        settings |= {key: level[key] for key in level if key in keys and level[key] is not None}
    return settings


def _set_stop_ids(folder: Path, stop_ids: Sequence[int], end_of_turn: int | None) -> None:
    if end_of_turn is not None:
        stop_ids = list(dict.fromkeys([end_of_turn, *stop_ids]))  # Some readers take the first.
        is_nested = "text_config" in read_json(folder / CONFIG)
        if is_nested or set(_eos_ids_in_config(folder)) != set(stop_ids):
            edit_config(folder, eos_token_id=stop_ids if len(stop_ids) > 1 else end_of_turn)
    if stop_ids:
        edit_json(folder / GENERATION_CONFIG, eos_token_id=list(stop_ids))


def _edit_tokenizer(
    folder: Path, tokenizer: PreTrainedTokenizerBase, templates: Templates, end_of_turn: int | None
) -> None:
    """Make the tokenizer's end token, padding and chat templates those of the trained model."""
    tokens = {}
    if end_of_turn is not None and end_of_turn != tokenizer.eos_token_id:
        tokens["eos_token"] = tokenizer.convert_ids_to_tokens(end_of_turn)
    pad = tokenizer.eos_token or tokens.get("eos_token")
    if tokenizer.pad_token is None and pad:
        tokens["pad_token"] = pad
        if read_json(folder / GENERATION_CONFIG).get("pad_token_id") is None:
            edit_json(folder / GENERATION_CONFIG, pad_token_id=tokenizer.convert_tokens_to_ids(pad))
    edit_json(folder / TOKENIZER_CONFIG, **tokens)
    if (folder / SPECIAL_TOKENS).exists():
        edit_json(folder / SPECIAL_TOKENS, **tokens)
    if names_wrong_class(folder):
        _use_generic_class(folder)

    named = _by_name(templates)
    for name, template in named.items():
        if "eos_token" in tokens and re.search(r"\beos_token\b", template):
            # The template must go on writing the token that it wrote in training.
            value = json.dumps(tokenizer.eos_token or "", ensure_ascii=False)
            named[name] = f"{{% set eos_token = {value} %}}\n{template}"
    _write_templates(folder, named)


def _use_generic_class(folder: Path) -> None:
    """Name the class that follows tokenizer.json exactly, in transformers 4 and 5 alike."""
    edit_json(
        folder / TOKENIZER_CONFIG,
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "attention_mask"],  # transformers 4 would add a third.
    )


def _write_templates(folder: Path, templates: dict[str, str]) -> None:
    for name, template in templates.items():
        path = folder / CHAT_TEMPLATE
        if name != "default":
            path = folder / NAMED_TEMPLATES / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, encoding="utf-8")

    if "default" in templates and (folder / PROCESSOR_TEMPLATE).exists():
        edit_json(folder / PROCESSOR_TEMPLATE, chat_template=templates["default"])

    # Readers that know only the copy in the tokenizer's settings must not find an outdated one.
    inline = read_json(folder / TOKENIZER_CONFIG, missing_ok=True).get("chat_template")
    if inline is None or _by_name(inline) == templates:
        return
    if list(templates) == ["default"]:
        edit_json(folder / TOKENIZER_CONFIG, chat_template=templates["default"])
    else:
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        edit_json(folder / TOKENIZER_CONFIG, chat_template=listed)


def _by_name(templates: Templates | list[dict[str, str]]) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {item["name"]: item["template"] for item in templates}
    return dict(templates or {})
