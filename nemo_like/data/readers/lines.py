"""Reading lines of text, for JSON Lines and for tables.

A file without line breaks must not fill the memory, so a read stops at the limit on a row.
"""

from collections.abc import Iterator
from typing import TextIO

from nemo_like.data.readers.rows import MAX_CHARACTERS, TOO_LONG, FileError, RowError


def read_lines(text: TextIO) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_CHARACTERS:
            raise FileError(f"line {number}", TOO_LONG)
        yield line.lstrip("\ufeff")  # Files that were joined with `cat` have a BOM in the middle.


def encoding_error(text: str) -> RowError | None:
    """The error for text that holds bytes which could not be decoded, or None."""
    try:
        text.encode()
    except UnicodeError:
        return RowError(
            "the row has bytes that are not text, and the file does not name its encoding. Save "
            "it as UTF-8, or set data.encoding (cp1252 for Excel in Western languages)."
        )
    return None
