"""Choosing the run directory, and keeping a second job out of it."""

import fcntl
import logging
import os
import secrets
import socket
import time
from pathlib import Path

from nemo_like.collectives import from_all_ranks, own_rank, wait_for_all
from nemo_like.errors import UserError

logger = logging.getLogger(__name__)

_LOCK_WAIT_S = 6  # The ranks of a killed launcher take a moment to go.


def default_run_dir() -> Path:
    job = os.environ.get("SLURM_JOB_ID")  # A requeued job keeps its id.
    name = f"slurm-{job}" if job else f"{time.strftime('%F_%H-%M-%S')}-{secrets.token_hex(2)}"
    return Path("outputs", name)


def enter_run_dir(requested: str | None) -> Path:
    """All ranks take rank 0's path, and rank 0 holds its lock until it exits."""
    path = from_all_ranks(Path(requested or default_run_dir()).expanduser().absolute())[0]
    if own_rank() == 0:
        try:
            path.mkdir(parents=True, exist_ok=True)
            _lock(path)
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


def _lock(path: Path) -> None:
    """The kernel frees a flock when its process dies, so a dead job never blocks."""
    descriptor = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(
                    f"run_dir={path} is in use by a running job. Stop it, or choose another."
                ) from None
            time.sleep(0.1)
        except OSError as error:
            logger.warning("%s has no file locks (%s): keep other jobs out yourself.", path, error)
            return
