"""The command and the code that a job runs, with which its part of train.log begins."""

import json
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

_LIBRARIES = (
    *("torch", "megatron-core", "transformers", "tokenizers", "datasets"),
    *("huggingface-hub", "safetensors", "hydra-core", "wandb"),
)
_CHECKOUT = Path(__file__).parents[2]


def describe_job() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    code = f"nemo-like {version('nemo-like')}"
    if commit := _commit_of_checkout() or _commit_of_installation():
        code += f", commit {commit}"
    return (
        f"Command: {shlex.join(sys.argv)}\n"
        f"Started in {Path.cwd()} on {platform.node()}\n"
        f"Code: {code}\n"
        f"Python {platform.python_version()}, {libraries}"
    )


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # A checkout runs without being installed.
        return "unknown"


def _commit_of_checkout() -> str | None:
    """An installed package may lie inside the user's own repository, so git must not search."""
    if not (_CHECKOUT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--abbrev=40", "--exclude=*", "--dirty= with changes"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, cwd=_CHECKOUT, capture_output=True, text=True, timeout=10)
        return done.stdout.strip()
    return None


def _commit_of_installation() -> str | None:
    """pip records it for a package that comes from a git URL."""
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("nemo-like").read_text("direct_url.json")
        return json.loads(origin or "{}")["vcs_info"]["commit_id"]
    return None
