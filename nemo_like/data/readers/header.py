"""Finding a table's header and its separator. csv.Sniffer is misled by prose."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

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
    known: int

    @property
    def is_all_known(self) -> bool:
        return self.known == len(self.cells)


def find_header(head: list[str], usual: str, names: Collection[str]) -> tuple[int, str]:
    """The index of the header among the file's first lines, and the separator.

    Every line above it must be one that cannot be the header. Otherwise a row that happens to
    hold the word `text` would pass for the header, and the rows above it would be lost.
    """
    candidates = []
    for index, line in enumerate(head):
        readings = [_candidate(index, line, mark, names) for mark in usual + _SEPARATORS]
        best = max(readings, key=lambda reading: (reading.known, len(reading.cells)))
        if best.known:
            candidates.append(best)
    if not candidates:
        raise _no_header(head, [index for index, line in enumerate(head) if not _is_decor(line)])
    candidates = [item for item in candidates if _outside_quotes(head, item.index)] or candidates
    header = _set_apart(head, candidates)
    if header is None:
        header = next((item for item in candidates if _heads_rows(head, item)), candidates[0])
        rivals = [index for index in range(header.index) if not _is_title(head, index, header)]
        if rivals:
            raise _no_header(head, rivals)
    if _MARKDOWN_RULE.fullmatch("".join(head[header.index + 1 : header.index + 2])):
        raise FileError("", "it is a Markdown table. Save it as CSV.")
    return header.index, header.separator


def _candidate(index: int, line: str, separator: str, names: Collection[str]) -> _Candidate:
    cells = _cells(line, separator)
    return _Candidate(index, separator, cells, sum(normalise_name(cell) in names for cell in cells))


def _set_apart(head: list[str], candidates: list[_Candidate]) -> _Candidate | None:
    """A line of only known names, which a blank line parts from a heading with fewer of them."""
    filled = [index for index, line in enumerate(head) if not _is_blank(line)]
    after_gaps = [index for index in filled[1:] if _is_blank(head[index - 1])]
    most_known = 0
    for candidate in candidates:
        if [candidate.index] == after_gaps[:1]:
            if candidate.known == 1 and candidate.index != filled[1]:
                return None  # The lines above it may be a table of one column.
            is_clear = candidate.known == _width(candidate.cells) and candidate.known > most_known
            return candidate if is_clear and most_known < 2 else None
        most_known = max(most_known, candidate.known)
    return None


def _outside_quotes(head: list[str], index: int) -> bool:
    return "".join(head[:index]).count('"') % 2 == 0


def _heads_rows(head: list[str], candidate: _Candidate) -> bool:
    """One known name may be a word of a title, so that line must be as wide as the rows below."""
    if candidate.known > 1 or candidate.is_all_known:
        return True
    rows = _rows_below(head, candidate)
    if not rows:
        return True
    return _commonest(map(_width, rows)) <= _width(candidate.cells) <= _commonest(map(len, rows))


def _is_title(head: list[str], index: int, header: _Candidate) -> bool:
    if _is_decor(head[index]) or any(map(FENCE.fullmatch, head[index : header.index])):
        return True
    cells = _cells(head[index], header.separator)
    header_widths = range(_width(header.cells), len(header.cells) + 1)
    row_width = _commonest(map(len, _rows_below(head, header) or [header.cells]))
    # Where the rows do not bear the header out, it counts only if its names leave no doubt.
    if row_width not in header_widths and (header.known < 2 or len(cells) == row_width):
        return False
    return _width(cells) not in header_widths  # A spreadsheet pads a title with empty cells.


def _rows_below(head: list[str], header: _Candidate) -> list[list[str]]:
    lines = [line for line in head[header.index + 1 :] if not FENCE.fullmatch(line)]
    rows = list(csv.reader(lines, delimiter=header.separator, skipinitialspace=True))
    if len(head) == HEADER_WITHIN:  # The last row may go on.
        rows = rows[:-1]
    return [row for row in rows if _width(row)]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _width(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _commonest(widths: Iterable[int]) -> int:
    return Counter(widths).most_common(1)[0][0]


def _is_blank(line: str) -> bool:
    return not line.strip(_SEPARATORS + ' \n"')


def _is_decor(line: str) -> bool:
    """A blank line, a fence, a comment, or the line in which Excel names the separator."""
    return _is_blank(line) or bool(FENCE.fullmatch(line)) or line.startswith(("# ", "sep="))


def _no_header(head: list[str], rivals: list[int]) -> FileError:
    index = rivals[0] if rivals else 0
    return FileError(
        f"line {index + 1}",
        f"the file has no header with a known column: it starts with {head[index].strip()[:200]!r}."
        " Name your columns: data.columns.question=NAME data.columns.answer=NAME. If that line is "
        "a title, remove it; if it is a row, add a header such as question,answer.",
    )
