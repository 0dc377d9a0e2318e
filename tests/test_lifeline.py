"""A child ends with its parent, however it was started and however the parent ends."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import pytest

# Only the child keeps the standard output open, so the test sees it close when the child ends.
PARENT = """
import multiprocessing, os, subprocess, sys, time
from multiprocessing import resource_tracker
sys.path.append({root!r})
from nemo_like.lifeline import Lifeline, exit_with_parent

def child(lifeline):
    exit_with_parent(lifeline)
    print("started", flush=True)
    time.sleep(3600)

if __name__ == "__main__":
    if sys.argv[1] == "child":
        child(0)
    output = os.dup(1)
    os.dup2(2, 1)
    resource_tracker.ensure_running()  # It would inherit the output otherwise.
    os.dup2(output, 1)
    os.close(output)
    lifeline = Lifeline()
    if sys.argv[1] == "subprocess":
        subprocess.Popen([sys.executable, "-I", "-S", __file__, "child"], stdin=lifeline.child_end)
    else:
        context = multiprocessing.get_context(sys.argv[1])
        context.Process(target=child, args=[lifeline.child_end]).start()
    os.close(1)
    if os.fork():  # The fork outlives the parent, and must not keep the child alive.
        os.write(2, b"forked\\n")
        os.read(0, 1)
        lifeline.cut()
    time.sleep(3600)
"""


@pytest.mark.parametrize(
    ("start", "ending"),
    [("fork", "kill"), ("spawn", "kill"), ("subprocess", "kill"), ("fork", "cut")],
)
def test_a_child_ends_with_its_parent(tmp_path, start, ending):
    script = tmp_path / "parent.py"
    script.write_text(PARENT.format(root=str(Path(__file__).parents[1])))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, script, start], start_new_session=True, bufsize=0, **pipes
    ) as parent:
        try:
            assert parent.stdout.readline() == b"started\n"
            assert parent.stderr.readline() == b"forked\n"
            assert not wait([parent.stdout], 0.1)
            if ending == "kill":
                parent.kill()
            else:
                parent.stdin.write(b"\n")
            assert wait([parent.stdout], 60) and parent.stdout.read() == b""
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
