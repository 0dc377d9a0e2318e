"""One pass over a source's files into the cache, with an account of what happened to its rows."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

from rich import progress
from rich.console import Console

from nemo_like.data.cache import cached, file_digest
from nemo_like.data.chat.row_encoder import OverlongError, RowEncoder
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
    finish,
    pack,
    short_hash,
    targets_among,
    write_rows,
)
from nemo_like.data.store.workers import parallel_map
from nemo_like.errors import UserError
from nemo_like.storage.file_memo import file_state

_CHUNK_ROWS = 256
_BAD_ROWS_SHOWN = 10
_SKIPPED = "skipped as bad"

# A file goes by its number, because the same cache serves a copy under another name.
Chunk = tuple[int, list[tuple[str, Row | RowError]]]


@dataclass
class TokenisingReport:
    rows: int = 0
    # The rows and the samples that each remark is about, then the first one's file and place.
    remarks: dict[str, tuple[int, int, int, str]] = field(default_factory=dict)
    bad_rows: list[tuple[int, str, str]] = field(default_factory=list)  # File, place, problem.
    file_remarks: dict[str, int] = field(default_factory=dict)  # The first file.
    columns: dict[str, None] = field(default_factory=dict)  # A set that JSON can hold.

    def count(self, remark: str, rows: int, samples: int, file: int, place: str) -> None:
        earlier_rows, earlier_samples, file, place = self.remarks.get(remark, (0, 0, file, place))
        self.remarks[remark] = earlier_rows + rows, earlier_samples + samples, file, place

    def add(self, later: "TokenisingReport") -> None:
        self.rows += later.rows
        for remark, where in later.remarks.items():
            self.count(remark, *where)
        self.bad_rows = (self.bad_rows + later.bad_rows)[:_BAD_ROWS_SHOWN]
        self.columns |= later.columns

    def lines(self, files: list[Path]) -> Iterator[str]:
        for remark, (rows, samples, file, place) in self.remarks.items():
            remark = remark.replace("{samples}", f"{samples:,}")
            yield f"{rows:,} of {self.rows:,} rows {remark} (first: {files[file]}, {place})"
        for file, place, problem in self.bad_rows:
            yield f"skipped {files[file]}, {place}: {problem.removesuffix('.')}"
        for remark, file in self.file_remarks.items():
            yield f"in {files[file]}, {remark}"


def tokenise(
    key: str, files: list[Path], recipe: RowEncoder, cache_dir: Path, note: Note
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
            _build(key, files, recipe, folder)
        except UserError:
            require_unchanged()  # A half-written row is then not the cause.
            raise
        require_unchanged()

    folder = cached(cache_dir, [digests, list(map(format_suffix, files)), recipe.identity], build)
    store, report = (
        TokenisedSource(folder),
        TokenisingReport(**json.loads((folder / "report.json").read_bytes())),
    )
    lines = list(report.lines(files))
    if not report.rows:
        raise UserError(f"{key}: {short_list([*map(str, files)]) or 'it'} has no rows.")
    if not store.rows:
        raise UserError(f"{key}: no row is left to use: {'; '.join(lines)}.")
    if report.columns and not recipe.prompts:
        lines.append(f"columns that are not trained on: {short_list(sorted(report.columns))}")
    for line in lines:
        note(line)
    return store, digests


def _build(key: str, files: list[Path], recipe: RowEncoder, folder: Path) -> None:
    special_targets: set[int] = set()
    report, console = TokenisingReport(), Console(stderr=True)
    # Refreshed from here: a thread of its own would be running as the workers fork.
    bar = progress.Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(key, total=sum(path.stat().st_size for path in files))

    def chunks() -> Iterator[Chunk]:
        names, done = KNOWN_COLUMNS | set(map(normalise_name, recipe.columns.values())), 0
        for number, path in enumerate(files):
            with path.open("rb") as file:
                note = partial(_note_file, report, number)
                rows = read_rows(file, format_suffix(path), recipe.config.encoding, names, note)
                try:
                    while chunk := list(islice(rows, _CHUNK_ROWS)):
                        read = max(bar.tasks[0].completed, done + file.tell())
                        bar.update(task, completed=read)
                        yield number, chunk
                except FileError as error:
                    raise _refusal(path, *error.args) from None
            done += path.stat().st_size

    def batches() -> Iterator[list[StoredRecord]]:
        for records, part in results:
            report.add(part)
            if not recipe.prompts:
                special_targets.update(targets_among(records, recipe.encoder.special_ids))
            yield records
            bar.update(task, description=f"Tokenising {key}: {report.rows:,} rows", refresh=True)

    results = parallel_map(partial(_process, files, recipe), chunks(), recipe.config.workers)
    with bar, closing(results):
        write_rows(folder, batches())
    finish(folder, report.columns if recipe.prompts else [], special_targets)
    (folder / "report.json").write_text(json.dumps(asdict(report)), encoding="ascii")


def _note_file(report: TokenisingReport, file: int, remark: str) -> None:
    report.file_remarks.setdefault(remark, file)


def _process(
    files: list[Path], recipe: RowEncoder, chunk: Chunk
) -> tuple[list[StoredRecord], TokenisingReport]:
    file, rows = chunk
    records, report = [], TokenisingReport(len(rows))
    for place, row in rows:
        remarks: list[str] = []
        try:
            if isinstance(row, RowError):
                raise row
            if all(value in (None, "") for value in row.values()):
                remarks.append("skipped, because they are empty")
            else:
                encoded = recipe.encode(row, remarks.append)
                origin = short_hash(encoded.origin.encode())
                records += [pack(record, origin) for record in encoded.records]
                report.columns |= dict.fromkeys(encoded.other_columns)
        except OverlongError as error:
            raise _refusal(files[file], place, str(error)) from None
        except RowError as error:
            if recipe.config.bad_rows == "error":
                problem = f"{error} To go on without such rows, set data.bad_rows=skip."
                raise _refusal(files[file], place, problem) from None
            remarks = [_SKIPPED]
            report.bad_rows.append((file, place, str(error)))
        # A row that gives several samples makes its remark once for each that it is about.
        for remark, samples in Counter(remarks).items():
            report.count(remark, 1, samples, file, place)
    return records, report


def _refusal(path: Path, place: str, problem: str) -> UserError:
    return UserError(f"{path}{', ' * bool(place)}{place}: {problem}")
