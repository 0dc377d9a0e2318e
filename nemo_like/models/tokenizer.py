"""Loading a model's tokenizer so that it gives the ids that the model was trained on.

transformers' classes, such as LlamaTokenizer, take only the vocabulary from tokenizer.json and
split text in their own way. A model that names the wrong class then loses its spaces.
"""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def has_own_code(folder: Path) -> bool:
    return "auto_map" in _settings(folder)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    # The clean-up would remove the space from decoded text such as "x , y".
    options: dict[str, Any] = {"clean_up_tokenization_spaces": False}
    if not (folder / "tokenizer.json").exists() or (trust_remote_code and has_own_code(folder)):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if tokenizer.eos_token is None:  # The files leave the special tokens to the class's defaults.
        defaults = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).special_tokens_map
        vocabulary = tokenizer.get_vocab()
        known = {role: token for role, token in defaults.items() if token in vocabulary}
        tokenizer.add_special_tokens(known)
    return tokenizer


def names_wrong_class(folder: Path) -> bool:
    """Whether a byte-level tokenizer is declared as Llama's, which marks spaces in another way."""
    path = folder / "tokenizer.json"
    declared = _settings(folder).get("tokenizer_class")
    if declared not in ("LlamaTokenizer", "LlamaTokenizerFast") or not path.exists():
        return False
    pipeline = json.loads(path.read_bytes())
    return '"ByteLevel"' in json.dumps([pipeline.get("pre_tokenizer"), pipeline.get("decoder")])


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return json.loads(path.read_bytes()) if path.exists() else {}
