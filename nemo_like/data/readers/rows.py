"""What readers and shapes agree on: a row, its limits, and the names of its columns."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from nemo_like.data.readers.numbers import parse_float

MAX_CHARACTERS = 32_000_000
MAX_DEPTH = 100
TOO_LONG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

# Each of these decides a row's shape, and the first that the row has wins.
SHAPE_COLUMNS = (
    *("input_ids", "messages", "conversations", "conversation"),
    *("prompt", "instruction", "question", "input", "text", "query"),
)
# The two replies of preference data.
CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED_COLUMNS = (
    *("rejected", "rejected_response", "response_rejected", "rejected_messages"),
    "non_preferred_output",
)
KNOWN_COLUMNS = frozenset(SHAPE_COLUMNS) | {
    *("labels", "attention_mask", "completion", "answer", "output", "response"),
    *(
        "context",
        "history",
        "system",
        "system_prompt",
        "tools",
        "functions",
        "chat_template_kwargs",
    ),
}

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)""")


class RowError(Exception):
    """What is wrong with a row, and the cure. Whoever reads the file adds the place."""


class FileError(Exception):
    """A fault that no later row can be read past, as (place, problem)."""


Row = dict[str, Any]
Rows = Iterator[tuple[str, Row | RowError]]  # Each with its place, such as "line 7".
Note = Callable[[str], None]  # Takes a remark for the user.


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """`Input IDs ` is `input_ids`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def as_flag(value: Any) -> bool | None:
    """True or false, however a file spells it. None for any other value."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().casefold())
    return bool(value) if value in (0, 1) else None


def _object(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):  # Python would keep the last without a word.
        raise ValueError("an object has the same key twice")
    return result


JSON = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=parse_float, parse_constant=parse_float, strict=False
)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def parse_cell(value: Any) -> Any:
    """The list or object that a cell spells, in JSON or as pandas writes it; else the cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (JSON.decode, _python_literal):
        try:
            parsed = parse(value.strip())
            json.dumps(parsed, ensure_ascii=False).encode()  # Only JSON's types, and only text.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, dict | list) and not is_too_deep(parsed):
            return parsed
    return value


def _python_literal(text: str) -> Any:
    """pandas writes an array as numpy prints it, without commas between its objects."""
    tree = ast.parse(_STRING_OR_GAP.sub(lambda found: found[1] or "},", text), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            _object([(ast.literal_eval(key), None) for key in node.keys if key])
    return ast.literal_eval(tree)
