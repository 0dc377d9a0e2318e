"""Tokenised rows on disk: written once as a stream, then memory-mapped by every rank.

A source's folder has a `payload` with the bytes of its rows, and an `index` with one entry a row.
A mixture or a split is a view: it has only an index, which points into the payloads of its sources,
so that no token is stored twice. `about.json` describes either kind.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nemo_like.sample import Pair, Prompt, Sample

# An entry of the index. training/format_1_data.py relies on the order of its fields.
ENTRY = np.dtype(
    [
        ("source", "<i8"),  # Which payload.
        # In bytes. A sample is its ids and then its labels, and a pair is two such samples after
        # the length of the first. A prompt is its ids, and then its content and columns as JSON.
        ("start", "<i8"),
        ("size", "<i8"),
        ("length", "<i8"),  # In tokens. That of a pair is its longer sample's.
        ("targets", "<i8"),
        ("content", "<i8"),  # A hash of the bytes.
        ("origin", "<i8"),  # A hash of the example, shared by its copies and by a chat's turns.
        ("computed", "<i8"),  # Like the length, but a pair has its prefix and both samples' rests.
    ]
)

_MOST_MAPPED = 32  # Each mapped payload holds a file open, and a process may be allowed only 256.


class StoredRecord(NamedTuple):
    """A row that is ready to be written: its bytes, and its part of the entry."""

    data: bytes
    length: int
    targets: int
    content: int
    origin: int
    computed: int


class TokenisedSource:
    """A folder with a payload. It holds no file open, because a mixture can have hundreds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_bytes())
        self.rows: int = about["rows"]
        self.column_names: list[str] = about["column_names"]
        self.special_targets: list[int] = about["special_targets"]

    def read_index(self) -> NDArray[Any]:
        return np.fromfile(self.folder / "index", ENTRY)


class Dataset:
    """The samples, pairs or prompts of a source or a view. It pickles as its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        about = json.loads((folder / "about.json").read_bytes())
        self.fingerprint: str = about["fingerprint"]  # A hash of the rows' bytes, in their order.
        self.column_names: list[str] = about["column_names"]
        self.special_targets: list[int] = about["special_targets"]
        sources = about["sources"] or [self.folder.name]
        self._payloads = [self.folder.parent / name / "payload" for name in sources]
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

    def pair(self, row: int) -> Pair:
        """For a data set of pairs."""
        numbers = self._bytes(row).view("<i4")
        chosen, rejected = np.split(numbers[1:], [2 * numbers[0]])
        return Pair(Sample(*chosen.reshape(2, -1)), Sample(*rejected.reshape(2, -1)))

    def prompt(self, row: int) -> Prompt:
        """For a data set of prompts."""
        ids, rest = self._halves(row)
        return Prompt(ids, *json.loads(rest.tobytes()))

    def token_ids(self, row: int) -> NDArray[np.int32]:
        """A view where possible, so that a rank reads only the rows that it goes on to use."""
        source, start, _, length = self.index[row].item()[:4]
        if source < len(self._mapped):
            return self._mapped[source][start : start + 4 * length].view("<i4")
        return self._halves(row)[0]

    def row_ranges(self, size: int) -> Iterator[range]:
        """All rows, in runs of at most `size`."""
        for start in range(0, len(self), size):
            yield range(start, min(start + size, len(self)))

    def _halves(self, row: int) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        ids, rest = np.split(self._bytes(row), [4 * self.lengths[row]])
        return ids.view("<i4"), rest

    def _bytes(self, row: int) -> NDArray[np.uint8]:
        source, start, size = self.index[row].item()[:3]
        if source < len(self._mapped):
            return self._mapped[source][start : start + size].copy()
        return np.fromfile(self._payloads[source], np.uint8, count=size, offset=start)


def to_stored(record: Sample | Pair | Prompt, origin: int) -> StoredRecord:
    if isinstance(record, Pair):
        chosen, rejected = record.sides
        data = _as_bytes(
            [len(chosen)], chosen.input_ids, chosen.labels, rejected.input_ids, rejected.labels
        )
        length = max(len(chosen), len(rejected))
        targets = chosen.target_count + rejected.target_count
        computed = len(chosen) + len(rejected) - record.prefix
        return StoredRecord(data, length, targets, short_hash(data), origin, computed)
    if isinstance(record, Sample):
        data = _as_bytes(record.input_ids, record.labels)
        targets = record.target_count
    else:
        values = [record.content, dict(sorted(record.columns.items()))]
        # Parquet's dates and decimals reach a reward as text.
        data = _as_bytes(record.input_ids) + json.dumps(values, default=str).encode()
        targets = 0
    length = len(record.input_ids)
    return StoredRecord(data, length, targets, short_hash(data), origin, length)


def _as_bytes(*arrays: ArrayLike) -> bytes:
    return np.concatenate(arrays, dtype="<i4").tobytes()


def targets_among(
    records: Iterable[Sample | Pair | Prompt], token_ids: Collection[int]
) -> set[int]:
    """Those of `token_ids` that are a target in one of the records."""
    labels = [np.empty(0, np.int32)]
    for record in records:
        for sample in record.sides if isinstance(record, Pair) else [record]:
            if isinstance(sample, Sample):
                labels.append(sample.labels[1:])  # The first token is never a target.
    return set(np.unique(np.concatenate(labels)).tolist()).intersection(token_ids)


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def write_rows(folder: Path, batches: Iterable[list[StoredRecord]]) -> None:
    """Write a source's index and payload. The folder is complete after `write_about`."""
    with (folder / "index").open("wb") as index, (folder / "payload").open("wb") as payload:
        start = 0
        for batch in batches:
            entries = []
            for data, *fields in batch:
                entries.append((0, start, len(data), *fields))
                start += payload.write(data)
            index.write(np.array(entries, ENTRY).tobytes())


def write_view(folder: Path, sources: Sequence[TokenisedSource], entries: NDArray[Any]) -> None:
    """Write a data set of `entries`, whose `source` is a position in `sources`."""
    (folder / "index").write_bytes(entries.tobytes())
    column_names: set[str] = set()
    special_targets: set[int] = set()
    for source in sources:
        column_names.update(source.column_names)
        special_targets.update(source.special_targets)
    write_about(folder, column_names, special_targets, [source.folder.name for source in sources])


def write_about(
    folder: Path,
    column_names: Iterable[str],
    special_targets: Iterable[int],
    sources: Sequence[str] = (),
) -> None:
    """`sources` are the names of the folders that a view points into."""
    index = _map(folder / "index", ENTRY)
    about = {
        "fingerprint": hashlib.sha256(index["content"].tobytes()).hexdigest(),
        "rows": len(index),
        "column_names": sorted(column_names),
        "special_targets": sorted(special_targets),
        "sources": sources,
    }
    (folder / "about.json").write_text(json.dumps(about), encoding="ascii")


def _map(path: Path, dtype: Any) -> NDArray[Any]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r"))
