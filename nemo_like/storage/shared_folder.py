"""Publishing into a folder that is not ours alone, such as a volume or one with a user's notes.

Such a folder cannot be swapped for another. Instead a record in it lists the files that we wrote
and whose they are, and only those are ever replaced.
"""

import filecmp
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_like.errors import UserError
from nemo_like.storage.locks import locked
from nemo_like.storage.publish import (
    finish_files,
    hidden_sibling,
    replace_text,
    scratch_folder,
    sync,
    unused_name,
)

logger = logging.getLogger(__name__)

RECORD = "nemo_like.json"
_LOCK = ".nemo_like.lock"
_STAGING_DIR = ".nemo_like.draft"
_DIGEST_BYTES = 2**24  # With the size, this much tells files apart without reading all weights.

Record = dict[str, Any]


def read_record(folder: Path) -> Record:
    """Empty if there is none. "files" lists ours, and "digests" tells whether they were edited."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        names = [name for name in record["files"] if isinstance(name, str)]
        digests = dict(record.get("digests", {}))
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if "adapter" in names:  # The first release listed only this folder's name.
        names.remove("adapter")
        names += ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
    return record | {"files": names, "digests": digests}


def recorded_files(folder: Path) -> set[str]:
    """The record's files that are really in the folder. A stranger's record could name any path."""
    return {name for name in read_record(folder).get("files", []) if is_file_in(folder, name)}


def is_file_in(folder: Path, name: str) -> bool:
    """Whether `name` is a plain file below `folder`, reached through no `..` and no link."""
    try:
        path = folder.resolve() / name
        return not Path(name).is_absolute() and path.resolve() == path and path.is_file()
    except (OSError, ValueError, RuntimeError):  # A null byte, or a loop of links.
        return False


def is_edited(folder: Path, name: str, record: Record) -> bool:
    return name in record["digests"] and record["digests"][name] != _digest(folder / name)


def refuse_others_files(folder: Path, names: Iterable[str]) -> None:
    """Raise if something that we did not write stands in the place of these files or the record."""
    ours = set()
    if read_record(folder):
        ours = {RECORD, *recorded_files(folder)}
    for name in sorted({RECORD, *names} - ours):
        if obstacle := _obstacle(folder, name):
            raise UserError(
                f"{obstacle} was not written by an export, and is in the way of one. "
                "Move it and run again, or choose another export.dir."
            )


def _obstacle(folder: Path, name: str) -> Path | None:
    """A link or file where `name` needs a subfolder, or else anything that has this name."""
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return folder / parent
    if os.path.lexists(folder / name):
        return folder / name
    return None


def is_copy(path: Path, original: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, original, shallow=False)


@contextmanager
def updating(
    folder: Path, owner: str, details: Record, key_files: Sequence[str], check: Callable[[], None]
) -> Iterator[Path]:
    """An empty folder to fill, whose files then replace those that we wrote to `folder` before.

    A new `folder` appears at once. In an existing one the files move one by one, so `key_files`,
    the files without which readers reject the rest, leave first and arrive last. `check` may raise
    to refuse the folder, at a time when no other writer can change it. If nothing is put in the
    empty folder, nothing happens.
    """
    folder = folder.resolve()
    with ExitStack() as stack:
        if not folder.exists():
            stack.enter_context(_locked_without_trace(hidden_sibling(folder, "lock")))
        is_new = not folder.exists()
        if is_new:
            staging_dir = hidden_sibling(folder, "draft")
        else:
            stack.enter_context(_locked_without_trace(folder / _LOCK))
            check()
            staging_dir = folder / _STAGING_DIR
        stack.enter_context(scratch_folder(staging_dir))
        yield staging_dir

        if not _files_below(staging_dir):
            return
        finish_files(staging_dir)
        if is_new and not folder.exists():
            _write_record(staging_dir, owner, details, _files_below(staging_dir))
            staging_dir.rename(folder)
            sync(folder.parent)
            return
        if is_new:  # Someone has made the folder meanwhile.
            stack.enter_context(_locked_without_trace(folder / _LOCK))
        check()
        names = _swap_files(staging_dir, folder, owner, key_files)
        _write_record(folder, owner, details, names)


def _swap_files(staging_dir: Path, folder: Path, owner: str, key_files: Sequence[str]) -> list[str]:
    """Replace our files in `folder` by those in `staging_dir`, and return the new names."""
    old_record = read_record(folder)
    old_names = recorded_files(folder)
    new_names = []
    for name in _files_below(staging_dir):
        # A user's own copy of one of the files serves as well, and stays theirs.
        if name in old_names or not is_copy(folder / name, staging_dir / name):
            new_names.append(name)
    refuse_others_files(folder, new_names)
    edited_digests = {}
    for name in old_names:
        if is_edited(folder, name, old_record):
            edited_digests[name] = old_record["digests"][name]

    # After a kill, this record tells the next writer what to clear away. It names no checkpoint,
    # so nobody takes the folder for a finished export.
    all_names = sorted({*old_names, *new_names})
    unfinished = {"run": owner, "files": all_names, "digests": edited_digests}
    replace_text(folder / RECORD, json.dumps(unfinished, indent=2))

    def is_key_file(name: str) -> bool:
        return name in key_files

    for name in sorted(old_names, key=is_key_file, reverse=True):
        _clear_away(folder, name, was_edited=name in edited_digests)
    sync(folder)
    for name in sorted(new_names, key=is_key_file):
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (staging_dir / name).rename(target)
        sync(target.parent)
    return new_names


def _clear_away(folder: Path, name: str, was_edited: bool) -> None:
    """Delete one of our files. If the user has edited it, keep it under another name."""
    path = folder / name
    if was_edited:
        kept = path.rename(unused_name(path.with_name(f"{path.name}.edited")))
        logger.warning("%s was edited since it was written. It is now %s.", path, kept.name)
    else:
        path.unlink()
    if path.parent != folder:
        with suppress(OSError):  # Only an empty folder goes.
            path.parent.rmdir()


def _write_record(folder: Path, owner: str, details: Record, names: list[str]) -> None:
    digests = {name: _digest(folder / name) for name in names}
    record = {**details, "run": owner, "files": names, "digests": digests}
    replace_text(folder / RECORD, json.dumps(record, indent=2) + "\n")
    sync(folder)


@contextmanager
def _locked_without_trace(path: Path) -> Iterator[None]:
    """filelock leaves its file behind, which would be litter in a user's folder."""
    with locked(path):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)  # filelock's waiters notice, and make a new file.


def _files_below(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}-{hashlib.sha256(file.read(_DIGEST_BYTES)).hexdigest()[:16]}"
