"""Packs the project and the wheels that a GPU host without a network lacks into one archive."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
ROOT = HERE.parent.parent
MIB = 2**20
SIZE_LIMIT = 64 * MIB

_PIP = [sys.executable, "-m", "pip", "--quiet"]
# pip does not take an older glibc's wheels as fitting a newer one, so each tag is named.
_HOST_PLATFORM = [
    "--python-version=3.12",
    "--implementation=cp",
    "--platform=manylinux_2_28_x86_64",
    "--platform=manylinux2014_x86_64",
]
_WITHOUT_A_WHEEL = "antlr4-python3-runtime"  # Pure Python, so one built here runs there.


def read_requirements(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def fetch_wheels(folder: Path) -> None:
    requirements = read_requirements(HERE / "bundled-packages.txt")
    to_build = [line for line in requirements if line.startswith(_WITHOUT_A_WHEEL)]
    to_download = [line for line in requirements if line not in to_build]
    options = ["--no-deps", f"--constraint={ROOT / 'constraints.txt'}"]
    download = ["download", "--only-binary=:all:", *_HOST_PLATFORM, f"--dest={folder}"]
    for command in ([*download, *to_download], ["wheel", f"--wheel-dir={folder}", *to_build]):
        if subprocess.run([*_PIP, *command, *options]).returncode:
            sys.exit("Error: pip could not fetch the bundle's wheels. Its message is above.")


def copy_project(folder: Path) -> None:
    """The files that git would commit, as they are now, so that a change can be tried first."""
    listed = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit = _git("rev-parse", "--short", "HEAD").strip()
    changes = " with uncommitted changes" if _git("status", "--porcelain") else ""
    (folder / "COMMIT").write_text(commit + changes)


def _git(*arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Error: the bundle is made from a git checkout. {done.stderr.strip()}")
    return done.stdout


def pack(folder: Path, archive: Path, size_limit: int = SIZE_LIMIT) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, arcname=folder.name)
    size = archive.stat().st_size
    if size > size_limit:
        archive.unlink()
        files = [path for path in folder.rglob("*") if path.is_file()]
        largest = sorted(files, key=lambda path: path.stat().st_size, reverse=True)[:3]
        sys.exit(
            f"Error: the bundle would take {size / MIB:.1f} MiB, and the limit is "
            f"{size_limit / MIB:.0f}. Its largest files are "
            f"{', '.join(str(path.relative_to(folder)) for path in largest)}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, nargs="?", default=ROOT / "dist/gpu-bundle.tar.gz")
    archive = parser.parse_args().archive
    with tempfile.TemporaryDirectory() as staging_dir:
        folder = Path(staging_dir, "gpu-bundle")
        copy_project(folder)
        fetch_wheels(folder / "wheels")
        pack(folder, archive)
    print(f"Wrote {archive}, {archive.stat().st_size / MIB:.1f} MiB. On the GPU host, run:")
    print(f"  tar xzf {archive.name} && python3 gpu-bundle/scripts/gpu_host/run.py")


if __name__ == "__main__":
    main()
