"""`model.add_tokens`: a copy of a model whose tokenizer and tables have room for more tokens.

A table is a tensor with a row for each token: the embedding, the LM head, its bias, or Gemma 4's
per-layer embedding. The copy has its own files only where a table lies, and links to the others.
"""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from nemo_like.errors import UserError
from nemo_like.models.derived import Derivation, derived_folder
from nemo_like.models.files import (
    CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WEIGHTS_INDEX,
    copy_files,
    edit_json,
    read_json,
    settings_files,
    write_json,
)
from nemo_like.models.headers import FLOAT_DTYPES
from nemo_like.models.skeleton import build_skeleton, one_thread, text_config
from nemo_like.models.tokenizer import load_tokenizer, vocabulary_files

if TYPE_CHECKING:
    from nemo_like.models.source import ModelSource

_SIZE_KEYS = ("vocab_size", "vocab_size_per_layer_input")
_SCORED_KEYS = ("unpadded_vocab_size", "output_vocab_size")  # Later tokens get no logit.
_ROWS_AT_ONCE = 4096


def add_tokens(base: "ModelSource", tokens: list[str], weights: bool) -> tuple[Path, Derivation]:
    """The folder of the model with these tokens. It has weights only if `weights` is set."""
    _check_list(tokens)
    derivation = Derivation(base, list(tokens))
    inputs = base.weight_index.paths if weights else []
    return derived_folder(derivation, inputs, partial(_write, base, tokens, weights)), derivation


def set_vocabulary_size(folder: Path, old_size: int, size: int) -> None:
    """In config.json, as transformers' resize_token_embeddings does."""
    if size == old_size:
        return
    config = read_json(folder / CONFIG)
    loaded = text_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    of_text_model = config.get("text_config") or config
    for key in _SIZE_KEYS:
        if getattr(loaded, key, None) == old_size:
            of_text_model[key] = size
        if config.get(key) == old_size:
            config[key] = size
    write_json(folder / CONFIG, config)


def _check_list(tokens: Sequence[str]) -> None:
    seen = set()
    for token in tokens:
        if not isinstance(token, str) or not token.strip():
            raise UserError(
                f"model.add_tokens holds {token!r}, which is no token. Put each in quotes: "
                """'model.add_tokens=["<|tool|>","[END]"]'."""
            )
        if token.isdigit():  # As a special token, it would also split every number that holds it.
            raise UserError(
                f"model.add_tokens holds the number {token}. Give each token's text, not an id. To "
                "train the rows of known ids under LoRA, use lora.tokens."
            )
        if token in seen:
            raise UserError(f"model.add_tokens holds {token!r} twice. Remove one.")
        seen.add(token)


def _write(base: "ModelSource", tokens: list[str], weights: bool, folder: Path) -> None:
    tokenizer = base.tokenizer()
    if tokenizer is None or not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"model.add_tokens needs a tokenizer to add them to, and {base.name} has no "
            f"{TOKENIZER}. Put one in its folder."
        )
    names = [*settings_files(base.folder), *vocabulary_files(tokenizer, base.folder)]
    copy_files(base.folder, names, folder)
    known = tokenizer.get_vocab()
    ids = _extend_tokenizer(tokenizer, tokens, folder)
    if load_tokenizer(folder, base.trust_remote_code).convert_tokens_to_ids(tokens) != ids:
        raise _cannot_add(base, "its tokenizer's own code does not read them from its files")

    new_ids = [index for token, index in zip(tokens, ids, strict=True) if token not in known]
    for key in _SCORED_KEYS:
        if (getattr(text_config(base.hf_config), key, None) or np.inf) <= max(ids):
            raise _cannot_add(base, f"the {key} in its config would keep it from predicting them")
    size = max(base.architecture.vocab, max(ids) + 1)
    set_vocabulary_size(folder, base.architecture.vocab, size)
    grown = _grown_tensors(base, folder, size)
    if weights:
        with one_thread():
            _write_weights(base, grown, size, new_ids, folder)


def _cannot_add(base: "ModelSource", reason: str) -> UserError:
    return UserError(
        f"model.add_tokens cannot add tokens to {base.name}, because {reason}. Use tokens that "
        "its tokenizer has in reserve, or ordinary text."
    )


