"""The process that passes a job's output on to the console, and copies it to train.log.

It is a process, and not a thread, so that it also delivers the last words of a rank that crashes.
train_log.py runs this file as a script, so it may import only the standard library.
"""

import fcntl
import json
import os
import re
import select
import signal
import sys
import time
from contextlib import suppress

_CONTROL = 0  # The job's requests arrive on a socket in the place of stdin, one on each line.
_CHUNK_BYTES = 2**16
_CHUNKS_BEFORE_A_REQUEST = 64  # More than a pipe or a terminal holds, yet not endless.
_TERMINAL_COMMAND = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Log:
    """Until the job has a run directory, it keeps the lines in memory."""

    def __init__(self) -> None:
        self._file: int | None = None
        self._is_closed = False
        self._unwritten: list[str] = []
        self._label = ""
        self._secrets = re.compile("(?!)")

    def configure(self, label: str, secrets: str) -> None:
        self._label = label
        self._secrets = re.compile(secrets)

    def open(self, path: str) -> None:
        if self._file is not None:
            return
        with suppress(OSError):  # The job reports a run directory that cannot be written.
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            # After `> RUN/train.log` the console is this file, and a copy would garble it.
            if any(os.path.sameopenfile(self._file, console) for console in (1, 2)):
                self._unwritten.clear()
                self._is_closed = True

    def note(self, text: str) -> None:
        if self._is_closed:
            return
        now = time.strftime("%F %T")
        for line in self._secrets.sub("***", text).split("\n"):
            # A progress bar returns to the start of its line to draw over it.
            shown = line.rstrip("\r").rpartition("\r")[2]
            self._unwritten.append(f"{now} {self._label}{_TERMINAL_COMMAND.sub('', shown)}\n")

    def flush(self) -> None:
        if self._file is None or not self._unwritten:
            return
        text, self._unwritten = "".join(self._unwritten), []
        self._lock(fcntl.LOCK_EX)
        _write(self._file, text.encode(errors="backslashreplace"))
        self._lock(fcntl.LOCK_UN)

    def close(self) -> None:
        self.flush()
        self._is_closed = True

    def _lock(self, operation: int) -> None:
        """On NFS, nodes that append without a lock write over each other's lines."""
        assert self._file is not None
        with suppress(OSError):  # Not every file system has locks.
            fcntl.lockf(self._file, operation)


class Copier:
    def __init__(self, consoles: dict[int, int]) -> None:
        """`consoles` gives each descriptor that is read the one to which its bytes go on."""
        self._consoles = consoles
        self._unfinished = dict.fromkeys([_CONTROL, *consoles], b"")  # The start of a line.
        self._log = Log()

    def run(self) -> None:
        """Returns when no process can write any more."""
        while self._consoles:
            ready, _, _ = select.select(list(self._unfinished), [], [])
            if _CONTROL in ready:
                self._serve_requests()
            else:
                self._copy(ready)
            self._log.flush()

    def _serve_requests(self) -> None:
        for line in self._lines(_CONTROL, _read(_CONTROL)):
            self._catch_up()
            name, *arguments = json.loads(line)
            if name == "answer":
                self._log.flush()
                _write(_CONTROL, b".")
                continue
            if name == "close":
                self._end_lines()
            getattr(self._log, name)(*arguments)

    def _catch_up(self) -> None:
        """What the job printed before a request comes before it in the log."""
        for _ in range(_CHUNKS_BEFORE_A_REQUEST):
            ready, _, _ = select.select(list(self._consoles), [], [], 0)
            if not ready:
                return
            self._copy(ready)

    def _copy(self, sources: list[int]) -> None:
        for source in sources:
            chunk = _read(source)
            _write(self._consoles[source], chunk)
            if not chunk:
                self._end_lines()
                del self._consoles[source]
            for line in self._lines(source, chunk):
                self._log.note(line.decode(errors="backslashreplace"))

    def _lines(self, source: int, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. An empty chunk is the end of the source."""
        *lines, rest = (self._unfinished.pop(source) + chunk).split(b"\n")
        if chunk:
            self._unfinished[source] = rest[rest.rfind(b"\r", 0, -1) + 1 :]
        return lines

    def _end_lines(self) -> None:
        for source in self._consoles:
            text = self._unfinished[source].decode(errors="backslashreplace")
            self._unfinished[source] = b""
            if _TERMINAL_COMMAND.sub("", text):
                self._log.note(text)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK_BYTES)
    except OSError:  # This is how a terminal ends.
        return b""


def _write(descriptor: int, data: bytes) -> None:
    """Neither a closed console nor a full disk may stop the other copy, or the job."""
    with suppress(OSError):
        while data:
            select.select([], [descriptor], [])  # Another program may have made it non-blocking.
            data = data[os.write(descriptor, data) :]


def main() -> None:
    # A scheduler signals all of a job's processes, and the job then has more to say.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    # It may have to outlive the job, so it is not the job's child, to be ended with the others.
    if os.fork() == 0:
        Copier(dict(zip(map(int, sys.argv[1:]), (1, 2), strict=False))).run()
    os._exit(0)


if __name__ == "__main__":
    main()
