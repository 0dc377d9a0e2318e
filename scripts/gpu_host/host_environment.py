"""The environment that the stages run in: the host's Python, with the bundle's wheels before it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent.parent
WHEELS = ROOT / "wheels"
PACKAGES = ROOT / "outputs" / "site-packages"
_CACHE = ROOT / "outputs" / "cache"
_DESCRIBE_LIMIT_S = 120


def install_wheels() -> None:
    """Into the bundle's own folder. A plain checkout has no wheels, and uses its environment."""
    wheels = sorted(WHEELS.glob("*.whl"))
    listing, installed = "\n".join(wheel.name for wheel in wheels), PACKAGES / "installed.txt"
    if not wheels or (installed.exists() and installed.read_text() == listing):
        return
    shutil.rmtree(PACKAGES, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", f"--target={PACKAGES}"]
    done = subprocess.run([*pip, *options, *wheels], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Error: pip could not install the bundle's wheels.\n{done.stderr}")
    installed.write_text(listing)


def stage_environment() -> dict[str, str]:
    paths = [str(ROOT), str(PACKAGES), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",  # A stage that is killed must not lose the end of its log.
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        # Kept between stages, so that a kernel is compiled once.
        "TORCHINDUCTOR_CACHE_DIR": str(_CACHE / "inductor"),
        "TRITON_CACHE_DIR": str(_CACHE / "triton"),
    }


def describe_host(env: dict[str, str]) -> dict[str, str]:
    """Asks another process, so that this one holds no GPU memory while the stages run."""
    command = [sys.executable, str(HERE / "host_facts.py")]
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=_DESCRIBE_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        sys.exit(f"Error: torch did not start in {_DESCRIBE_LIMIT_S} s. Check nvidia-smi.")
    if done.returncode:
        sys.exit(f"Error: {sys.executable} cannot run the stages.\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
