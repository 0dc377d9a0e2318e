"""Folders in the cache that are named by a hash of their inputs.

Preparing data can take hours, and every rank needs the result. So one process builds a folder, the
others wait for it, and later runs reuse it unless an input has changed or a file is damaged.
"""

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
_PACKAGE = Path(__file__).parents[1]
# What decides a cached folder's bytes, as patterns within the package.
_CODE_PATTERNS = ("data/**/*.py", "data/**/*.jinja", "sample.py")
_LIBRARIES = ("transformers", "tokenizers", "jinja2")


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
    """The code is an input too, so that a fix is never hidden by tokens from before it."""
    paths: set[Path] = set()
    for pattern in _CODE_PATTERNS:
        paths.update(_PACKAGE.glob(pattern))
    return digest([*map(_read_digest, sorted(paths)), *map(version, _LIBRARIES)])


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
