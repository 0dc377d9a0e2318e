"""Loading a model's tokenizer so that it gives the ids that the model was trained on.

transformers' classes, such as LlamaTokenizer, take only the vocabulary from tokenizer.json and
split text in their own way. A model that names the wrong class then loses its spaces.
"""

import json
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import (
    AutoTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from nemo_like.models.files import PROCESSOR_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, read_json

# The clean-up would remove the space from decoded text such as "x , y".
_OPTIONS: dict[str, Any] = {"clean_up_tokenization_spaces": False}
_SAMPLE_WORDS = 500


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def load_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    tokenizer = _load(folder, trust_remote_code)
    if not tokenizer.chat_template:  # A model with a vision tower may leave it to its processor.
        processor_settings = read_json(folder / PROCESSOR_TEMPLATE, missing_ok=True)
        tokenizer.chat_template = processor_settings.get("chat_template")
    return tokenizer


def _load(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    if trust_remote_code and "auto_map" in _settings(folder):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=True, **_OPTIONS)
    if (folder / TOKENIZER).exists():
        return _from_tokenizer_json(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **_OPTIONS)
    differs_on_purpose = _settings(folder).get("add_prefix_space") is False
    if (folder / "tokenizer.model").exists() and not differs_on_purpose:
        return _equal_to_sentencepiece(tokenizer, folder)
    return tokenizer


def _equal_to_sentencepiece(
    tokenizer: PreTrainedTokenizerBase, folder: Path
) -> PreTrainedTokenizerBase:
    """`tokenizer`, or that of another class if it disagrees with SentencePiece on a sample text.

    Each of transformers' classes converts only some kinds of tokenizer.model correctly.
    """
    reference = SentencePieceProcessor(str(folder / "tokenizer.model"))
    pieces = [reference.decode([token]) for token in range(len(reference))]
    words = [piece for piece in pieces if piece.isascii() and piece.isalpha()]
    sample = " ".join(words[:_SAMPLE_WORDS])
    expected_ids = reference.encode(sample)
    if tokenizer.encode(sample, add_special_tokens=False) == expected_ids:
        return tokenizer
    for other_class in (LlamaTokenizer, PreTrainedTokenizerFast):
        tokenizer = other_class.from_pretrained(folder, **_OPTIONS)
        if tokenizer.encode(sample, add_special_tokens=False) == expected_ids:
            return tokenizer
    raise ValueError(
        "this version of transformers converts tokenizer.model to other ids than "
        "SentencePiece gives. Upgrade transformers, or add the model's tokenizer.json."
    )


def _from_tokenizer_json(folder: Path) -> PreTrainedTokenizerBase:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **_OPTIONS)
    if tokenizer.eos_token is None:  # The files leave the special tokens to the class's defaults.
        defaults = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).special_tokens_map
        vocabulary = tokenizer.get_vocab()
        known = {role: token for role, token in defaults.items() if token in vocabulary}
        tokenizer.add_special_tokens(known)
    return tokenizer


def vocabulary_files(tokenizer: PreTrainedTokenizerBase, folder: Path) -> list[str]:
    """The files that the tokenizer's class reads. Remote code names its own."""
    names = [Path(name).name for name in tokenizer.vocab_files_names.values()]
    return [name for name in names if (folder / name).is_file()]


def names_wrong_class(folder: Path) -> bool:
    """Whether a byte-level tokenizer is declared as Llama's, which marks spaces in another way."""
    path = folder / TOKENIZER
    declared = _settings(folder).get("tokenizer_class")
    if declared not in ("LlamaTokenizer", "LlamaTokenizerFast") or not path.exists():
        return False
    pipeline = read_json(path)
    return '"ByteLevel"' in json.dumps([pipeline.get("pre_tokenizer"), pipeline.get("decoder")])


def _settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / TOKENIZER_CONFIG, missing_ok=True)
