"""From a source to the files that hold its rows."""

import glob
import json
import re
from pathlib import Path

from nemo_like.config.data import Source
from nemo_like.data.formats import SUFFIXES, suffix
from nemo_like.data.hub import download
from nemo_like.data.rows import Note
from nemo_like.errors import UserError

_USUAL_SPLITS = {"data.train": ["train"], "data.validation": ["validation", "dev", "test"]}


def find_files(key: str, source: Source, cache_dir: Path, note: Note) -> list[Path]:
    label, path = f"{key}={source.path}", Path(source.path).expanduser()
    if _is_hub_name(source.path):
        path = download(key, source, cache_dir)
    elif source.subset or source.revision:
        raise UserError(f"{label} is not a hub name, so it has no subset or revision.")
    if (path / "dataset_dict.json").is_file():
        splits = _listed(path / "dataset_dict.json", "splits")
        wanted = [source.split] if source.split else _USUAL_SPLITS[key]
        split = next((name for name in wanted if name in splits), None)
        if split is None:
            raise UserError(
                f"{label} has no split named {' or '.join(wanted)}. Choose one of {splits}, "
                f"as in '{key}={{path:{source.path},split:{splits[0]}}}'."
            )
        note(f"reading the split `{split}` of {source.path}")
        path /= split
    elif source.split:
        raise UserError(f"{label} has no splits. Remove `split`, and name the files to read.")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():  # save_to_disk
        return [path / item["filename"] for item in _listed(path / "state.json", "_data_files")]
    if path.is_file():  # Before globbing, because a real name may hold brackets.
        return [path]
    return _search(label, path, note)


def listing(names: list[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8:,} more" * (len(names) > 8)


def _is_hub_name(name: str) -> bool:
    """A mistyped path should get a message about files, and not wait for the network."""
    return bool(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        and suffix(Path(name)) not in (*SUFFIXES, ".txt")
        and not Path(name).parent.exists()
    )


def _listed(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (ValueError, KeyError):
        raise UserError(f"{path} is damaged. Save the data set again.") from None


def _search(label: str, path: Path, note: Note) -> list[Path]:
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        files = [entry for entry in entries if entry.is_file() and suffix(entry) in SUFFIXES]
        problem = f"the folder {path.absolute()} holds no file ending in {', '.join(SUFFIXES)}"
    else:
        entries = sorted(map(Path, glob.glob(str(path), recursive=True)))
        entries = [entry for entry in entries if not entry.is_dir()]
        files = [entry for entry in entries if entry.is_file()]
        problem = f"no file matches {path.absolute()}"
    if not files:
        raise UserError(
            f"{label}: {problem}. Give a file, a glob, a folder or a hub name such as org/name."
        )
    if len(files) > 1:
        note(f"reading {listing([file.name for file in files])}")
    if others := sorted(set(entries) - set(files)):
        note(f"not data files, so not read: {listing([other.name for other in others])}")
    return files
