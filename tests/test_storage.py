"""Locks and publishing, between real processes, with and without flock."""

import errno
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from nemo_like import storage
from nemo_like.storage import locks

LEASE_S = 1.5
HOLDER = """
import fcntl, os, socket, sys, time
from pathlib import Path
from nemo_like import storage
path, code, host = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
def refuse(*args):
    raise OSError(code, os.strerror(code))
if code:
    fcntl.flock = refuse
if host:
    socket.gethostname = lambda: host
storage.locks.LEASE_S = float(sys.argv[4])
storage.hold(path, 0)
if os.fork() == 0:
    print("held", flush=True)
time.sleep(120)
"""


@pytest.fixture
def without_flock(monkeypatch):
    def install(code):
        def refuse(*args):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(locks, "LEASE_S", LEASE_S)
        if code:
            monkeypatch.setattr("fcntl.flock", refuse)

    return install


@contextmanager
def holder(path, code, host=""):
    """A process that holds the lock, and has forked a child that outlives it."""
    command = [sys.executable, "-c", HOLDER, str(path), str(code), host, str(LEASE_S)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("code", "host"), [(0, ""), (errno.ENOLCK, ""), (errno.ENOSYS, ""), (errno.EOPNOTSUPP, "far")]
)
def test_only_a_live_holder_keeps_a_lock(tmp_path, without_flock, code, host):
    without_flock(code)
    with holder(tmp_path / ".lock", code, host) as process:
        with pytest.raises(TimeoutError), storage.locked(tmp_path / ".lock", 0):
            pass
        process.kill()
        process.wait()
        with storage.locked(tmp_path / ".lock", 0):
            assert process.returncode == -signal.SIGKILL


def test_a_suspended_holder_that_lost_its_lease_ends(tmp_path, without_flock):
    without_flock(errno.ENOLCK)
    with holder(tmp_path / ".lock", errno.ENOLCK, "far") as process:
        process.send_signal(signal.SIGSTOP)
        with storage.locked(tmp_path / ".lock"):
            process.send_signal(signal.SIGCONT)
            assert process.wait(60) == 1


@pytest.mark.parametrize("code", [0, errno.ENOLCK])
def test_one_of_several_builds_a_folder(tmp_path, without_flock, code):
    without_flock(code)
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "data").write_text("whole")

    def ask():
        storage.build_once(tmp_path / "made", build, lambda folder: (folder / "data").exists())

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1
    (tmp_path / "made/data").unlink()
    ask()
    assert (tmp_path / "made/data").read_text() == "whole"


def test_a_failed_build_leaves_no_folder(tmp_path):
    def build(folder):
        (folder / "data").write_text("half")
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        storage.build_once(tmp_path / "made", build)
    assert not any(path.is_dir() for path in tmp_path.iterdir())
