"""Locks and publishing, between real processes, with and without flock."""

import errno
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from nemo_like import storage
from nemo_like.storage import locks
from nemo_like.storage.shared_folder import read_record, updating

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


def update(folder, version, shards):
    with updating(folder, "run", {"version": version}, ["config"], lambda: None) as staging_dir:
        for name in ("config", *shards):
            (staging_dir / name).parent.mkdir(exist_ok=True)
            (staging_dir / name).write_text(version)


def versions(folder):
    """Of the files that a reader would load."""
    paths = [path for path in folder.rglob("*") if path.name in ("config", "a", "b", "c")]
    names = {str(path.relative_to(folder)): path.read_text() for path in paths}
    return {name: version for name, version in names.items() if not name.startswith(".")}


def update_until_killed(folder, count):
    """The process dies just before its `count`-th change to any folder."""
    changes = itertools.count(1)

    def die(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(changes) == count:
            os._exit(9)

    sys.addaudithook(die)
    update(folder, "new", ["a", "c"])


@pytest.mark.parametrize("exists", [False, True])
def test_a_kill_never_leaves_a_loadable_mix_and_the_next_update_recovers(tmp_path, exists):
    old, new = (
        dict.fromkeys(["config", "a", "sub/b"], "old"),
        dict.fromkeys(["config", *"ac"], "new"),
    )
    for count in itertools.count(1):
        folder = tmp_path / str(count) / "model"
        if exists:
            update(folder, "old", ["a", "sub/b"])
        process = multiprocessing.get_context("fork").Process(
            target=update_until_killed, args=(folder, count)
        )
        process.start()
        process.join()
        found = versions(folder)
        assert found in (old, new) or (exists and "config" not in found) or not folder.exists()
        if version := read_record(folder).get("version"):
            assert found == {"old": old, "new": new}[version]
        update(folder, "new", ["a", "c"])
        assert versions(folder) == new
        assert read_record(folder)["files"] == ["a", "c", "config"]
        if process.exitcode == 0:
            break
    assert count > 4


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    folder, victim = tmp_path / "model", tmp_path / "victim"
    update(folder, "old", [])
    victim.write_text("mine")
    (folder / "linked").symlink_to(tmp_path)
    record = read_record(folder)
    record["files"] += ["../victim", str(victim), "linked/victim", "linked", "", "\0"]
    (folder / "nemo_like.json").write_text(json.dumps(record))
    update(folder, "new", [])
    assert victim.read_text() == "mine" and (folder / "linked").is_symlink()
