"""Finding a table's header and its separator, from the column names that we know.

Exported tables often have a title or comments above the header. csv.Sniffer cannot skip those, and
the commas in prose mislead it.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import filterfalse

from nemo_like.data.readers.rows import FileError, normalise_name

HEADER_WITHIN = 30  # Lines.
FENCE = re.compile(r"\s*(```+|~~~+)\s*\w*\s*")  # A whole line of Markdown.

_SEPARATORS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"\|?(\s*:?-{3,}:?\s*\|)+[\s:-]*")


@dataclass(frozen=True)
class _Candidate:
    """A line with known column names."""

    index: int
    separator: str
    cells: list[str]
    known: int  # How many of the cells are known column names.

    @property
    def is_all_known(self) -> bool:
        return self.known == len(self.cells)


def find_header(head: list[str], usual: str, names: Collection[str]) -> tuple[int, str]:
    """The index of the header among the file's first lines, and the separator.

    Every line above it must be one that cannot be the header. Otherwise a row that happens to
    hold the word `text` would pass for the header, and the rows above it would be lost.
    """
    candidates = _candidates(head, usual, names)
    if not candidates:
        rivals = [index for index, line in enumerate(head) if not _is_decoration(line)]
        raise _no_header(head, rivals)
    header = _below_heading(head, candidates)
    if header is None:
        header = _first_that_fits_rows(head, candidates)
        rivals = [index for index in range(header.index) if not _is_title(head, index, header)]
        if rivals:
            raise _no_header(head, rivals)
    next_line = "".join(head[header.index + 1 : header.index + 2])
    if _MARKDOWN_RULE.fullmatch(next_line):
        raise FileError("", "it is a Markdown table. Save it as CSV.")
    return header.index, header.separator


def _candidates(head: list[str], usual: str, names: Collection[str]) -> list[_Candidate]:
    """The lines with a known name, each under the separator that finds the most of them."""
    candidates = []
    for index, line in enumerate(head):
        readings = []
        for separator in usual + _SEPARATORS:
            cells = _cells(line, separator)
            known = sum(normalise_name(cell) in names for cell in cells)
            readings.append(_Candidate(index, separator, cells, known))
        best = max(readings, key=lambda reading: (reading.known, len(reading.cells)))
        if best.known:
            candidates.append(best)
    # A quoted cell may itself hold a table.
    unquoted = [item for item in candidates if _is_outside_quotes(head, item.index)]
    return unquoted or candidates


def _below_heading(head: list[str], candidates: list[_Candidate]) -> _Candidate | None:
    """A line of only known names, which a blank line parts from a heading with fewer of them."""
    filled = [index for index, line in enumerate(head) if not _is_blank(line)]
    first_after_gap = None
    for index in filled[1:]:
        if _is_blank(head[index - 1]):
            first_after_gap = index
            break
    known_in_heading = 0
    for candidate in candidates:
        if candidate.index != first_after_gap:
            known_in_heading = max(known_in_heading, candidate.known)
            continue
        if candidate.known == 1 and candidate.index != filled[1]:
            return None  # The lines above it may be a table of one column.
        has_only_known = candidate.known == filled_width(candidate.cells)
        if has_only_known and known_in_heading < min(candidate.known, 2):
            return candidate
    return None


def _is_outside_quotes(head: list[str], index: int) -> bool:
    return "".join(head[:index]).count('"') % 2 == 0


def _first_that_fits_rows(head: list[str], candidates: list[_Candidate]) -> _Candidate:
    for candidate in candidates:
        if _fits_rows(head, candidate):
            return candidate
    return candidates[0]


def _fits_rows(head: list[str], candidate: _Candidate) -> bool:
    """One known name may be a word of a title, so that line must be as wide as the rows below."""
    if candidate.known > 1 or candidate.is_all_known:
        return True
    rows = _rows_below(head, candidate)
    if not rows:
        return True
    return (
        _commonest(map(filled_width, rows))
        <= filled_width(candidate.cells)
        <= _commonest(map(len, rows))
    )


def _is_title(head: list[str], index: int, header: _Candidate) -> bool:
    """Whether the line at `index`, which is above `header`, can be skipped without doubt."""
    if _is_decoration(head[index]) or any(map(FENCE.fullmatch, head[index : header.index])):
        return True
    cells = _cells(head[index], header.separator)
    header_widths = range(filled_width(header.cells), len(header.cells) + 1)
    row_width = _commonest(map(len, _rows_below(head, header) or [header.cells]))
    # A header that is not as wide as the rows needs two known names, and no rival that fits them.
    if row_width not in header_widths and (header.known < 2 or len(cells) == row_width):
        return False
    return filled_width(cells) not in header_widths  # A spreadsheet pads a title with empty cells.


def _rows_below(head: list[str], header: _Candidate) -> list[list[str]]:
    lines = filterfalse(FENCE.fullmatch, head[header.index + 1 :])
    rows = list(csv.reader(lines, delimiter=header.separator, skipinitialspace=True))
    if len(head) == HEADER_WITHIN:  # The last row may go on past the head.
        rows = rows[:-1]
    return [row for row in rows if filled_width(row)]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def filled_width(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _commonest(widths: Iterable[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def _is_blank(line: str) -> bool:
    return not line.strip(_SEPARATORS + ' \n"')


def _is_decoration(line: str) -> bool:
    """A blank line, a fence, a comment, or the line in which Excel names the separator."""
    return _is_blank(line) or bool(FENCE.fullmatch(line)) or line.startswith(("# ", "sep="))


def _no_header(head: list[str], rivals: list[int]) -> FileError:
    """`rivals` are the lines that may be a header with unknown names, or a row."""
    index = min(rivals, default=0)
    return FileError(
        f"line {index + 1}",
        f"the file has no header with a known column: it starts with {head[index].strip()[:200]!r}."
        " Name your columns: data.columns.question=NAME data.columns.answer=NAME. If that line is "
        "a title, remove it; if it is a row, add a header such as question,answer.",
    )
