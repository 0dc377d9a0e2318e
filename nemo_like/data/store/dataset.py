"""Tokenised rows on disk: written once as a stream, then memory-mapped by every rank.

A folder's `index` has one entry a row. The entries point into the `payload` of this folder or, for
a mixture or a split, into those of its neighbours, so that no token is stored twice. A folder with
a payload of its own is a store, and one without is a view.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_like.sample import Prompt, Sample

_FIELDS = (
    "source",  # Which payload.
    "start",  # In bytes. First come the ids, then the labels, or a prompt's content and columns.
    "size",
    "length",  # In tokens.
    "targets",
    "content",  # A hash of those bytes.
    "origin",  # A hash of the example, shared by its copies and by the turns of one chat.
)
ENTRY = np.dtype([(name, "<i8") for name in _FIELDS])

StoredRecord = tuple[bytes, int, int, int, int]  # The bytes, then the fields from `length` on.

_MOST_MAPPED = 32  # Each mapped payload holds a file open, and a process may be allowed only 256.


class TokenisedSource:
    """One tokenised source. It holds no file open, because a mixture can have hundreds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_bytes())
        self.rows: int = about["rows"]
        self.column_names: list[str] = about["column_names"]
        self.special_targets: list[int] = about["special_targets"]

    def read_index(self) -> NDArray[Any]:
        return np.fromfile(self.folder / "index", ENTRY)


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        about = json.loads((folder / "about.json").read_bytes())
        self.fingerprint: str = about["fingerprint"]  # Of the rows in their order, and no more.
        self.column_names: list[str] = about["column_names"]
        self.special_targets: list[int] = about["special_targets"]
        stores = [self.folder.parent / name for name in about["stores"]] or [self.folder]
        self._payloads = [store / "payload" for store in stores]
        self._mapped = [_map(payload, np.uint8) for payload in self._payloads[:_MOST_MAPPED]]
        self.index = _map(folder / "index", ENTRY)
        self.lengths: NDArray[np.int64] = self.index["length"]
        self.target_counts: NDArray[np.int64] = self.index["targets"]

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Path]]:
        return Dataset, (self.folder,)

    def __len__(self) -> int:
        return len(self.index)

    def sample(self, row: int) -> Sample:
        """For a data set of samples."""
        ids, labels = self._halves(row)
        return Sample(ids, labels.view("<i4"))

    def prompt(self, row: int) -> Prompt:
        """For a data set of prompts."""
        ids, rest = self._halves(row)
        return Prompt(ids, *json.loads(rest.tobytes()))

    def _halves(self, row: int) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        source, start, size, length = self.index[row].item()[:4]
        if source < len(self._mapped):
            data = self._mapped[source][start : start + size].copy()
        else:
            data = np.fromfile(self._payloads[source], np.uint8, count=size, offset=start)
        return data[: 4 * length].view("<i4"), data[4 * length :]


def pack(record: Sample | Prompt, origin: int) -> StoredRecord:
    if isinstance(record, Sample):
        rest, targets = record.labels.astype("<i4").tobytes(), len(record.target_positions)
    else:  # Parquet's dates and decimals reach a reward as text.
        values = [record.content, dict(sorted(record.columns.items()))]
        rest, targets = json.dumps(values, default=str).encode(), 0
    data = record.input_ids.astype("<i4").tobytes() + rest
    return data, len(record.input_ids), targets, short_hash(data), origin


def targets_among(samples: list[StoredRecord], token_ids: Collection[int]) -> set[int]:
    """Those of `token_ids` that are a target in one of the samples."""
    # The labels follow the ids, and a sample's first label is never a target.
    labels = b"".join(data[4 * (length + 1) :] for data, length, *_ in samples)
    return set(np.unique(np.frombuffer(labels, "<i4")).tolist()).intersection(token_ids)


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def write_rows(folder: Path, batches: Iterable[list[StoredRecord]]) -> None:
    """Follow this with `finish`."""
    with (folder / "index").open("wb") as index, (folder / "payload").open("wb") as payload:
        start = 0
        for batch in batches:
            entries = []
            for data, *fields in batch:
                entries.append((0, start, len(data), *fields))
                start += payload.write(data)
            index.write(np.array(entries, ENTRY).tobytes())


def write_view(folder: Path, stores: Sequence[TokenisedSource], entries: NDArray[Any]) -> None:
    """A data set of `entries`, whose `source` is a position in `stores`."""
    (folder / "index").write_bytes(entries.tobytes())
    columns = {name for store in stores for name in store.column_names}
    special_targets = {token for store in stores for token in store.special_targets}
    finish(folder, columns, special_targets, [store.folder.name for store in stores])


def finish(
    folder: Path,
    column_names: Iterable[str],
    special_targets: Iterable[int],
    stores: Sequence[str] = (),
) -> None:
    index = _map(folder / "index", ENTRY)
    about = {
        "fingerprint": hashlib.sha256(index["content"].tobytes()).hexdigest(),
        "rows": len(index),
        "column_names": sorted(column_names),
        "special_targets": sorted(special_targets),
        "stores": stores,
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="ascii")


def _map(path: Path, dtype: Any) -> NDArray[Any]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))
