"""Choosing the run directory, and keeping a second job out of it.

Running again with the same `run_dir` resumes, so two jobs can easily meet in one folder. Each would
then prune the other's checkpoints.
"""

import secrets
import shutil
import socket
import time
from collections.abc import Iterable
from pathlib import Path

from nemo_like import storage
from nemo_like.collectives import from_all_ranks, own_rank, wait_for_all
from nemo_like.errors import UserError

_LOCK_WAIT_S = 6  # The ranks of a killed launcher take a moment to go.


def default_run_dir() -> Path:
    """A new one. For a job that may be started again, the command line has chosen already."""
    return Path("outputs", f"{time.strftime('%F_%H-%M-%S')}-{secrets.token_hex(2)}")


def enter_run_dir(requested: str | None) -> Path:
    """All ranks take rank 0's path, and rank 0 holds its lock until it exits."""
    path = from_all_ranks(Path(requested or default_run_dir()).expanduser().absolute())[0]
    if own_rank() == 0:
        try:
            path.mkdir(parents=True, exist_ok=True)
            storage.hold(path / ".lock", _LOCK_WAIT_S)
        except TimeoutError:
            raise UserError(
                f"run_dir={path} is in use by a running job. Stop it, or choose another."
            ) from None
        except OSError as error:
            raise UserError(
                f"run_dir={path} cannot be written ({error}). Choose another."
            ) from None
    wait_for_all()
    if not path.is_dir():
        raise UserError(
            f"run_dir={path} does not exist on {socket.gethostname()}. "
            "Choose one on a file system that all nodes share."
        )
    return path


def set_aside(folder: Path, paths: Iterable[Path]) -> Path:
    """Move `paths`, which lie in `folder`, to a new `earlier-N` there, and return that."""
    number = 1
    while (folder / f"earlier-{number}").exists():
        number += 1
    earlier = folder / f"earlier-{number}"
    for path in paths:
        target = earlier / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
    return earlier
