"""Streaming a file's rows. Its first bytes tell the compression, the format and the encoding."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nemo_like.data.readers.arrow import arrow_rows, parquet_rows, zstd_stream
from nemo_like.data.readers.json_text import json_rows
from nemo_like.data.readers.rows import CHOSEN, REJECTED, FileError, Note, Rows
from nemo_like.data.readers.table import table_rows

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".arrow", ".feather")

_HEAD_BYTES = 1 << 18
_FENCED_JSON = re.compile(r"\s*(```|~~~)[^\n]*\n\s*[\[{]")
_COMPRESSIONS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd_stream,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


def suffix(path: Path) -> str:
    """`.csv` for `rows.CSV.gz`."""
    packed = path.suffix.lower() in (".gz", ".zst", ".zstd", ".xz", ".bz2")
    return Path(path.stem if packed else path).suffix.lower()


def read_rows(
    file: io.BufferedReader, suffix: str, encoding: str, names: Collection[str], note: Note
) -> Rows:
    """`names` are the folded column names by which a header is known."""
    outer_names = [name.partition(".")[0] for name in names]  # `a` holds the column `a.b`.
    names = {*names, *outer_names, *CHOSEN, *REJECTED} - {""}
    try:
        stream = io.BufferedReader(_unpacked(file), _HEAD_BYTES)
        head = stream.peek()
        if head.startswith(b"PAR1") or suffix == ".parquet":
            yield from parquet_rows(stream)
        elif head.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix == ".arrow":
            yield from arrow_rows(stream)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise FileError("", "it is a workbook or a zip file. Save it as CSV, or unpack it.")
        else:
            yield from _text_rows(stream, suffix, encoding, names, note)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise FileError("", f"it is damaged, cut short or misnamed ({error}).") from None


def _unpacked(file: io.BufferedReader) -> Any:
    for magic, unpack in _COMPRESSIONS.items():
        if file.peek().startswith(magic):
            return unpack(file)
    return file


def _text_rows(
    stream: io.BufferedReader, suffix: str, encoding: str, names: Collection[str], note: Note
) -> Rows:
    if (detected := json.detect_encoding(stream.peek())) != "utf-8":  # By a BOM, or by zeros.
        encoding = detected
    head = stream.peek().decode(encoding, "ignore")
    # Undecodable bytes are let through here, so that the message can name their line.
    text = io.TextIOWrapper(stream, encoding, "surrogateescape")
    if _FENCED_JSON.match(head):
        raise FileError("", "its JSON is inside a Markdown fence. Remove the lines with ```.")
    if suffix in _JSON or head.lstrip().startswith(("{", "[{", "[\n", "[\r")):
        yield from json_rows(text, head, names, note)
    else:
        yield from table_rows(text, "\t" if suffix == ".tsv" else ",", names, note)
