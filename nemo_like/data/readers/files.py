"""From one entry of `data.train` or `data.validation` to the files that hold its rows.

An entry is a file, a glob, a folder or a hub name. A folder can hold more than the user means, such
as a test split or a run's outputs, so the files that are read and those left out are reported.
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nemo_like.config.data import Source
from nemo_like.data.readers.formats import SUFFIXES, format_suffix
from nemo_like.data.readers.hub import download
from nemo_like.data.readers.rows import Note
from nemo_like.data.readers.splits import UNNAMED, choose_split, splits_of
from nemo_like.errors import UserError

_RUN_FILES = ("metrics.jsonl", "plan.json", "preview.jsonl")  # Any of them marks a run directory.
_WHAT_TO_GIVE = "Give a file, a glob, a folder or a hub name such as org/name."
_MOST_LISTED = 8


def find_files(
    key: str, source: Source, cache_dir: Path, hub_cache: Path | None, note: Note
) -> list[Path]:
    """`key` is `data.train` or `data.validation`. It chooses the split, and is in messages."""
    label = f"{key}={source.path}"
    path = Path(source.path).expanduser()
    if _is_hub_name(source.path):
        return _saved_split(key, source, download(key, source, cache_dir, hub_cache), note)
    if source.revision:
        raise UserError(f"{label} is not a hub name, so it has no revision.")
    if is_folder_of_files(path):
        return _folder_files(key, source, path, cache_dir, note)
    if source.subset:
        raise UserError(f"{label} is not a hub name or a folder of files, so it has no subset.")
    if (path / "dataset_dict.json").is_file():
        return _saved_split(key, source, path, note)
    if _is_saved(path):
        if source.split:
            raise UserError(f"{label} has no splits. Remove `split`.")
        return _saved_files(path)
    return _named_files(key, source, path, cache_dir, note)


def is_folder_of_files(path: Path) -> bool:
    """Any folder but those that `save_to_disk` writes."""
    return path.is_dir() and not _is_saved(path) and not (path / "dataset_dict.json").is_file()


def short_list(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f" and {len(names) - _MOST_LISTED:,} more"
    return text


def _is_hub_name(name: str) -> bool:
    """A mistyped path should get a message about files, and not wait for the network."""
    return bool(
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        and format_suffix(Path(name)) not in (*SUFFIXES, ".txt")
        and not Path(name).parent.exists()
    )


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote one split into this folder."""
    return os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")


def _saved_split(key: str, source: Source, folder: Path, note: Note) -> list[Path]:
    split = choose_split(key, source, _read_list(folder / "dataset_dict.json", "splits"))
    note(f"reading the split `{split}` of {source.path}")
    return _saved_files(folder / split)


def _saved_files(folder: Path) -> list[Path]:
    return [folder / item["filename"] for item in _read_list(folder / "state.json", "_data_files")]


def _read_list(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (ValueError, KeyError):
        raise UserError(f"{path} is damaged. Save the data set again.") from None


def _named_files(key: str, source: Source, path: Path, cache_dir: Path, note: Note) -> list[Path]:
    """A file or a glob is the user's own choice of files, so all are read unless `split` is set."""
    if path.is_file():  # Before globbing, because a real name may hold brackets.
        entries = [path]
    else:
        entries = sorted(map(Path, glob.glob(str(path), recursive=True)))
        entries = [entry for entry in entries if not entry.is_dir()]
    files = [entry for entry in entries if entry.is_file()]
    if not files:
        raise UserError(f"{key}={source.path}: no file matches {path.absolute()}. {_WHAT_TO_GIVE}")
    folder = Path(os.path.commonpath([entry.parent for entry in entries]))
    if source.split:
        files = _files_of_split(key, source, folder, files, "", cache_dir, note)
    _note_files(folder, entries, files, note)
    return files


def _folder_files(
    key: str, source: Source, folder: Path, cache_dir: Path, note: Note
) -> list[Path]:
    entries = list(_walk(folder, {cache_dir.resolve()}))
    files = list(filter(_is_data_file, entries))
    if not files:
        raise UserError(
            f"{key}={source.path}: the folder {folder.absolute()} holds no file ending in "
            f"{', '.join(SUFFIXES)}. {_WHAT_TO_GIVE}"
        )
    readme = folder / "README.md"
    card = ""
    if readme.is_file():
        card = readme.read_text("utf-8-sig", "replace")
    files = _files_of_split(key, source, folder, files, card, cache_dir, note)
    _note_files(folder, [entry for entry in entries if entry != readme], files, note)
    return files


def _is_data_file(path: Path) -> bool:
    return format_suffix(path) in SUFFIXES and path.is_file()


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """All that is not hidden, in name order. A link to a folder is followed, but not twice."""
    visited.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if not _may_hold_data(entry) or entry.resolve() in visited:
            yield entry
        elif _is_saved(entry):
            yield from _saved_files(entry)
        else:
            yield from _walk(entry, visited)


def _may_hold_data(path: Path) -> bool:
    """With data.train=. the runs' own outputs lie inside the folder."""
    if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
        return False
    return not any((path / name).exists() for name in _RUN_FILES)


def _files_of_split(
    key: str,
    source: Source,
    folder: Path,
    files: list[Path],
    card: str,
    cache_dir: Path,
    note: Note,
) -> list[Path]:
    label = f"{key}={source.path}"
    names = [str(path.relative_to(folder)) for path in files]
    splits = splits_of(label, names, card, source.subset, cache_dir)
    if not splits:
        raise UserError(f"{label} holds only {short_list(names)}. Name the files to read.")
    if UNNAMED in splits and source.split in (None, "train"):
        return [folder / name for name in splits[UNNAMED]]
    if key == "data.validation" and not source.split:
        splits = _without_training_files(splits)
    split = choose_split(key, source, splits)
    if split == "train":
        _refuse_identical_splits(label, splits)
    note(f"reading the split `{split}` of {source.path}")
    return [folder / name for name in splits[split]]


def _without_training_files(splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """A name such as web_dev_train.jsonl puts a file into two splits. It counts for training."""
    training = set(splits.get("train", []))
    result = {}
    for split, names in splits.items():
        if split != "train":
            names = [name for name in names if name not in training]
        if names:
            result[split] = names
    return result


def _refuse_identical_splits(label: str, splits: dict[str, list[str]]) -> None:
    training = set(splits["train"])
    for other in ("validation", "test"):
        if len(training) > 1 and training == set(splits.get(other, [])):
            raise UserError(
                f"{label}: the splits `train` and `{other}` have the same files, "
                f"{short_list(splits[other])}. Give the folder that holds them, or name the files."
            )


def _note_files(folder: Path, entries: list[Path], files: list[Path], note: Note) -> None:
    def names(paths: list[Path]) -> str:
        return short_list([str(path.relative_to(folder)) for path in paths])

    if len(entries) > 1:
        note(f"reading {names(files)}")
    in_other_splits = []
    not_data = []
    for path in sorted(set(entries) - set(files)):
        if _is_data_file(path):
            in_other_splits.append(path)
        else:
            not_data.append(path)
    if in_other_splits:
        note(f"not in this split, so not read: {names(in_other_splits)}")
    if not_data:
        note(f"not data files, so not read: {names(not_data)}")
