"""Parquet and Arrow files, read with pyarrow.

Arrow changes some values when it stores them, so they are restored here to what the same rows would
be in JSON. pyarrow is slow to import, so it is imported only when such a file is read.
"""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from nemo_like.data.readers.numbers import spelled_as
from nemo_like.data.readers.rows import JSON, Rows

_BATCH_ROWS = 256


def parquet_rows(file: io.BufferedReader) -> Rows:
    from pyarrow.parquet import ParquetFile

    # Buffered, so that no row group is held whole; without threads, because the process forks.
    reader = ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    return _rows(reader.iter_batches(_BATCH_ROWS, use_threads=False))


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
        to_restore = [field for field in batch.schema if _needs_restoring(field.type)]
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                for field in to_restore:
                    row[field.name] = _restored(row[field.name], field.type)
                yield f"row {number}", row


def _needs_restoring(arrow_type: Any) -> bool:
    name = str(arrow_type)
    return name == "float" or "struct<" in name or "map<" in name or "arrow.json" in name


def _restored(value: Any, arrow_type: Any) -> Any:
    if isinstance(value, dict):
        # Arrow gives every object of a column the keys of all the others, as nulls.
        restored = {}
        for key, item in value.items():
            if item is not None:
                restored[key] = _restored(item, arrow_type.field(key).type)
        return restored
    if isinstance(value, list) and hasattr(arrow_type, "item_type"):  # A map comes as pairs.
        return {key: _restored(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list):
        return [_restored(item, arrow_type.value_type) for item in value]
    if value is not None and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return JSON.decode(value)
    if isinstance(value, float) and str(arrow_type) == "float":
        # Python would print the 32-bit 0.1 as 0.10000000149.
        return spelled_as(value, str(np.float32(value)))
    return value
