"""Remembering what was computed from a large file, such as its hash, until the file changes.

Hashing weights or a corpus can take minutes, and every job would otherwise do it at its start.
"""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from nemo_like.storage.publish import replace_text

Result = TypeVar("Result")

# A file that is younger than this could be written again within one tick of the file system's
# clock, and keep its times. Nothing is remembered about it.
SETTLED_S = 2.0


def file_state(path: Path) -> list[int]:
    """What changes when a file is written or replaced. `cp -p` keeps mtime, but not ctime."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(compute: Callable[[Path], Result], path: Path, memo_dir: Path) -> Result:
    """`compute(path)`, which must be a JSON value. Each `compute` needs its own `memo_dir`."""
    key = json.dumps([str(path.resolve()), *file_state(path)])
    memo = memo_dir / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):  # The memo is missing or damaged.
        return json.loads(memo.read_bytes())
    is_settled = time.time() - path.stat().st_ctime > SETTLED_S
    result = compute(path)
    if is_settled:
        with suppress(OSError):  # A read-only cache only makes the next job slower to start.
            memo_dir.mkdir(parents=True, exist_ok=True)
            replace_text(memo, json.dumps(result))
    return result
