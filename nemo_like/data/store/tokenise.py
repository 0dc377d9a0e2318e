"""One pass over a source's files, from their rows to tokens in the cache.

This process reads the rows and writes the result, while workers tokenise chunks of rows. Nothing is
held for longer than that, so the memory does not grow with the size of the source.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from rich import progress
from rich.console import Console

from nemo_like.data.cache import cached, file_digest
from nemo_like.data.chat.row_encoder import EncodedRow, OverlongError, RowEncoder
from nemo_like.data.readers.files import short_list
from nemo_like.data.readers.formats import format_suffix, read_rows
from nemo_like.data.readers.rows import (
    KNOWN_COLUMNS,
    FileError,
    Note,
    Row,
    RowError,
    normalise_name,
)
from nemo_like.data.store.dataset import (
    StoredRecord,
    TokenisedSource,
    short_hash,
    targets_among,
    to_stored,
    write_about,
    write_rows,
)
from nemo_like.data.store.report import TokenisingReport
from nemo_like.data.store.workers import parallel_map
from nemo_like.errors import UserError
from nemo_like.sample import Pair, Prompt, Sample
from nemo_like.storage.file_memo import file_state

_CHUNK_ROWS = 256

# The number of a file, and some of its rows with their places.
_Chunk = tuple[int, list[tuple[str, Row | RowError]]]


def tokenise(
    key: str, files: list[Path], encoder: RowEncoder, cache_dir: Path, note: Note
) -> tuple[TokenisedSource, list[str]]:
    """The files' rows in the cache, and the digest of each file."""
    states = [file_state(path) for path in files]
    digests = [file_digest(path, cache_dir) for path in files]

    def require_unchanged() -> None:
        # The times show a change that was undone, and the digest one within a tick of the clock.
        for path, state, content in zip(files, states, digests, strict=True):
            if file_state(path) != state or file_digest(path, cache_dir) != content:
                raise UserError(
                    f"{key}: {path} changed while it was read, so nothing was kept. "
                    "Start again once it is complete, or give a copy of it."
                )

    def build(folder: Path) -> None:
        try:
            _write_source(key, files, encoder, folder)
        except UserError:
            require_unchanged()  # A bad row may only be one that was still being written.
            raise
        require_unchanged()

    folder = cached(cache_dir, [digests, list(map(format_suffix, files)), encoder.identity], build)
    source = TokenisedSource(folder)
    report = TokenisingReport.load(folder)
    lines = list(report.lines(files))
    if not report.rows:
        raise UserError(f"{key}: {short_list([*map(str, files)]) or 'it'} has no rows.")
    if not source.rows:
        raise UserError(f"{key}: no row is left to use: {'; '.join(lines)}.")
    if report.other_columns and not encoder.prompts:
        lines.append(f"columns that are not trained on: {short_list(sorted(report.other_columns))}")
    for line in lines:
        note(line)
    return source, digests


class _ReadingProgress:
    """A progress bar over the bytes of a source's files, shown only in a terminal."""

    def __init__(self, key: str, files: list[Path]) -> None:
        console = Console(stderr=True)
        self.bar = progress.Progress(
            console=console,
            auto_refresh=False,  # Its thread would be running when the workers fork.
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self._key = key
        self._task = self.bar.add_task(key, total=sum(path.stat().st_size for path in files))

    def reached(self, position: int) -> None:
        """Parquet is not read from start to end, so the furthest position counts."""
        self.bar.update(self._task, completed=max(self.bar.tasks[0].completed, position))

    def show(self, rows: int) -> None:
        description = f"Tokenising {self._key}: {rows:,} rows"
        self.bar.update(self._task, description=description, refresh=True)


def _write_source(key: str, files: list[Path], encoder: RowEncoder, folder: Path) -> None:
    report = TokenisingReport()
    special_targets: set[int] = set()
    reading = _ReadingProgress(key, files)
    chunks = _read_chunks(files, encoder, report, reading)
    results = parallel_map(partial(_encode_chunk, files, encoder), chunks, encoder.config.workers)

    def batches() -> Iterator[list[StoredRecord]]:
        for records, chunk_targets, chunk_report in results:
            report.add(chunk_report)
            special_targets.update(chunk_targets)
            yield records
            reading.show(report.rows)

    with reading.bar, closing(results):
        write_rows(folder, batches())
    reward_columns = report.other_columns if encoder.prompts else []
    write_about(folder, reward_columns, special_targets)
    report.save(folder)


def _read_chunks(
    files: list[Path], encoder: RowEncoder, report: TokenisingReport, reading: _ReadingProgress
) -> Iterator[_Chunk]:
    names = KNOWN_COLUMNS | set(map(normalise_name, encoder.named_columns.values()))
    earlier_bytes = 0
    for number, path in enumerate(files):
        with path.open("rb") as file:
            note = partial(report.note_file, number)
            rows = read_rows(file, format_suffix(path), encoder.config.encoding, names, note)
            try:
                while chunk := list(islice(rows, _CHUNK_ROWS)):
                    reading.reached(earlier_bytes + file.tell())
                    yield number, chunk
            except FileError as error:
                raise _refusal(path, *error.args) from None
        earlier_bytes += path.stat().st_size


def _encode_chunk(
    files: list[Path], encoder: RowEncoder, chunk: _Chunk
) -> tuple[list[StoredRecord], set[int], TokenisingReport]:
    """The records, and the special tokens that are their targets. This runs in a worker."""
    file, rows = chunk
    records: list[Sample | Pair | Prompt] = []
    stored = []
    report = TokenisingReport(rows=len(rows))
    for place, row in rows:
        remarks: list[str] = []
        try:
            encoded = _encode_row(row, encoder, remarks.append)
        except OverlongError as error:
            raise _refusal(files[file], place, str(error)) from None
        except RowError as error:
            if encoder.config.bad_rows == "error":
                problem = f"{error} To go on without such rows, set data.bad_rows=skip."
                raise _refusal(files[file], place, problem) from None
            report.skip_bad_row(file, place, str(error))
            continue
        origin = short_hash(encoded.origin.encode())
        records += encoded.records
        stored += [to_stored(record, origin) for record in encoded.records]
        report.other_columns.update(encoded.other_columns)
        # A row that gives several samples makes its remark once for each that it is about.
        for remark, samples in Counter(remarks).items():
            report.count(remark, 1, samples, file, place)
    return stored, targets_among(records, encoder.example_encoder.special_ids), report


def _encode_row(row: Row | RowError, encoder: RowEncoder, note: Note) -> EncodedRow:
    if isinstance(row, RowError):
        raise row
    if all(value in (None, "") for value in row.values()):
        note("skipped, because they are empty")
        return EncodedRow()
    return encoder.encode(row, note)


def _refusal(path: Path, place: str, problem: str) -> UserError:
    if place:
        return UserError(f"{path}, {place}: {problem}")
    return UserError(f"{path}: {problem}")
