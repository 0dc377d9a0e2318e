"""CSV and TSV. Every cell stays text, so that `NA`, `null` and `007` are trained as written."""

import csv
import re
import reprlib
from collections.abc import Collection
from itertools import chain, islice
from typing import TextIO

from nemo_like.data.formats.lines import read_lines, undecodable
from nemo_like.data.rows import MAX_CHARACTERS, FileError, Note, Row, RowError, Rows, decoded, fold

_HEADER_WITHIN = 30  # Lines.
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_QUOTING = 'Put a cell in "quotes" if it holds a separator, a line break or a (doubled) quote.'


def table_rows(text: TextIO, usual_separator: str, names: Collection[str], note: Note) -> Rows:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = read_lines(text)
    head = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, head)):
        return
    above, separator = _find_header(head, usual_separator, names)
    if titles := [line.strip() for line in head[:above] if line.strip(separator + ' \n"')]:
        note(f"the header is line {above + 1}, and {reprlib.repr(titles)} above it is not read")
    # Where the header has a space after each separator, so have the rows. Elsewhere it is text.
    spaced = re.fullmatch(r"[^{0}]*({0} [^{0}]*)+".format(re.escape(separator)), head[above])
    reader = csv.reader(
        chain(head[above:], lines), delimiter=separator, skipinitialspace=bool(spaced), strict=True
    )
    line = above + 1
    try:
        titled = next(reader)
        header = _header(titled, line)
        line = above + reader.line_num + 1
        for cells in reader:
            if cells == titled:
                note("a repeated header is not read")
            elif any(map(str.strip, cells)):
                yield f"line {line}", _row(header, cells)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise FileError(f"line {line}", f"the row cannot be read ({error}). {_QUOTING}") from None


def _find_header(head: list[str], usual: str, names: Collection[str]) -> tuple[int, str]:
    """The line and separator that give known column names. csv.Sniffer is misled by prose."""
    candidates, inside_cell = [], False
    for number, line in enumerate(head):
        for separator in (usual, *",;\t|"):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if known := sum(fold(cell) in names for cell in cells):
                # One known name may be a word of a title; two are a header.
                rank = inside_cell, known < 2, number, -len(cells)
                candidates.append((rank, number, separator))
        inside_cell ^= line.count('"') % 2 == 1
    if not candidates:
        first = next(line.strip() for line in head if line.strip())
        raise FileError(
            "",
            f"no header with a known column is in its first {_HEADER_WITHIN} lines; it starts "
            f"with {first[:200]!r}. Add a header such as question,answer, or name your columns: "
            "data.columns.question=NAME data.columns.answer=NAME.",
        )
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _header(cells: list[str], line: int) -> list[str]:
    width = max(number for number, cell in enumerate(cells, 1) if cell.strip())
    header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells[:width], 1)]
    if error := undecodable("".join(header)):
        raise FileError(f"line {line}", str(error))
    if len(set(map(fold, header))) < width:
        raise FileError(f"line {line}", f"two columns of {header} have one name. Rename one.")
    return header


def _row(header: list[str], cells: list[str]) -> Row | RowError:
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        return RowError(f"the row has {len(cells)} cells and the header {len(header)}. {_QUOTING}")
    row: Row = {}
    for name, cell in zip(header, cells, strict=False):
        is_chat = fold(name) in ("prompt", "completion") and _MESSAGES.match(cell)
        row[name] = decoded(cell) if is_chat else cell or None
        if is_chat and isinstance(row[name], str):
            return RowError(f"`{name}` starts as messages but cannot be parsed. Write it as JSON.")
    return undecodable("".join(cells)) or row
