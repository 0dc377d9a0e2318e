"""Prints the GPUs, the driver and the versions of the libraries, as one line of JSON."""

import json
import os
import platform
import subprocess
from importlib import metadata

import torch
from host_environment import PACKAGES, ROOT
from packaging.requirements import Requirement

_LIBRARIES = "torch triton transformers huggingface-hub megatron-core trl liger-kernel"


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def unmet_requirements() -> list[str]:
    """The wheels went in without their dependencies, so pip has not checked these."""
    unmet = []
    for package in metadata.distributions(path=[str(PACKAGES)]):
        for needed in map(Requirement, package.requires or []):
            if needed.marker and not needed.marker.evaluate({"extra": ""}):
                continue
            found = version_of(needed.name)
            if found is None or not needed.specifier.contains(found, prereleases=True):
                unmet.append(f"{package.name} needs {needed}, and finds {found or 'none'}")
    return unmet


def driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "none"


def gpus() -> str:
    if not torch.cuda.is_available():
        return "none"
    first = torch.cuda.get_device_properties(0)
    return f"{torch.cuda.device_count()} x {first.name}, {first.total_memory / 2**30:.0f} GiB"


def main() -> None:
    commit = ROOT / "COMMIT"
    facts = {
        "GPUs": gpus(),
        "Driver": driver_version(),
        "CUDA": torch.version.cuda or "none",
        "CPU cores": str(os.cpu_count()),
        "Python": platform.python_version(),
        "nemo-like": commit.read_text() if commit.exists() else "a checkout",
    }
    for name in _LIBRARIES.split():
        facts[name] = version_of(name) or "none"
    facts["Unmet requirements"] = "; ".join(unmet_requirements()) or "none"
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
