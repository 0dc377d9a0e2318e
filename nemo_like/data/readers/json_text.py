"""JSON Lines and JSON documents, told apart by their content, and both read as a stream."""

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
_DOCUMENT = re.compile(r"\s*(\[|\{(.*[\[{]|.*[^}\s]\s*,)?[ \t]*[\r\n])")
_GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(text: TextIO, head: str, names: Collection[str], note: Note) -> Rows:
    found = _document(text) if _DOCUMENT.match(head) else _lines(text)
    first = list(islice(found, 2))
    if len(first) == 1:
        place, only = first[0]
        if isinstance(only, dict) and (key := _wrapping_key(only, names)):
            note(f"the rows are those of the list `{key}`")
            items = enumerate(only[key], 1)
            return ((f"{place}, item {number}", _checked(item, "")) for number, item in items)
        if isinstance(only, dict) and _is_by_column(only, names):
            labels = next(iter(only.values()))
            rows = ((label, {key: cells[label] for key, cells in only.items()}) for label in labels)
            return ((f"{place}, row {label}", row) for label, row in rows)
    return chain(first, found)


def _is_by_column(row: Row, names: Collection[str]) -> bool:
    """{"question": {"0": ...}, "answer": {"0": ...}}, which pandas writes by default."""
    first = next(iter(row.values()), None)
    return (
        isinstance(first, dict)
        and all(isinstance(cells, dict) and cells.keys() == first.keys() for cells in row.values())
        and all(map(str.isdigit, first))
        and any(normalise_name(key) in names for key in row)
    )


def _wrapping_key(row: Row, names: Collection[str]) -> str | None:
    """`data` in {"version": 1, "data": [row, ...]}."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(normalise_name(key) in names for key in value)

    if is_row(row):
        return None
    keys = [key for key, cell in row.items() if isinstance(cell, list) and any(map(is_row, cell))]
    return keys[0] if len(keys) == 1 else None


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
    buffer, at, line, item, in_array = "", 0, 1, 0, False
    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            buffer, at = text.read(_BLOCK), 0
            if not buffer:
                break
        elif buffer[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
        else:
            try:
                value, end = JSON.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                # Until the file or the limit ends, the row may only be incomplete.
                more = text.read(min(max(_BLOCK, len(buffer) - at), _room(len(buffer) - at)))
                if not more:
                    raise _failure(error, buffer, at, line) from None
                buffer, at = buffer[at:] + more, 0
                continue
            item += 1
            yield f"line {line}" + f", item {item}" * in_array, _checked(value, buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end
    if in_array:
        raise FileError(f"line {line}", "the JSON array has no closing ]. Is the file cut short?")


def _room(used: int) -> int:
    return max(0, MAX_CHARACTERS - used)


def _failure(error: Exception, buffer: str, at: int, line: int) -> FileError:
    if isinstance(error, json.JSONDecodeError):
        cut = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 10
        if cut and not _room(len(buffer) - at):
            return FileError(f"line {line}", TOO_LONG)
        line += buffer.count("\n", at, error.pos)
    return FileError(f"line {line}", _explain(error))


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
    if not isinstance(value, dict):
        return RowError('the row is not a JSON object, such as {"question": ..., "answer": ...}.')
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        return RowError(TOO_DEEP)
    if error := encoding_error(text):
        return error
    if ("\\ud" in text or "\\uD" in text) and encoding_error(json.dumps(value, ensure_ascii=False)):
        return RowError("the row has half of an escaped emoji, which is not text. Remove it.")
    return value
