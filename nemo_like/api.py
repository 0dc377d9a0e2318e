"""`nemo_like.run`: the command line, for scripts and notebooks.

A run installs signal handlers, forks ranks and fills megatron's global state. So it happens in a
new Python process (cli/api_process.py), and the caller only waits and passes the output on.
"""

import codecs
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TextIO

from nemo_like.errors import RunError, UserError
from nemo_like.lifeline import Lifeline

_POLL_S = 0.1
_INTERRUPT_GRACE_S = 10  # For the run to end its ranks and close its wandb run.


@dataclass(frozen=True)
class RunResult:
    """What a run left behind. The paths are absolute, and None if the task has no such folder."""

    run_dir: Path | None
    model_dir: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)  # The rows of run_dir/metrics.jsonl.


def run(*overrides: str) -> RunResult:
    """Do what `nemo-like OVERRIDES...` does, and wait for it to end.

    Each override is one argument of the command, such as "optim.lr=1e-5". Raises UserError for bad
    config or data, and RunError for a failure while running.
    """
    _check_types(overrides)
    with tempfile.TemporaryFile() as report_file, Lifeline() as lifeline:
        with _start(overrides, report_file.fileno(), lifeline.child_end.fileno()) as process:
            try:
                _wait_and_show_output(process)
            except BaseException:
                _interrupt(process)
                raise
        report_file.seek(0)
        return _result(report_file.read(), process.returncode)


def _check_types(overrides: tuple[object, ...]) -> None:
    for override in overrides:
        if not isinstance(override, str | os.PathLike):  # A path may follow --config-dir.
            raise TypeError(
                f"Each override must be a string such as 'optim.lr=1e-5', and {override!r} is "
                "not. To give a list of them, write nemo_like.run(*overrides)."
            )


def _start(overrides: tuple[str, ...], report_fd: int, lifeline_fd: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-u", "-m", "nemo_like.cli.api_process"]
    command += [str(report_fd), str(lifeline_fd), *overrides]
    environment = dict(os.environ)
    # The run must import what the caller would: this package, and the user's own modules.
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    stdout = _pipe_if_replaced(sys.stdout, sys.__stdout__)
    stderr = _pipe_if_replaced(sys.stderr, sys.__stderr__)
    if stdout or stderr:
        environment["PYTHONIOENCODING"] = "utf-8"
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=[report_fd, lifeline_fd],
    )


def _pipe_if_replaced(stream: TextIO | None, original: TextIO | None) -> int | None:
    """A notebook replaces the stream, and shows only what is written to its replacement.

    Otherwise the run inherits the descriptor, and so can draw its progress bar on a terminal.
    """
    if stream is None:
        return None
    stream.flush()  # What the caller has printed comes before the run's output.
    if stream is original:
        return None
    return subprocess.PIPE


class _OutputCopier:
    """Copies one of the run's pipes to one of the caller's streams."""

    def __init__(self, pipe: IO[bytes], stream: TextIO) -> None:
        self._pipe = pipe
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def copy_available(self) -> bool:
        """Returns False at the end of the pipe."""
        chunk = os.read(self._pipe.fileno(), 2**16)
        self._stream.write(self._decoder.decode(chunk))
        self._stream.flush()
        return bool(chunk)


def _wait_and_show_output(process: subprocess.Popen[bytes]) -> None:
    """This runs in the calling thread, which is how a notebook knows the cell to print in."""
    with selectors.DefaultSelector() as pipes:
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if pipe is not None:
                pipes.register(pipe, selectors.EVENT_READ, _OutputCopier(pipe, stream))
        while pipes.get_map():
            has_ended = process.poll() is not None
            ready = pipes.select(_POLL_S)
            if has_ended and not ready:
                break  # A process that the user's code started may hold the pipes open.
            for key, _ in ready:
                if not key.data.copy_available():
                    pipes.unregister(key.fileobj)
    process.wait()


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """End the run as Ctrl-C ends the command, and then kill whatever is left of it."""
    import psutil  # Here, because importing the package must need only the standard library.

    family = []
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            family = psutil.Process(process.pid).children(recursive=True)
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_INTERRUPT_GRACE_S)
    finally:
        process.kill()
        for descendant in family:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.wait()


def _result(report_text: bytes, status: int) -> RunResult:
    """Return or raise what the run's process has reported."""
    try:
        report = json.loads(report_text)
    except ValueError:  # It ended before it could write its report.
        if status in (-signal.SIGINT, 128 + signal.SIGINT):
            raise KeyboardInterrupt from None
        raise RunError(_describe_exit(status)) from None
    if report["status"] == UserError.exit_status:
        raise UserError(report["error"])
    if report["status"]:
        raise RunError(report["error"])
    return RunResult(_path(report["run_dir"]), _path(report["model_dir"]), report["metrics"])


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"The run was killed by signal {-status} ({signal.strsignal(-status)})."
    if status > 128:
        return f"The run was stopped by signal {status - 128} during set-up."
    return f"The run exited with status {status}. Its output may say why."


def _path(text: str | None) -> Path | None:
    if text is None:
        return None
    return Path(text)
