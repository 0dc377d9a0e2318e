"""train.log: everything that a training job prints, with times.

Ranks, reward workers and C libraries all write to the descriptors 1 and 2. So those are led through
a process (log_copier.py) that passes the bytes on and keeps a copy. Under torchrun or srun each
rank has its own copier, and all append to the one file.
"""

import json
import os
import socket
import subprocess
import sys
import termios
import traceback
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_like.errors import RunError
from nemo_like.runtime.world import find_world

LOG = "train.log"

_COPIER = Path(__file__).with_name("log_copier.py")
_ANSWER_WAIT_S = 5  # The copier may be waiting for a console that nobody reads.

_copier: socket.socket | None = None
_recording_pid: int | None = None


@contextmanager
def recording(secrets: str) -> Iterator[None]:
    """Keep what is printed in the block, but for what matches the regular expression `secrets`.

    Nothing is written until `write_to` names the folder, so that a refused job leaves none.
    """
    global _copier, _recording_pid
    world = find_world()
    with _through_copier() as _copier:
        _recording_pid = os.getpid()
        _request("configure", f"[rank {world.rank}] " if world and world.rank else "", secrets)
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            _flush_streams()
            note(_describe(error))  # It is printed, or raised in a caller, only after this block.
            raise
        finally:
            _flush_streams()
            _request("close")
            flush()
            _copier = None


def write_to(run_dir: Path) -> None:
    """Append the lines so far, and all that follow, to this run's log."""
    _request("open", str(run_dir / LOG))
    flush()


def note(text: str) -> None:
    """Add to the log, and not to the console."""
    _request("note", text)


def flush() -> None:
    """Wait for the copier. A container or a scheduler kills it as soon as this process ends."""
    if _copier is not None and _recording_pid == os.getpid():  # Only one process reads answers.
        _request("answer")
        with suppress(OSError):
            _copier.recv(1)


def connection() -> socket.socket | None:
    """What a local rank needs for `connect`. It inherits only the descriptors 1 and 2."""
    return _copier


def connect(copier: socket.socket | None) -> None:
    global _copier
    _copier = copier
    if copier is not None:
        copier.settimeout(_ANSWER_WAIT_S)


def _request(*words: str) -> None:
    if _copier is not None:
        with suppress(OSError):
            _copier.sendall(json.dumps(words).encode() + b"\n")


def _describe(error: BaseException) -> str:
    if isinstance(error, RunError):
        return f"Error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return "".join(traceback.format_exception(error)).rstrip()


@contextmanager
def _through_copier() -> Iterator[socket.socket]:
    _flush_streams()
    consoles = {1: os.dup(1), 2: os.dup(2)}
    channels = [_channel_like(1)]
    if not os.path.sameopenfile(1, 2):  # Otherwise they share one, which keeps their order.
        channels.append(_channel_like(2))
    readers = [reader for reader, _ in channels]
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-I", "-S", str(_COPIER), *map(str, readers)]
        subprocess.run(
            command, stdin=theirs.fileno(), pass_fds=readers, start_new_session=True, check=True
        )
    os.dup2(channels[0][1], 1)
    os.dup2(channels[-1][1], 2)
    for reader, writer in channels:
        os.close(reader)
        os.close(writer)
    try:
        with ours:
            ours.settimeout(_ANSWER_WAIT_S)
            yield ours
    finally:
        for descriptor, console in consoles.items():
            os.dup2(console, descriptor)
            os.close(console)


def _channel_like(console: int) -> tuple[int, int]:
    """A reader and a writer. A terminal is replaced by another, so that progress bars work."""
    if not os.isatty(console):
        return os.pipe()
    reader, writer = os.openpty()
    tty.setraw(writer)
    termios.tcsetwinsize(writer, termios.tcgetwinsize(console))
    return reader, writer


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
