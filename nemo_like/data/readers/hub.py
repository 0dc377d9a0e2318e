"""Hub data sets: a split is copied once into the cache, and from then on read like a local folder.

The copy has the layout of a saved `DatasetDict`, of which only the splits in use exist. One rank
makes it, in a process of its own, because a download leaves threads behind that a fork would break.
"""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from nemo_like.config.data import Source
from nemo_like.data.cache import digest
from nemo_like.data.readers.splits import first_split, wanted_splits
from nemo_like.errors import UserError
from nemo_like.storage import locked, replace_text

_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def download(key: str, source: Source, cache_dir: Path, hub_cache: Path | None) -> Path:
    """`hub_cache` takes the hub's own files. Without it they go to the user's usual cache."""
    request = [source.path, source.subset, source.revision]
    wanted = wanted_splits(key, source)
    folder = cache_dir / "hub-data" / f"{source.path.replace('/', '--')}-{digest(request)[:8]}"
    if _needs_no_download(folder, wanted):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    failure_file = folder / f".failure-{digest(wanted)[:8]}"
    earlier_failure = _read_json(failure_file)
    with locked(folder / ".lock"):
        if _needs_no_download(folder, wanted):
            return folder
        # If another rank failed while we waited, report its failure and do not ask the hub again.
        if (failure := _read_json(failure_file)) == earlier_failure:
            if (reason := _run_download(folder, request, wanted, hub_cache)) is None:
                return folder
            failure = {"reason": reason, "attempt": uuid.uuid4().hex}
            with suppress(OSError):
                replace_text(failure_file, json.dumps(failure))
    raise UserError(
        f"{key}={source.path} is not a local path, and could not be loaded from the hub into "
        f"{folder.parent} ({failure.get('reason')}). A subset is given as "
        f"'{key}={{path:{source.path},subset:NAME}}'. For a private set run `hf auth login`. For "
        "a node without a network, first run task=prepare on one that has it."
    )


def _needs_no_download(folder: Path, wanted: list[str]) -> bool:
    """Whether the wanted split is here, or is known not to exist."""
    if not (splits := _read_json(folder / "dataset_dict.json").get("splits")):
        return False
    split = first_split(wanted, splits)
    return split is None or _is_whole(folder / split)


def _is_whole(split_dir: Path) -> bool:
    """Arrow reads a stream that was cut between two batches without complaint."""
    if not (state := _read_json(split_dir / "state.json")):
        return False
    try:
        for item in state["_data_files"]:
            with (split_dir / item["filename"]).open("rb") as file:
                file.seek(-len(_END_OF_ARROW_STREAM), os.SEEK_END)
                if file.read() != _END_OF_ARROW_STREAM:
                    return False
    except OSError:
        return False
    return True


def _read_json(path: Path) -> dict:
    """Empty for a file that is missing or cut short."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def _run_download(
    folder: Path, request: list[str | None], wanted: list[str], hub_cache: Path | None
) -> str | None:
    """Gives the reason if it fails."""
    commit = _read_json(folder / "dataset_dict.json").get("commit")
    arguments = json.dumps([str(folder), *request, commit, wanted, hub_cache is not None])
    command = [sys.executable, "-P", "-m", "nemo_like.data.readers.hub_worker", arguments]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if hub_cache is not None:
        env |= {"HF_HUB_CACHE": str(hub_cache), "HF_XET_CACHE": str(hub_cache.with_name("xet"))}
    pipe = subprocess.PIPE
    # The process ends when its input is closed. In a session of its own, Ctrl-C reaches only us.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=env, start_new_session=True
    ) as process:
        assert process.stdout is not None
        reason = process.stdout.read().decode(errors="replace").strip()
        status = process.wait()
    return (reason or f"status {status}") if status else None
