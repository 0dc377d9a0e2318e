"""Parquet, Arrow and zstd, through pyarrow. It is slow to import, so only these functions do."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from nemo_like.data.readers.numbers import spelled_as
from nemo_like.data.readers.rows import JSON, Rows

_BATCH = 256


def zstd_stream(file: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


def parquet_rows(file: io.BufferedReader) -> Rows:
    from pyarrow.parquet import ParquetFile

    # Buffered, so that no row group is held whole; without threads, because the process forks.
    reader = ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    return _rows(reader.iter_batches(_BATCH, use_threads=False))


def arrow_rows(file: io.BufferedReader) -> Rows:
    from pyarrow import ipc

    options = ipc.IpcReadOptions(use_threads=False)
    if not file.peek().startswith(b"ARROW1"):
        return _rows(ipc.open_stream(file, options=options))
    reader = ipc.open_file(file, options=options)
    return _rows(map(reader.get_batch, range(reader.num_record_batches)))


def _rows(batches: Iterable[Any]) -> Rows:
    number = 0
    for batch in batches:
        nested = [item for item in batch.schema if _needs_restoring(item.type)]
        for start in range(0, len(batch), _BATCH):
            for row in batch.slice(start, _BATCH).to_pylist():
                number += 1
                objects = {item.name: _as_written(row[item.name], item.type) for item in nested}
                yield f"row {number}", row | objects


def _needs_restoring(kind: Any) -> bool:
    name = str(kind)
    return name == "float" or any(word in name for word in ("struct<", "map<", "arrow.json"))


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        present = {key: item for key, item in value.items() if item is not None}
        return {key: _as_written(item, kind.field(key).type) for key, item in present.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map, as pairs.
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_written(item, kind.value_type) for item in value]
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return JSON.decode(value)
    if isinstance(value, float) and str(kind) == "float":
        return spelled_as(value, str(np.float32(value)))  # Or 0.1 would print as 0.10000000149.
    return value