def _extend_tokenizer(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], folder: Path
) -> list[int]:
    """Edit the copies of the tokenizer's files. Returns the ids of all the `tokens`."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    special = [token for token in tokens if token not in added]
    for token in special:
        # In a byte-level vocabulary, "é" is the name of one byte, and would keep that byte's id.
        if token in vocabulary and (text := tokenizer.decode([vocabulary[token]])) != token:
            raise UserError(
                f"model.add_tokens holds {token!r}, which is the tokenizer's own name for the text "
                f"{text!r}. Choose another spelling."
            )
    core = tokenizer.backend_tokenizer
    core.add_special_tokens(
        [AddedToken(token, special=True, normalized=False) for token in special]
    )
    core.save(str(folder / TOKENIZER))
    ids = {token: core.token_to_id(token) for token in tokens}
    _declare_special({token: ids[token] for token in special}, folder)
    return list(ids.values())


def _declare_special(ids: dict[str, int], folder: Path) -> None:
    """transformers reads these lists in place of the one in tokenizer.json, where they exist."""
    settings = read_json(folder / TOKENIZER_CONFIG, missing_ok=True)
    if "added_tokens_decoder" in settings:
        flags = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
        for token, index in ids.items():
            entry = {"content": token, **flags, "special": True}
            settings["added_tokens_decoder"][str(index)] = entry
    key = "additional_special_tokens"
    if isinstance(settings.get("extra_special_tokens"), list):  # As transformers 5 spells it.
        key = "extra_special_tokens"
    settings[key] = [*(settings.get(key) or []), *ids]
    write_json(folder / TOKENIZER_CONFIG, settings)
    if listed := read_json(folder / SPECIAL_TOKENS, missing_ok=True).get(key):
        edit_json(folder / SPECIAL_TOKENS, **{key: [*listed, *ids]})


def _grown_tensors(base: "ModelSource", folder: Path, size: int) -> list[str]:
    """The model's tensors that the config in `folder` gives more rows."""
    if size == base.architecture.vocab:
        return []
    before = build_skeleton(base.hf_config).state_dict()
    after = build_skeleton(AutoConfig.from_pretrained(folder, trust_remote_code=False)).state_dict()
    grown = [name for name in after if after[name].shape != before[name].shape]
    for name in [base.architecture.embedding, base.architecture.head, *grown]:
        has_row_per_token = after[name].shape == (size, *before[name].shape[1:])
        if not (has_row_per_token and after[name].is_floating_point()):
            raise _cannot_add(base, f"{name} does not simply have weights for each token")
    return grown


def _write_weights(
    base: "ModelSource", grown: list[str], size: int, new_ids: list[int], folder: Path
) -> None:
    """A new token that lands on a spare row starts afresh there too: that row was never a token's.

    This holds only for the embedding and the head, since an adapter can carry no other rows.
    """
    index, model = base.weight_index, base.architecture
    resized = _stored_tables(base, grown)
    if grown:  # Multi-token-prediction layers have copies of the tables.
        for name in index.placement.carried:
            if index.stored_shapes[name][:1] == (model.vocab,):
                resized.append(name)
    tables: dict[str, list[int]] = {name: [] for name in resized}
    if new_ids:
        tables |= dict.fromkeys(_stored_tables(base, [model.embedding, model.head]), new_ids)
    for name in tables:
        if name not in index.headers or index.headers[name].dtype not in FLOAT_DTYPES:
            raise _cannot_add(base, f"{name} is quantised")

    for path in index.paths:
        target = folder / path.relative_to(base.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        changed = [name for name in tables if index.headers[name].path == path]
        if not changed:
            target.symlink_to(path.resolve())
            continue
        tensors = load_file(path)  # They are mapped into memory, not read.
        for name in changed:
            tensors[name] = _with_mean_rows(tensors[name], size, tables[name])
        save_file(tensors, target, metadata={"format": "pt"})
    if (base.folder / WEIGHTS_INDEX).exists():
        shutil.copyfile(base.folder / WEIGHTS_INDEX, folder / WEIGHTS_INDEX)


def _stored_tables(base: "ModelSource", names: list[str]) -> list[str]:
    placement = base.weight_index.placement
    stored = []
    for name in names:
        if name in placement:  # Of two tied tensors, the files may hold only one.
            stored += placement.stored_names(name)
    return stored


def _with_mean_rows(table: Tensor, size: int, new_ids: list[int]) -> Tensor:
    """transformers also starts them at the mean, with noise of 0.00003 standard deviations."""
    total: Any = 0.0
    for rows in table.split(_ROWS_AT_ONCE):  # numpy adds the rows in the same order on every CPU.
        total += rows.float().numpy().sum(axis=0, dtype=np.float64)
    mean = torch.as_tensor(total / len(table)).to(table.dtype)
    result = torch.cat([table, mean.expand(max(size - len(table), 0), *table.shape[1:])])
    result[new_ids] = mean
    return result
