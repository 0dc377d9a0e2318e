"""Cache folders that are named by their inputs, and that exist either whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_LARGE_BYTES = 1 << 20
_SETTLED_S = 2  # Within a file system's clock tick, a second write would leave the same times.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cache_folder(cache_dir: Path, *inputs: object) -> Path:
    return cache_dir / "data" / digest([_code_digest(), inputs])


def file_digest(path: Path, cache_dir: Path) -> str:
    """Of the content. A large file is read again only once it has been touched."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - status.st_ctime < _SETTLED_S:
        return _read_digest(path)
    state = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_dir / "data" / f"{digest([str(path.resolve()), state])}.digest"
    with suppress(OSError):
        if len(known := memo.read_text()) == 64:  # Shorter while another rank writes it.
            return known
    found = _read_digest(path)
    with suppress(OSError):  # A prepared cache may be read-only.
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(found)
    return found


def build_once(folder: Path, build: Callable[[Path], None]) -> None:
    """Have one of the processes that ask for `folder` fill it, while the others wait."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return
        draft = Path(f"{folder}.draft")
        shutil.rmtree(draft, ignore_errors=True)  # Left by a process that was killed.
        draft.mkdir()
        try:
            build(draft)
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@cache
def _code_digest() -> str:
    """This package's code is an input too, so that a fix never meets tokens from before it."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    code = [_read_digest(path) for path in paths if path.name != "order.py"]  # It writes nothing.
    return digest([code, version("transformers"), version("tokenizers")])


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
