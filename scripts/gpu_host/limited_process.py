"""Running a command for a limited time, and leaving none of its processes behind."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_S = 0.5


def run_limited(
    command: Sequence[str], limit_s: float, log: Path, cwd: Path, env: Mapping[str, str]
) -> int | None:
    """Returns the exit status, or None if the time ran out."""
    deadline = time.monotonic() + limit_s
    with log.open("a") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
    # Tests and benchmarks start process groups of their own, which would keep the GPU's memory.
    # They are noted as they appear, because an orphan can no longer be traced to the command.
    descendants: set[psutil.Process] = set()
    try:
        while (seconds_left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(_POLL_S, seconds_left))
            descendants.update(psutil.Process(process.pid).children(recursive=True))
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.wait()
