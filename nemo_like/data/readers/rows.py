"""What the readers hand to the chat code: a row, its limits, its errors and its known columns.

The column names are here because a reader needs them too, to tell a table's header from a title.
"""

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
    "input_ids",
    "messages",
    "conversations",
    "conversation",
    "prompt",
    "instruction",
    "question",
    "input",
    "text",
    "query",
)
KNOWN_COLUMNS = frozenset(SHAPE_COLUMNS) | {
    "labels",
    "attention_mask",
    "completion",
    "answer",
    "output",
    "response",
    "context",
    "history",
    "system",
    "system_prompt",
    "tools",
    "functions",
    "chat_template_kwargs",
}
# The two replies of preference data.
CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED_COLUMNS = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "non_preferred_output",
)
RANKED_COLUMN = "completions"  # NeMo RL's replies, each with its rank.
PAIR_ID_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
PAIR_COLUMNS = (*CHOSEN_COLUMNS, *REJECTED_COLUMNS, RANKED_COLUMN, *PAIR_ID_COLUMNS)

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# A quoted string, in group 1, or the gap between two objects that no comma separates.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)""")


class RowError(Exception):
    """What is wrong with a row, and the cure. Whoever reads the file adds the place."""


class FileError(Exception):
    """A fault that hides where the next row starts. Its arguments are the place and the problem."""


Row = dict[str, Any]
Rows = Iterator[tuple[str, Row | RowError]]  # Each with its place, such as "line 7".
Note = Callable[[str], None]  # Takes a remark for the user.


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """A column's name without its case and spacing: `Input IDs ` becomes `input_ids`."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def as_flag(value: Any) -> bool | None:
    """True or false, however a file spells it. None for any other value."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().casefold())
    if value in (0, 1):
        return bool(value)
    return None


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):  # Python would silently keep the last.
        raise ValueError("an object has the same key twice")
    return result


JSON = json.JSONDecoder(
    object_pairs_hook=_without_repeated_keys,
    parse_float=parse_float,
    parse_constant=parse_float,
    strict=False,  # Allows a tab or a line break inside a string.
)


def is_too_deep(value: Any) -> bool:
    """It goes level by level, because recursion could overflow the stack on just such a value."""
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, dict | list)]
        if not next_level:
            return False
        level = next_level
    return True


def parse_cell(value: Any) -> Any:
    """The list or object that a cell spells, in JSON or as pandas writes it; else the cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (JSON.decode, _python_literal):
        try:
            parsed = parse(value.strip())
            # This fails for a type that JSON lacks, such as a set, and for half of an emoji.
            json.dumps(parsed, ensure_ascii=False).encode()
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, dict | list) and not is_too_deep(parsed):
            return parsed
    return value


def _python_literal(text: str) -> Any:
    """pandas writes an array as numpy prints it, without commas between its objects."""
    with_commas = _STRING_OR_GAP.sub(lambda match: match[1] or "},", text)
    tree = ast.parse(with_commas, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            _without_repeated_keys([(ast.literal_eval(key), None) for key in node.keys if key])
    return ast.literal_eval(tree)
