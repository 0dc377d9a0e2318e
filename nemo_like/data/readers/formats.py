"""Streaming the rows of a file in any of the supported formats.

Users' files are often misnamed, so the first bytes count for more than the suffix when the
compression, the format and the encoding are chosen.
"""

import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from xopen import xopen

from nemo_like.data.readers.arrow import arrow_rows, parquet_rows
from nemo_like.data.readers.json_text import json_rows
from nemo_like.data.readers.rows import PAIR_COLUMNS, FileError, Note, Rows
from nemo_like.data.readers.table import table_rows

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow", ".feather")
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")

_HEAD_BYTES = 1 << 18
_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGIC = (b"ARROW1", b"\xff\xff\xff\xff")  # The file format, and the stream format.
_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, which is a zip file, and .xls.
_FENCED_JSON = re.compile(r"\s*(```|~~~)[^\n]*\n\s*[\[{]")


def format_suffix(path: Path) -> str:
    """The suffix that names the format: `.csv` for `rows.CSV.gz`."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


def read_rows(
    file: io.BufferedReader, suffix: str, encoding: str, names: Collection[str], note: Note
) -> Rows:
    """The rows of `file`. A header is recognised by the normalised column names in `names`."""
    outer_names = [name.partition(".")[0] for name in names]  # `a` holds the column `a.b`.
    names = {*names, *outer_names, *PAIR_COLUMNS} - {""}
    damage: tuple[type[Exception], ...] = (OSError, EOFError, ValueError)
    # xopen trusts a file's name over its content, so it gets the file without its name.
    with open(file.fileno(), "rb", closefd=False) as nameless:
        try:
            # Without threads, because the process forks while it reads.
            unpacked: Any = xopen(nameless, "rb", threads=0)
            if unpacked is not nameless:
                # xopen picks a codec by platform, and their errors have no common base class.
                damage = (Exception,)
            stream = io.BufferedReader(unpacked, _HEAD_BYTES)
            yield from _rows_by_format(stream, suffix, encoding, names, note)
        except FileError:
            raise
        except damage as error:
            raise FileError("", f"it is damaged, cut short or misnamed ({error}).") from None


def _rows_by_format(
    stream: io.BufferedReader, suffix: str, encoding: str, names: Collection[str], note: Note
) -> Rows:
    head = stream.peek()
    if head.startswith(_PARQUET_MAGIC) or suffix == ".parquet":
        return parquet_rows(stream)
    if head.startswith(_ARROW_MAGIC) or suffix == ".arrow":
        return arrow_rows(stream)
    if head.startswith(_WORKBOOK_MAGIC):
        raise FileError("", "it is a workbook or a zip file. Save it as CSV, or unpack it.")
    return _text_rows(stream, suffix, encoding, names, note)


def _text_rows(
    stream: io.BufferedReader, suffix: str, encoding: str, names: Collection[str], note: Note
) -> Rows:
    # A BOM, or the zero bytes of UTF-16 and UTF-32, overrule data.encoding.
    if (detected := json.detect_encoding(stream.peek())) != "utf-8":
        encoding = detected
    head = stream.peek().decode(encoding, "ignore")
    # Undecodable bytes are let through here, so that the message can name their line.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape")
    if _FENCED_JSON.match(head):
        raise FileError("", "its JSON is inside a Markdown fence. Remove the lines with ```.")
    if suffix in _JSON_SUFFIXES or head.lstrip().startswith(("{", "[{", "[\n", "[\r")):
        return json_rows(text, head, names, note)
    usual_separator = "\t" if suffix == ".tsv" else ","
    return table_rows(text, usual_separator, names, note)
