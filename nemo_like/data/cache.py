"""Cache folders that are named by their inputs, and built again if a file is damaged."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from nemo_like.storage import build_once, replace_text

_SIZES = "sizes.json"
_LARGE_BYTES = 1 << 20
_SETTLED_S = 2  # Within a file system's clock tick, a second write would leave the same times.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cached(cache_dir: Path, inputs: object, build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills from these inputs. One process builds it; the others wait."""

    def build_with_sizes(staging_dir: Path) -> None:
        build(staging_dir)
        sizes = {path.name: path.stat().st_size for path in staging_dir.iterdir()}
        (staging_dir / _SIZES).write_text(json.dumps(sizes), encoding="ascii")

    folder = cache_dir / "data" / digest([_code_digest(), inputs])
    build_once(folder, build_with_sizes, _is_whole)
    return folder


def file_state(path: Path) -> list[int]:
    """What changes when a file is written or replaced."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_digest(path: Path, cache_dir: Path) -> str:
    """Of the content. A large file is read again only once it has been touched."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES or time.time() - status.st_ctime < _SETTLED_S:
        return _read_digest(path)
    memo = cache_dir / "data" / f"{digest([str(path.resolve()), file_state(path)])}.digest"
    with suppress(OSError):
        if len(known := memo.read_text()) == 64:  # Shorter if it was damaged.
            return known
    found = _read_digest(path)
    with suppress(OSError):  # A prepared cache may be read-only.
        memo.parent.mkdir(parents=True, exist_ok=True)
        replace_text(memo, found)
    return found


def _is_whole(folder: Path) -> bool:
    """A copy that was interrupted, or a purge of old files, can damage a folder later on."""
    try:
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError):
        return False


@cache
def _code_digest() -> str:
    """This package's code is an input too, so that a fix never meets tokens from before it."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    code = [_read_digest(path) for path in paths if path.name != "order.py"]  # It writes nothing.
    return digest([code, version("transformers"), version("tokenizers")])


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
