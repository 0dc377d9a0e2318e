"""The checkpoints of a run directory: publishing, checking, choosing and pruning them.

A job can be killed and a disk can fill at any moment. So a checkpoint appears whole or not at all,
and carries a checksum of each file, by which a resume can fall back from a damaged one.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nemo_like.collectives import from_all_ranks, own_rank, rank_count
from nemo_like.errors import UserError
from nemo_like.runtime.durable import publishing
from nemo_like.runtime.run_state import FORMAT, STATE, VALIDATION, RunState, write_state
from nemo_like.storage import remove_folder, staged
from nemo_like.storage.publish import unused_name
from nemo_like.storage.shared_folder import is_file_in

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"
_LEFTOVER = re.compile(r"\.step-\d{6,}\.(draft|old)")  # Of a save or a removal that was killed.


@dataclass(frozen=True)
class Manifest:
    format: int
    checksums: dict[str, int]  # The CRC-32 of each file, by its path within the checkpoint.


def read_manifest(folder: Path) -> Manifest | None:
    """None if it is missing or unreadable."""
    try:
        content = json.loads((folder / _MANIFEST).read_bytes())
        return Manifest(int(content["format"]), dict(content["crc32"].items()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def identity(folder: Path) -> str:
    """Tells checkpoints apart wherever they lie."""
    return hashlib.sha256((folder / _MANIFEST).read_bytes()).hexdigest()


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    """The CRC-32 of each file, or None if it cannot be read. The ranks share the reading."""
    checksums = {}
    for name in names[own_rank() :: rank_count()]:
        checksums[name] = _checksum(folder, name)
    return _merged_over_ranks(checksums)


def _checksum(folder: Path, name: str) -> int | None:
    if not is_file_in(folder, name):  # The manifest may be a stranger's.
        return None
    checksum = 0
    try:
        with (folder / name).open("rb") as file:
            while block := file.read(2**22):
                checksum = zlib.crc32(block, checksum)
    except OSError:
        return None
    return checksum


def _merged_over_ranks(checksums: Mapping[str, int | None]) -> dict[str, int | None]:
    merged: dict[str, int | None] = {}
    for rank_checksums in from_all_ranks(checksums):
        merged.update(rank_checksums)
    return merged


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is whole. All ranks call this."""
    manifest = read_manifest(folder)
    if manifest is None:
        return f"{_MANIFEST} is missing or unreadable"
    if manifest.format > FORMAT:
        raise UserError(
            f"{folder} has checkpoint format {manifest.format}, and this release reads up to "
            f"{FORMAT}. Upgrade nemo-like."
        )
    checksums = _checksums(folder, sorted({STATE, *manifest.checksums}))
    for name, checksum in checksums.items():
        if checksum is None and os.path.exists(folder / name) and not is_file_in(folder, name):
            return f"{name} is a link, or is not a file within the checkpoint"
        if checksum is None or checksum != manifest.checksums.get(name):
            return f"{name} is missing or has changed"
    return None


def _holds_only_our_files(folder: Path) -> bool:
    manifest = read_manifest(folder)
    if manifest is None or folder.is_symlink():
        return False
    ours = {_MANIFEST, VALIDATION, *manifest.checksums}
    for path in folder.rglob("*"):
        is_staging_file = path.name.startswith(f".{VALIDATION}.")
        if not (path.is_dir() or is_staging_file or str(path.relative_to(folder)) in ours):
            return False
    return True


class Checkpoints:
    """All ranks call each method."""

    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / "checkpoints"
        self._spared: set[int] = set()

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:06}"

    def steps(self) -> list[int]:
        steps = []
        for path in self.root.glob("step-*"):
            number = path.name.removeprefix("step-")
            if number.isdecimal() and path == self.folder(int(number)):
                steps.append(int(number))
        return from_all_ranks(sorted(steps))[0]

    def newest(self) -> Path | None:
        """The newest whole checkpoint, or None if the run has none at all."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            if not (damage := find_damage(self.folder(step))):
                if own_rank() == 0:
                    for problem in problems:
                        logger.warning("%s. Falling back to step %d.", problem, step)
                return self.folder(step)
            problems.append(f"{self.folder(step)} is damaged: {damage}")
        if problems:
            raise UserError(
                f"No checkpoint is usable. {'. '.join(problems)}. "
                "Restore one from a copy, or start again in another run_dir."
            )
        return None

    def tidy(self, step: int) -> None:
        """Before going on from `step`: drop what a kill left, and set damaged later ones aside."""
        later = [self.folder(other) for other in self.steps() if other > step]
        if own_rank() == 0:
            for leftover in self.root.glob(".step-*"):
                if _LEFTOVER.fullmatch(leftover.name):
                    shutil.rmtree(leftover, ignore_errors=True)
            for folder in later:
                folder.rename(unused_name(self.root / f"damaged-{folder.name}"))

    def save(self, state: RunState, write: Callable[[Path], dict[str, int]], keep: int) -> None:
        """`write` fills a folder, and returns the checksums that it has taken on the way."""
        folder = self.folder(state.step)
        with publishing(folder, staged(folder)) as staging_dir:
            written_checksums = write(staging_dir)
            if own_rank() == 0:
                write_state(staging_dir, state)
            checksums = _merged_over_ranks(written_checksums)
            paths = filter(Path.is_file, staging_dir.rglob("*"))
            names = {str(path.relative_to(staging_dir)) for path in paths}
            unchecked = from_all_ranks(names)[0] - checksums.keys()
            checksums |= _checksums(staging_dir, sorted(unchecked))
            for name, checksum in checksums.items():
                if checksum is None:
                    raise OSError(f"{name} cannot be read back")
            if own_rank() == 0:
                manifest = {"format": FORMAT, "crc32": checksums}
                (staging_dir / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        self.prune(state, keep)

    def prune(self, state: RunState, keep: int) -> None:
        """Remove all but the newest `keep`, and those that are or were the best."""
        old_steps = set(self.steps()[:-keep]) - {state.best.get("step"), *state.kept_steps}
        if own_rank() > 0:
            return
        for step in sorted(old_steps):
            folder = self.folder(step)
            if _holds_only_our_files(folder):
                remove_folder(folder)
            elif step not in self._spared:
                self._spared.add(step)
                logger.info("%s is not pruned, as it holds files that no run wrote.", folder)
