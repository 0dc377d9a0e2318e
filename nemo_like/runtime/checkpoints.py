"""The checkpoints of a run directory: publishing, checking, choosing and pruning them."""

import hashlib
import json
import logging
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

from nemo_like.collectives import from_all_ranks, own_rank, rank_count
from nemo_like.errors import UserError
from nemo_like.runtime.durable import publishing, remove
from nemo_like.runtime.run_state import FORMAT, RunState, write_state

logger = logging.getLogger(__name__)

_MANIFEST = "manifest.json"


def identity(folder: Path) -> str:
    """Tells checkpoints apart wherever they lie."""
    return hashlib.sha256((folder / _MANIFEST).read_bytes()).hexdigest()


def _checksums(folder: Path, names: list[str]) -> dict[str, int | None]:
    """The CRC-32 of each file, or None if it cannot be read. The ranks share the reading."""
    own: dict[str, int | None] = {}
    for name in names[own_rank() :: rank_count()]:
        try:
            with (folder / name).open("rb") as file:
                checksum = 0
                while block := file.read(2**22):
                    checksum = zlib.crc32(block, checksum)
            own[name] = checksum
        except OSError:
            own[name] = None
    return {name: value for found in from_all_ranks(own) for name, value in found.items()}


def find_damage(folder: Path) -> str | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        version, expected = int(manifest["format"]), dict(manifest["crc32"])
    except (OSError, ValueError, KeyError, TypeError):
        return f"{_MANIFEST} is missing or unreadable"
    if version > FORMAT:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this release reads up to {FORMAT}. "
            "Upgrade nemo-like."
        )
    found = _checksums(folder, sorted(expected))
    changed = [name for name in expected if found[name] != expected[name]]
    return f"{changed[0]} is missing or has changed" if changed else None


class Checkpoints:
    """All ranks call each method."""

    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.root.glob("step-*"))
        return from_all_ranks(sorted(int(name[1]) for name in names if name))[0]

    def newest(self) -> Path | None:
        """The newest whole checkpoint, or None if the run has none at all."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            if not (damage := find_damage(self.folder(step))):
                for problem in problems if own_rank() == 0 else []:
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
                shutil.rmtree(leftover, ignore_errors=True)
            for folder in later:
                remove(self.root / f"damaged-{folder.name}")
                folder.rename(self.root / f"damaged-{folder.name}")

    def save(self, state: RunState, write: Callable[[Path], dict[str, int]], keep: int) -> None:
        """`write` fills a folder, and returns the checksums that it has taken on the way."""
        with publishing(self.folder(state.step)) as draft:
            own_checksums = write(draft)
            if own_rank() == 0:
                write_state(draft, state)
            checksums: dict[str, int | None] = {}
            for found in from_all_ranks(own_checksums):
                checksums |= found
            names = {str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()}
            checksums |= _checksums(draft, sorted(from_all_ranks(names)[0] - checksums.keys()))
            if unreadable := [name for name, value in checksums.items() if value is None]:
                raise OSError(f"{unreadable[0]} cannot be read back")
            if own_rank() == 0:
                manifest = {"format": FORMAT, "crc32": checksums}
                (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        for step in self.steps()[:-keep]:
            if own_rank() == 0 and step != state.best.get("step"):
                remove(self.folder(step))
