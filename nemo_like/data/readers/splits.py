"""Which files of a folder form which split, and which split a key takes.

`datasets` decides the names, from a folder's README.md or else from the names of its files. It is
slow to import, so its answer is cached for as long as those stay the same.
"""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nemo_like.config.data import Source
from nemo_like.data.cache import cached
from nemo_like.errors import UserError

UNNAMED = ""  # The one split of files that are not named as splits.

_USUAL_SPLITS = {
    "data.train": ("train", "training"),
    "data.validation": (
        "validation",
        "valid",
        "dev",
        "val",
        "test",
        "testing",
        "eval",
        "evaluation",
    ),
}


def wanted_splits(key: str, source: Source) -> list[str]:
    """The names of the splits that `key` would take, in order of preference."""
    if source.split:
        return [source.split]
    return list(_USUAL_SPLITS[key])


def first_split(wanted: list[str], splits: Collection[str]) -> str | None:
    for name in wanted:
        for split in splits:
            if split.lower() == name.lower():
                return split
    return None


def choose_split(key: str, source: Source, splits: Collection[str]) -> str:
    if (split := first_split(wanted_splits(key, source), splits)) is not None:
        return split
    is_training = key == "data.train"
    usual = "train" if is_training else "validation or test"
    names = [name or "train" for name in splits]
    message = f"{key}={source.path} has no split named {source.split or usual}, only {names}. "
    # Users copy the example, so it must not suggest training on a test split.
    fitting = [name for name in names if ("train" in name.lower()) == is_training]
    if fitting:
        message += f"Choose one, as in '{key}={{path:{source.path},split:{fitting[0]}}}'."
    else:
        message += "Name the files to read, with a glob if there are several."
    if key == "data.validation":
        message += " To hold out some of the training rows, set data.validation_fraction instead."
    raise UserError(message)


def splits_of(
    label: str, names: list[str], card: str, subset: str | None, cache_dir: Path
) -> dict[str, list[str]]:
    """Sort the relative paths `names` into splits. `card` is the text of the README.md."""

    def build(folder: Path) -> None:
        splits = _by_card(label, names, card, subset) or _by_name(names)
        (folder / "splits.json").write_text(json.dumps(splits), encoding="ascii")

    folder = cached(cache_dir, [names, card, subset, version("datasets")], build)
    return json.loads((folder / "splits.json").read_bytes())


def _by_name(names: list[str]) -> dict[str, list[str]]:
    from datasets.data_files import EmptyDatasetError, get_data_patterns

    # In lower case, because `datasets` would take Test.csv for training data.
    with _empty_files([name.lower() for name in names]) as root:
        try:
            patterns = get_data_patterns(root)
        except EmptyDatasetError:
            return {}
        splits = {}
        for split, split_patterns in patterns.items():
            matched = set()
            for pattern in split_patterns:
                matched.update(_matches(root, pattern))
            if split_patterns == ["**"]:
                split = UNNAMED
            splits[str(split)] = [name for name in names if name.lower() in matched]
    return splits


def _by_card(label: str, names: list[str], card: str, subset: str | None) -> dict[str, list[str]]:
    """Empty if the README.md does not list its splits."""
    if (config := _card_config(label, card, subset)) is None:
        return {}
    data_dir = Path(config.get("data_dir") or "")
    inside = []
    for path in map(Path, names):
        if path.is_relative_to(data_dir):
            inside.append(str(path.relative_to(data_dir)))
    if config.get("data_files") is None:
        splits = _by_name(inside)
    else:
        splits = _by_patterns(label, inside, config["data_files"])
    if not splits:
        raise UserError(f"{label}: no data file matches the `configs` in its README.md.")
    for split, split_names in splits.items():
        splits[split] = [str(data_dir / name) for name in split_names]
    return splits


def _by_patterns(label: str, names: list[str], data_files: Any) -> dict[str, list[str]]:
    from datasets.data_files import contains_wildcards, sanitize_patterns

    splits: dict[str, list[str]] = {}
    with _empty_files(names) as root:
        for split, patterns in sanitize_patterns(data_files).items():
            for pattern in patterns:
                if matched := _matches(root, pattern):
                    splits.setdefault(split, []).extend(matched)
                elif not contains_wildcards(pattern):
                    raise UserError(
                        f"{label}: its README.md lists {pattern}, which is missing or not a "
                        "data file. Add it, or name the files to read."
                    )
    return splits


def _card_config(label: str, card: str, subset: str | None) -> dict | None:
    """The subset's entry under `configs`, or None if the card has no such list."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard
    from yaml import YAMLError

    configs = {}
    name = subset
    if card.lstrip().startswith("---") and "configs:" in card:
        try:
            metadata = MetadataConfigs.from_dataset_card_data(DatasetCard(card).data)
            configs = dict(metadata)
            name = subset or metadata.get_default_config_name()
        except (YAMLError, ValueError, TypeError) as error:
            problem = " ".join(str(error).split("Examples of")[0].split())
            raise UserError(f"{label}: cannot read `configs` in its README.md: {problem}") from None
    if subset and not configs:
        raise UserError(f"{label} has no subsets. Remove `subset`, or list them in its README.md.")
    if configs and name not in configs:
        raise UserError(
            f"{label} has the subsets {list(configs)}. Choose one, as in {{path:...,subset:NAME}}."
        )
    return configs.get(name)


@contextmanager
def _empty_files(names: list[str]) -> Iterator[str]:
    """A folder in memory, since `datasets` searches a folder again for each of its patterns."""
    import fsspec

    memory = fsspec.filesystem("memory")
    root = f"memory:///{uuid.uuid4().hex}"
    memory.mkdir(root)
    try:
        for name in names:
            memory.touch(f"{root}/{name}")
        yield root
    finally:
        memory.rm(root, recursive=True)


def _matches(root: str, pattern: str) -> list[str]:
    from datasets.data_files import resolve_pattern

    try:
        # A pattern may be a URL, or chain one with `::`. Neither must reach the network.
        urls = resolve_pattern(f"{root}/{Path(pattern.replace('::', ':'))}", root)
    except FileNotFoundError:
        return []
    return sorted(url.removeprefix(f"{root}/") for url in urls)
