"""CSV and TSV. Every cell stays text, so that `NA`, `null` and `007` are trained as written."""

import csv
import re
import reprlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import TextIO

from nemo_like.data.readers.header import FENCE, HEADER_WITHIN, find_header
from nemo_like.data.readers.lines import encoding_error, read_lines
from nemo_like.data.readers.rows import (
    MAX_CHARACTERS,
    TOO_LONG,
    FileError,
    Note,
    Row,
    RowError,
    Rows,
    normalise_name,
    parse_cell,
)

Record = tuple[int, list[str], list[str]]  # The number of its first line, its cells, its lines.

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_QUOTING = 'Put a cell in "quotes" if it holds a separator, a line break or a (doubled) quote.'


def table_rows(text: TextIO, usual_separator: str, names: Collection[str], note: Note) -> Rows:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = read_lines(text)
    head = list(islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, head)):
        return
    above, separator = find_header(head, usual_separator, names)
    if titles := [line.strip() for line in head[:above] if line.strip(separator + ' \n"')]:
        note(f"the header is line {above + 1}, and {reprlib.repr(titles)} above it is not read")
    # Where the header has a space after each separator, so have the rows. Elsewhere it is text.
    spaced = re.fullmatch(r"[^{0}]*({0} [^{0}]*)+".format(re.escape(separator)), head[above])
    records = _records(chain(head[above:], lines), above + 1, separator, bool(spaced))
    if any(map(FENCE.fullmatch, head[:above])):
        records = _inside_fence(records)
    line, titled, _ = next(records)
    header = _header(titled, line)
    between_cells = separator + " " if spaced else separator
    for line, cells, _ in _without_stray_quotes(records, between_cells, len(titled), note):
        if cells == titled:
            note("a repeated header is not read")
        elif any(map(str.strip, cells)):
            yield f"line {line}", _row(header, cells)


def _records(lines: Iterator[str], number: int, separator: str, spaced: bool) -> Iterator[Record]:
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            yield number, cells, consumed.copy()
            number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        problem = f"the row cannot be read, because a quote is out of place ({error}). {_QUOTING}"
        raise FileError(f"line {number}", TOO_LONG if "limit" in str(error) else problem) from None


def _inside_fence(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        if FENCE.fullmatch(record[2][0]):
            break
        yield record
    for number, cells, _ in records:
        if any(map(str.strip, cells)):
            raise FileError(
                f"line {number}",
                "text follows the Markdown fence that holds the table. Keep only the table.",
            )


def _without_stray_quotes(
    records: Iterator[Record], between_cells: str, width: int, note: Note
) -> Iterator[Record]:
    """Refuse a quote that was meant as text, but that joins the rows up to the next one.

    `"5 feet` and a later `3 inch"` make a valid quoted cell. It shows in that each of its lines
    is a whole row. As that can be chance, it is trusted in a file that quotes other cells properly.
    """
    suspect, possible, quotes_properly = "", "", False
    for record in records:
        number, cells, lines = record
        if width > 1 and len(lines) > 1 and _may_be_rows(lines, between_cells, width):
            remark = (
                f'the quote (") on line {number} is closed on line {number + len(lines) - 1}, '
                "which makes one row of lines that each look like a row"
            )
            if _are_whole_rows(lines, between_cells, width):
                suspect = suspect or remark
            else:
                possible = possible or remark
        elif not quotes_properly:
            quotes_properly = any(_needed_quotes(cell, lines, between_cells[0]) for cell in cells)
        yield record
    if suspect and not quotes_properly:
        raise FileError(
            "",
            f'{suspect}. If the quote is text, write the cell "5 feet as """5 feet". If it is one '
            "row, quote all its cells. Or save the file as JSON Lines.",
        )
    if suspect or (possible and not quotes_properly):
        note(suspect or possible)


def _may_be_rows(lines: list[str], between_cells: str, width: int) -> bool:
    return all(len(line.split(between_cells)) == width for line in (lines[0], lines[-1]))


def _are_whole_rows(lines: list[str], between_cells: str, width: int) -> bool:
    # A writer that quotes on purpose has also quoted the cell next to this one, or a quote in it.
    if f'"{between_cells}"' in "".join(lines) or '""' in "".join(lines):
        return False
    for line in filter(str.strip, lines):
        first, *others = cells = line.split(between_cells)
        # A comma in prose has a space after it, and a tab in code starts the line.
        is_prose = between_cells != "\t" and any(cell.startswith(" ") for cell in others)
        if len(cells) != width or is_prose or not first.strip():
            return False
    return True


def _needed_quotes(cell: str, lines: list[str], separator: str) -> bool:
    if separator in cell or "\n" in cell:
        return True
    return '"' in cell and '"' + cell.replace('"', '""') + '"' in lines[0]


def _header(cells: list[str], line: int) -> list[str]:
    width = max(number for number, cell in enumerate(cells, 1) if cell.strip())
    header = [cell.strip() or f"column {number}" for number, cell in enumerate(cells[:width], 1)]
    if error := encoding_error("".join(header)):
        raise FileError(f"line {line}", str(error))
    if len(set(map(normalise_name, header))) < width:
        raise FileError(f"line {line}", f"two columns of {header} have one name. Rename one.")
    return header


def _row(header: list[str], cells: list[str]) -> Row | RowError:
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        return RowError(f"the row has {len(cells)} cells and the header {len(header)}. {_QUOTING}")
    row: Row = {}
    for name, cell in zip(header, cells, strict=False):
        is_chat = normalise_name(name) in ("prompt", "completion") and _MESSAGES.match(cell)
        row[name] = parse_cell(cell) if is_chat else cell or None
        if is_chat and isinstance(row[name], str):
            return RowError(f"`{name}` starts as messages but cannot be parsed. Write it as JSON.")
    return encoding_error("".join(cells)) or row
