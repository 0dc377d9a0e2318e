"""Lines of text, within the limit on a row's size."""

from collections.abc import Iterator
from typing import TextIO

from nemo_like.data.readers.rows import MAX_CHARACTERS, TOO_LONG, FileError, RowError


def read_lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise FileError(f"line {number}", TOO_LONG)
        yield line.lstrip("\ufeff")  # Files that were joined with `cat` have a BOM in the middle.


def encoding_error(text: str) -> RowError | None:
    try:
        text.encode()
    except UnicodeError:
        return RowError(
            "the row has bytes that are not text, and the file does not name its encoding. Save "
            "it as UTF-8, or set data.encoding (cp1252 for Excel in Western languages)."
        )
    return None
