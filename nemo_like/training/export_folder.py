"""Whether a folder can take a run's export.

An export must never replace a user's files or another run's model. Training makes these checks
before it starts, so that a bad `export.dir` does not come to light hours later.
"""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.errors import UserError
from nemo_like.models.description import carried_files
from nemo_like.models.export import EXPORTED_ADAPTER_CONFIG, EXPORTED_ADAPTER_WEIGHTS, EXPORTED_BASE
from nemo_like.models.files import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from nemo_like.models.source import ModelSource
from nemo_like.runtime.checkpoints import identity, read_manifest
from nemo_like.runtime.run_state import read_state
from nemo_like.storage.shared_folder import is_copy, read_record, refuse_others_files

# transformers would load any of these in place of ours, whether or not we write one too.
_MODEL_FILES = (CONFIG, GENERATION_CONFIG, WEIGHTS, WEIGHTS_INDEX, ADAPTER_CONFIG)


def check_destination(
    folder: Path, run_id: str, checkpoint: Path | None = None, source: ModelSource | None = None
) -> None:
    """Make both of the checks below. All ranks call this, and all raise the same error.

    `checkpoint` is any checkpoint that the run already has. `source` is the model whose tokenizer
    files will be copied.
    """
    check_writable(folder)
    problem = None
    if own_rank() == 0:
        try:
            check_contents(folder, run_id, checkpoint, source)
        except UserError as error:
            problem = str(error)
    _raise_on_all_ranks(problem)


def check_writable(folder: Path) -> None:
    """All ranks call this. Each writes its own shards, so each must see what rank 0 writes."""
    problem = None
    probe = None
    if own_rank() == 0:
        try:
            probe = _write_probe(folder)
        except OSError as error:
            problem = f"export.dir={folder} cannot be written ({error}). Choose another folder."
    _raise_on_all_ranks(problem)
    probe = from_all_ranks(probe)[0]
    assert probe is not None
    if not os.path.exists(probe):
        problem = (
            f"export.dir={folder} is not the same folder on {socket.gethostname()}. "
            "Choose one on a file system that all nodes share."
        )
    try:
        _raise_on_all_ranks(problem)
    finally:
        if own_rank() == 0:
            probe.unlink()


def check_contents(
    folder: Path, run_id: str, checkpoint: Path | None, source: ModelSource | None = None
) -> None:
    """The folder may hold an earlier export of this run, and any files that are not in the way."""
    if record := read_record(folder):
        if "run" in record:
            is_ours = record["run"] == run_id and not _is_of_a_copied_run(folder, checkpoint)
        else:
            is_ours = checkpoint is not None and _is_our_format_1_export(folder, checkpoint)
        if not is_ours:
            raise UserError(
                f"{folder} holds the model of another run. Choose another export.dir, or move it."
            )
    refuse_others_files(folder, _names_needed(folder, source))


def _raise_on_all_ranks(local_problem: str | None) -> None:
    for problem in from_all_ranks(local_problem):
        if problem:
            raise UserError(problem)


def _is_of_a_copied_run(folder: Path, checkpoint: Path | None) -> bool:
    """A copy of a run directory keeps the run's id, but goes on to make checkpoints of its own."""
    if checkpoint is None:
        return False
    record = read_record(folder)
    step = record.get("step")
    checkpoints_dir = checkpoint.resolve().parent
    export_parent = folder.resolve().parent
    is_in_our_run_dir = export_parent == checkpoints_dir.parent
    if is_in_our_run_dir or not isinstance(step, int):
        return False
    same_step = checkpoints_dir / f"step-{step:06}"
    if read_manifest(same_step) is None:
        # With no checkpoint to compare, an export in another run directory belongs to that one.
        return (export_parent / "checkpoints").is_dir()
    was_made_again = any(checkpoints_dir.glob(f"damaged-{same_step.name}*"))
    return identity(same_step) != record.get("checkpoint") and not was_made_again


def _is_our_format_1_export(folder: Path, checkpoint: Path) -> bool:
    """An export of the first release does not name its run, but only its checkpoint."""
    record = read_record(folder)
    state = read_state(checkpoint)
    step = record.get("step")
    if not isinstance(step, int):
        return False
    exported = checkpoint if step == state.step else checkpoint.with_name(f"step-{step:06}")
    try:
        if identity(exported) == record.get("checkpoint"):
            return True
        was_pruned = False
    except OSError:
        was_pruned = step < state.step
    # The checkpoint does not settle it, so go by whether this run would have exported there.
    run_dir = checkpoint.absolute().parent.parent
    if folder.resolve() in (run_dir.resolve() / "hf", run_dir.resolve() / f"hf-step-{step:06}"):
        return True
    configured = state.settings.get("export.dir")
    if not (was_pruned and configured):
        return False
    return Path(state.work_dir, Path(configured).expanduser()).resolve() == folder.resolve()


def _write_probe(folder: Path) -> Path:
    """Make an empty file in the folder, or else in its nearest parent that exists.

    Permission bits alone do not tell whether a cluster's file system allows a write.
    """
    place = Path(os.path.realpath(folder))
    while not os.path.lexists(place):
        with suppress(FileNotFoundError, NotADirectoryError):
            place.stat()  # Raises for a name that can never be made, such as one too long.
        place = place.parent
    if not place.is_dir():
        raise NotADirectoryError(f"{place} is a file, not a folder")
    probe = place / f".nemo_like.{secrets.token_hex(4)}.probe"
    probe.touch()
    return probe


def _names_needed(folder: Path, source: ModelSource | None) -> list[str]:
    """The names that no file of someone else's may have in the folder."""
    names = [*_MODEL_FILES, *(path.name for path in folder.glob("model-*-of-*.safetensors"))]
    if (folder / "adapter").is_dir():
        names += [EXPORTED_ADAPTER_CONFIG, EXPORTED_ADAPTER_WEIGHTS]
    if source is not None and source.merged and (folder / EXPORTED_BASE).is_dir():
        names.append(f"{EXPORTED_BASE}/{CONFIG}")
    if source is not None and (carried := carried_files(source.folder)):
        names.append(CHAT_TEMPLATE)
        names += [name for name in carried if not is_copy(folder / name, source.folder / name)]
    return names
