"""JSON Lines and JSON documents, told apart by their content, and both read as a stream.

Documents are streamed with the standard decoder's `raw_decode`. ijson would respell numbers (`1E3`
as `1E+3`), refuse the `NaN` that Python writes, and report a fault without its line.
"""

import json
import re
from collections.abc import Collection
from itertools import chain, islice
from typing import Any, TextIO

from nemo_like.data.readers.lines import encoding_error, read_lines
from nemo_like.data.readers.rows import (
    JSON,
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LONG,
    FileError,
    Note,
    Row,
    RowError,
    Rows,
    is_too_deep,
    normalise_name,
)

_BLOCK = 1 << 20
# A document opens with an array, or with an object that goes on past the first line.
_DOCUMENT = re.compile(r"\s*(\[|\{(.*[\[{]|.*[^}\s]\s*,)?[ \t]*[\r\n])")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def json_rows(text: TextIO, head: str, names: Collection[str], note: Note) -> Rows:
    """`head` is the start of the text, and `names` are the known column names."""
    rows = _document(text) if _DOCUMENT.match(head) else _lines(text)
    first_two = list(islice(rows, 2))
    if len(first_two) == 1:  # A file's only object may hold all of its rows.
        place, whole = first_two[0]
        if isinstance(whole, dict) and (key := _wrapping_key(whole, names)):
            note(f"the rows are those of the list `{key}`")
            return _listed_rows(whole[key], place)
        if isinstance(whole, dict) and _is_by_column(whole, names):
            return _rows_from_columns(whole, place)
    return chain(first_two, rows)


def _is_row(value: Any, names: Collection[str]) -> bool:
    return isinstance(value, dict) and any(normalise_name(key) in names for key in value)


def _wrapping_key(whole: Row, names: Collection[str]) -> str | None:
    """The key of the only list of rows, such as `data` in {"version": 1, "data": [row, ...]}."""
    if _is_row(whole, names):
        return None
    keys = []
    for key, value in whole.items():
        if isinstance(value, list) and any(_is_row(item, names) for item in value):
            keys.append(key)
    return keys[0] if len(keys) == 1 else None


def _listed_rows(items: list[Any], place: str) -> Rows:
    for number, item in enumerate(items, 1):
        yield f"{place}, item {number}", _checked(item, "")


def _is_by_column(whole: Row, names: Collection[str]) -> bool:
    """Whether it is {"question": {"0": ...}, "answer": {"0": ...}}, pandas' default form."""
    first = next(iter(whole.values()), None)
    if not (isinstance(first, dict) and all(map(str.isdigit, first))):
        return False
    for column in whole.values():
        if not isinstance(column, dict) or column.keys() != first.keys():
            return False
    return _is_row(whole, names)


def _rows_from_columns(columns: Row, place: str) -> Rows:
    for label in next(iter(columns.values())):
        yield f"{place}, row {label}", {name: cells[label] for name, cells in columns.items()}


def _lines(text: TextIO) -> Rows:
    for number, line in enumerate(read_lines(text), 1):
        if line := line.strip().removesuffix(","):
            try:
                row = _checked(JSON.decode(line), line)
            except (ValueError, RecursionError) as error:
                row = RowError(_explain(error))
            yield f"line {number}", row


def _document(text: TextIO) -> Rows:
    """The items of arrays, and objects that span several lines."""
    buffer = ""
    position = 0  # In `buffer`.
    line = 1  # The line of the file at `position`.
    items = 0
    in_array = False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap is not None
        line += buffer.count("\n", position, gap.end())
        position = gap.end()
        if position == len(buffer):
            buffer = text.read(_BLOCK)
            position = 0
            if not buffer:
                break
        elif buffer[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
        else:
            try:
                value, end = JSON.raw_decode(buffer, position)
            except (ValueError, RecursionError) as error:
                buffer = _read_further(text, buffer[position:], line, error)
                position = 0
                continue
            items += 1
            place = f"line {line}, item {items}" if in_array else f"line {line}"
            yield place, _checked(value, buffer[position:end])
            line += buffer.count("\n", position, end)
            position = end
    if in_array:
        raise FileError(f"line {line}", "the JSON array has no closing ]. Is the file cut short?")


def _read_further(text: TextIO, row_so_far: str, line: int, error: Exception) -> str:
    """A row that failed to parse may only be incomplete, until the file or the size limit ends."""
    room = max(0, MAX_CHARACTERS - len(row_so_far))
    # Doubling the text keeps the time for a long row linear.
    if more := text.read(min(max(_BLOCK, len(row_so_far)), room)):
        return row_so_far + more
    if isinstance(error, json.JSONDecodeError):
        row_start = len(error.doc) - len(row_so_far)
        is_at_end = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 10
        if is_at_end and not room:
            raise FileError(f"line {line}", TOO_LONG) from None
        line += error.doc.count("\n", row_start, error.pos)
    raise FileError(f"line {line}", _explain(error)) from None


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        if error.doc.startswith(("//", "/*", "#"), error.pos):
            return "the row is not valid JSON, which has no comments. Remove the comment."
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"the row is not valid JSON ({error.msg}, near {near!r})."
    return f"the row is not valid JSON ({error})."


def _checked(value: Any, text: str) -> Row | RowError:
    """The row, or what is wrong with it. Its source `text` shows which checks can be skipped."""
    if not isinstance(value, dict):
        return RowError('the row is not a JSON object, such as {"question": ..., "answer": ...}.')
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        return RowError(TOO_DEEP)
    if error := encoding_error(text):
        return error
    has_surrogates = "\\ud" in text or "\\uD" in text
    if has_surrogates and encoding_error(json.dumps(value, ensure_ascii=False)):
        return RowError("the row has half of an escaped emoji, which is not text. Remove it.")
    return value
