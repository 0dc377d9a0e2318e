"""Files and folders that are written under a hidden name, synced, and then renamed.

A rename is atomic, so neither a reader nor the next job after a crash sees half of a write.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_like.storage.locks import locked


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, data: bytes) -> None:
    """Write a file atomically. Of several writers at once, the last one wins."""
    staging_file = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        staging_file.write_bytes(data)
        sync(staging_file)
        staging_file.replace(path)
    finally:
        staging_file.unlink(missing_ok=True)


def build_once(
    folder: Path, build: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.exists
) -> None:
    """Have one of the processes that ask for `folder` fill it, while the others wait.

    A folder that exists but fails `is_whole` is built again. A whole one needs no write access.
    """
    if folder.exists() and is_whole(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(hidden_sibling(folder, "lock")):
        if folder.exists() and is_whole(folder):
            return
        with staged(folder) as staging_dir:
            build(staging_dir)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which then takes the place of `folder`.

    All of `folder` must be ours, and the caller must hold a lock that covers it.
    """
    with scratch_folder(hidden_sibling(folder, "draft")) as staging_dir:
        yield staging_dir
        finish_files(staging_dir)
        remove_folder(folder)
        staging_dir.rename(folder)
        sync(folder.parent)


def remove_folder(folder: Path) -> None:
    """It is renamed first, so that no half-deleted folder is ever seen under its name."""
    old_folder = hidden_sibling(folder, "old")
    shutil.rmtree(old_folder, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(old_folder), ignore_errors=True)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty folder that is deleted after the block."""
    shutil.rmtree(folder, ignore_errors=True)  # Left by a writer that was killed.
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def finish_files(folder: Path) -> None:
    """Put a new folder's files on the disk, with the mode that the umask gives.

    Some libraries, safetensors among them, write files that only their owner can read.
    """
    mode = folder.stat().st_mode & 0o666  # The umask has acted on the folder's mode.
    for path in folder.rglob("*"):
        if path.is_symlink():  # What it points to is not ours.
            continue
        if path.is_file() and path.stat().st_mode & 0o666 != mode:
            with suppress(PermissionError):  # Some file systems set all modes themselves.
                path.chmod(mode)
        sync(path)
    sync(folder)


def hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def unused_name(path: Path) -> Path:
    """`path`, or the first of path-2, path-3, ... that is free."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
