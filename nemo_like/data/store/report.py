"""An account of what happened to a source's rows while they were tokenised.

It is saved beside the tokens, so that a run which finds them in the cache still tells the user what
was truncated or dropped. Files go by their number, since the cache also serves renamed copies.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_FILE = "report.json"
_BAD_ROWS_SHOWN = 10


@dataclass
class TokenisingReport:
    rows: int = 0
    # For each remark: how many rows and samples it is about, then the first one's file and place.
    remarks: dict[str, tuple[int, int, int, str]] = field(default_factory=dict)
    bad_rows: list[tuple[int, str, str]] = field(default_factory=list)  # File, place, problem.
    file_remarks: dict[str, int] = field(default_factory=dict)  # The first file with each.
    other_columns: set[str] = field(default_factory=set)  # See `EncodedRow`.

    @classmethod
    def load(cls, folder: Path) -> "TokenisingReport":
        fields = json.loads((folder / _FILE).read_bytes())
        fields["other_columns"] = set(fields["other_columns"])
        return cls(**fields)

    def save(self, folder: Path) -> None:
        fields = vars(self) | {"other_columns": sorted(self.other_columns)}
        (folder / _FILE).write_text(json.dumps(fields), encoding="ascii")

    def count(self, remark: str, rows: int, samples: int, file: int, place: str) -> None:
        if remark in self.remarks:
            earlier_rows, earlier_samples, file, place = self.remarks[remark]
            rows += earlier_rows
            samples += earlier_samples
        self.remarks[remark] = rows, samples, file, place

    def skip_bad_row(self, file: int, place: str, problem: str) -> None:
        self.count("skipped as bad", 1, 1, file, place)
        self.bad_rows.append((file, place, problem))

    def note_file(self, file: int, remark: str) -> None:
        self.file_remarks.setdefault(remark, file)

    def add(self, later: "TokenisingReport") -> None:
        """Take in the report of a later chunk of rows."""
        self.rows += later.rows
        for remark, tally in later.remarks.items():
            self.count(remark, *tally)
        self.bad_rows = (self.bad_rows + later.bad_rows)[:_BAD_ROWS_SHOWN]
        self.other_columns |= later.other_columns

    def lines(self, files: list[Path]) -> Iterator[str]:
        for remark, (rows, samples, file, place) in self.remarks.items():
            remark = remark.replace("{samples}", f"{samples:,}")
            yield f"{rows:,} of {self.rows:,} rows {remark} (first: {files[file]}, {place})"
        for file, place, problem in self.bad_rows:
            yield f"skipped {files[file]}, {place}: {problem.removesuffix('.')}"
        for remark, file in self.file_remarks.items():
            yield f"in {files[file]}, {remark}"
