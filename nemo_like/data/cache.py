"""Cache folders that are named by their inputs, and built again if a file is damaged."""

import hashlib
import json
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from nemo_like.storage import build_once
from nemo_like.storage.file_memo import remembered

_SIZES = "sizes.json"
_LARGE_BYTES = 1 << 20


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


def file_digest(path: Path, cache_dir: Path) -> str:
    """A hash of the content. A large file is read again only once it has changed."""
    if path.stat().st_size < _LARGE_BYTES:
        return _read_digest(path)
    return remembered(_read_digest, path, cache_dir / "data")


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
