"""Writing so that a kill or a full disk at any moment leaves the old content or the new."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from nemo_like.collectives import own_rank, wait_for_all
from nemo_like.errors import RunError

# torch.save and tokenizers have no error class for these.
_UNTYPED_WRITE_ERROR = re.compile(r"inline_container|iostream error|\(os error \d+\)")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        known = isinstance(error, OSError | SafetensorError | CheckpointException)
        if not (known or _UNTYPED_WRITE_ERROR.search(str(error))):
            raise
        cause: object = error
        if isinstance(error, CheckpointException):
            cause = next(iter(error.failures.values()))[0]
        folder = next(path for path in target.absolute().parents if path.exists())
        raise RunError(
            f"Could not write {target} ({cause}). Its disk has "
            f"{shutil.disk_usage(folder).free / 1e9:.1f} GB free; if it is full or over quota, "
            "make room and run again. Earlier checkpoints are whole."
        ) from None


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)


def remove(folder: Path) -> None:
    """Renamed first, so that no half-deleted folder is left under its name."""
    doomed = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """All ranks fill a draft, which then takes the place of `folder`."""
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        with writing(folder):
            if own_rank() == 0:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
            wait_for_all()
            yield draft
            wait_for_all()
            if own_rank() == 0:
                for path in (*draft.rglob("*"), draft):
                    sync(path)
                remove(folder)
                sync(draft.rename(folder).parent)
    except RunError:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    wait_for_all()
