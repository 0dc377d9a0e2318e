"""CSV and TSV files, read with the standard `csv` module.

Every cell stays text, so that `NA`, `null` and `007` are trained as written. One stray quote can
silently join many rows into one cell, so much of this file is there to notice that.
"""

import csv
import re
import reprlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import TextIO

from nemo_like.data.readers.header import FENCE, HEADER_WITHIN, filled_width, find_header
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

# One row as `csv` reads it: the number of its first line, its cells, and the lines that it spans.
_Record = tuple[int, list[str], list[str]]

_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_QUOTING = 'Put a cell in "quotes" if it holds a separator, a line break or a (doubled) quote.'


def table_rows(text: TextIO, usual_separator: str, names: Collection[str], note: Note) -> Rows:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = read_lines(text)
    head = list(islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, head)):
        return
    header_index, separator = find_header(head, usual_separator, names)
    above = head[:header_index]
    if titles := [line.strip() for line in above if line.strip(separator + ' \n"')]:
        shown = reprlib.repr(titles)
        note(f"the header is line {header_index + 1}, and {shown} above it is not read")
    spaced = _has_space_after_separators(head[header_index], separator)
    records = _records(chain(head[header_index:], lines), header_index + 1, separator, spaced)
    if any(map(FENCE.fullmatch, above)):
        records = _inside_fence(records)
    line, header_cells, _ = next(records)
    header = _column_names(header_cells, line)
    between_cells = separator + " " if spaced else separator
    for line, cells, _ in _without_stray_quotes(records, between_cells, len(header_cells), note):
        if cells == header_cells:
            note("a repeated header is not read")
        elif any(map(str.strip, cells)):
            yield f"line {line}", _row(header, cells)


def _has_space_after_separators(header: str, separator: str) -> bool:
    """If the header has, so have the rows. Otherwise such a space belongs to the cell's text."""
    mark = re.escape(separator)
    return bool(re.fullmatch(rf"[^{mark}]*({mark} [^{mark}]*)+", header))


def _records(lines: Iterator[str], number: int, separator: str, spaced: bool) -> Iterator[_Record]:
    """`number` is that of the first of `lines` in the file."""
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
        if "limit" in str(error):
            raise FileError(f"line {number}", TOO_LONG) from None
        problem = f"the row cannot be read, because a quote is out of place ({error}). {_QUOTING}"
        raise FileError(f"line {number}", problem) from None


def _inside_fence(records: Iterator[_Record]) -> Iterator[_Record]:
    for number, cells, lines in records:
        if FENCE.fullmatch(lines[0]):
            break
        yield number, cells, lines
    for number, cells, _ in records:
        if any(map(str.strip, cells)):
            raise FileError(
                f"line {number}",
                "text follows the Markdown fence that holds the table. Keep only the table.",
            )


def _without_stray_quotes(
    records: Iterator[_Record], between_cells: str, width: int, note: Note
) -> Iterator[_Record]:
    """Refuse a quote that was meant as text, but that joins the rows up to the next one.

    `"5 feet` and a later `3 inch"` make a valid quoted cell, but each of its lines looks like a
    whole row. That can be chance, so a file that quotes other cells properly gets only a note.
    """
    suspect = ""  # The remark about the first record whose lines all look like rows.
    possible = ""  # The same, where only its first and last lines do.
    quotes_properly = False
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
    return len(lines[0].split(between_cells)) == len(lines[-1].split(between_cells)) == width


def _are_whole_rows(lines: list[str], between_cells: str, width: int) -> bool:
    # A writer that quotes on purpose has also quoted the cell next to this one, or a quote in it.
    text = "".join(lines)
    if f'"{between_cells}"' in text or '""' in text:
        return False
    for line in filter(str.strip, lines):
        cells = line.split(between_cells)
        first, *others = cells
        # A comma in prose has a space after it, and a tab in code starts the line.
        is_prose = between_cells != "\t" and any(cell.startswith(" ") for cell in others)
        if len(cells) != width or is_prose or not first.strip():
            return False
    return True


def _needed_quotes(cell: str, lines: list[str], separator: str) -> bool:
    if separator in cell or "\n" in cell:
        return True
    return '"' in cell and '"' + cell.replace('"', '""') + '"' in lines[0]


def _column_names(cells: list[str], line: int) -> list[str]:
    width = filled_width(cells)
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
        # These two may hold text or messages. Others are parsed when their meaning is known.
        if normalise_name(name) in ("prompt", "completion") and _STARTS_AS_MESSAGES.match(cell):
            row[name] = parse_cell(cell)
            if isinstance(row[name], str):
                problem = f"`{name}` starts as messages but cannot be parsed. Write it as JSON."
                return RowError(problem)
        else:
            row[name] = cell or None
    return encoding_error("".join(cells)) or row
