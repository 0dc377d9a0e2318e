"""Running the outside programs that these tests need."""

import os
import shutil
import subprocess

import pytest

TIMEOUT_S = 1200


def require(*programs):
    """Root and `programs`. CI must not pass by skipping."""
    missing = [name for name in programs if not shutil.which(name)] + ["root"] * (os.geteuid() != 0)
    if missing:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {', '.join(missing)}; see .ci/install")


def run(*command, status=0, **options):
    """What the command printed on stdout."""
    done = subprocess.run(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        **options,
    )
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout
