"""metrics.jsonl, in which each step has one line.

A kill can tear its last line, and a resume repeats the steps since the checkpoint. Reading and
rewinding the file allow for both.
"""

import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_like.runtime.durable import replace_text, writing

logger = logging.getLogger(__name__)

Row = dict[str, Any]


def json_ready(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN."""
    ready = dict(row)
    for name, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            ready[name] = None
    return ready


class MetricsFile:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "metrics.jsonl"

    def rows(self) -> dict[int, Row]:
        """The whole lines, by step."""
        if not self.path.exists():
            return {}
        rows = {}
        for line in self.path.read_bytes().splitlines():
            try:
                row = json.loads(line)
                rows[int(row["step"])] = row
            except (ValueError, KeyError, TypeError):
                continue  # A kill or a full disk has torn it. `rewind` reports what that costs.
        return rows

    def append(self, row: Row) -> None:
        with writing(self.path), self.path.open("a") as file:
            print(json.dumps(row), file=file, flush=True)
            os.fsync(file.fileno())  # No checkpoint may reach the disk before its step's line.

    def amend(self, step: int, values: Row) -> Row:
        """Add to a step's line, and return all of it."""
        rows = self.rows()
        rows[step] = rows.get(step, {"step": step}) | values
        self._write(rows)
        return rows[step]

    def rewind(self, step: int, saved_row: Row) -> None:
        """Drop what a resume from `step` will write again. `saved_row` is the checkpoint's copy."""
        rows = {number: row for number, row in self.rows().items() if number <= step}
        if saved_row.get("step") == step:
            rows.setdefault(step, saved_row)
        if missing := [number for number in range(1, step + 1) if number not in rows]:
            logger.warning(
                "%s has no whole line for %d of the steps so far, the first being step %d. It was "
                "cut short or edited; the checkpoint is not affected.",
                self.path,
                len(missing),
                missing[0],
            )
        self._write(rows)

    def _write(self, rows: dict[int, Row]) -> None:
        replace_text(self.path, "".join(json.dumps(rows[step]) + "\n" for step in sorted(rows)))
