"""From the `data` settings to the data sets of a run, with an account of what was changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from nemo_like.config import DataConfig
from nemo_like.data.cache import digest
from nemo_like.data.dataset import Dataset, Store
from nemo_like.data.encoder import Encoder
from nemo_like.data.files import find_files
from nemo_like.data.mixture import Split, combine
from nemo_like.data.recipe import Recipe
from nemo_like.data.tokenise import tokenise
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    validation: Dataset | None
    notes: list[str]  # Lines for the user: what was truncated or dropped, and why.
    stop_ids: list[int]
    chat_template: str | dict[str, str] | None  # To export: one, or several by name.
    # Each named source's rows within `validation`; empty for one source.
    validation_parts: dict[str, range] = field(default_factory=dict)
    end_of_turn: int | None = None  # The token with which the chat template ends a reply.
    # The ids of the special tokens and stop tokens that are targets in `train`, in order.
    special_targets: list[int] = field(default_factory=list)
    train_files: list[Path] = field(default_factory=list)
    train_files_digest: str = ""  # Of their content in order, whatever their names.


def prepare_corpus(
    config: DataConfig,
    source: ModelSource,
    cache_dir: Path,
    *,
    max_length: int,
    prompts: bool,
    trains: bool = True,
) -> Corpus:
    """Tokenise the data or find it in the cache. `max_length` bounds a sample, or a prompt.

    Without `trains`, only the rows to score are read, and both data sets hold each of them once.
    """
    if prompts and config.split_turns:
        raise UserError("data.split_turns is for SFT. In GRPO, give each prompt a row of its own.")
    encoder, notes = Encoder(source, config), list[str]()
    recipe = partial(Recipe, config, encoder, max_length=max_length, prompts=prompts)
    special_ids = cache(partial(_special_ids, source, encoder.stop_ids))
    try:
        if trains or config.validation_fraction:
            stores, files = _stores(
                config, ("train", "validation"), recipe, special_ids, cache_dir, notes
            )
            train, validation = _combine(config, stores, cache_dir)
        else:
            key = "validation" if config.validation else "train"
            stores, files = _stores(config, (key,), recipe, special_ids, cache_dir, notes)
            train = validation = combine(cache_dir, list(stores[key].values()))
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. The data files must be readable, and "
            f"cache_dir={cache_dir} writable and not full. Its data/ folder is safe to delete."
        ) from None
    names = {key: list(named) for key, named in stores.items()}
    if "validation" not in names:
        names["validation"] = names["train"]
    for key, dataset in (("train", train), ("validation", validation)):
        if dataset is not None and key in names and not prompts:
            _require_targets(key, dataset, names[key])
    if trains and len(stores["train"]) > 1:
        notes += _shares(train, names["train"])
    parts = {}
    if validation is not None and len(names["validation"]) > 1:
        ends = list(accumulate(np.bincount(validation.index["source"]).tolist()))
        parts = dict(zip(names["validation"], map(range, [0, *ends], ends), strict=True))
    if validation is not None and config.validation_fraction:
        notes.append(f"data.train: {len(validation):,} rows are held out for validation.")
    return Corpus(
        train,
        validation,
        notes,
        encoder.stop_ids,
        encoder.chat_template,
        parts,
        encoder.end_of_turn,
        train.special_targets,
        [path for path, _ in files],
        digest([content for _, content in files]),
    )


def _special_ids(source: ModelSource, stop_ids: list[int]) -> set[int]:
    if (tokenizer := source.tokenizer()) is None:
        return set()
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids) | set(stop_ids)


def _stores(
    config: DataConfig,
    keys: tuple[str, ...],
    recipe: partial[Recipe],
    special_ids: Callable[[], set[int]],
    cache_dir: Path,
    notes: list[str],
) -> tuple[dict[str, dict[str, Store]], list[tuple[Path, str]]]:
    """Each source tokenised on its own, by key and name, so that a new mixture reuses them."""

    def note(key: str, text: str) -> None:
        notes.append(f"data.{key}: {text}.")

    # A mistyped validation path should not wait for the training data to be tokenised.
    found = [
        (key, entry, find_files(f"data.{key}", entry, cache_dir, partial(note, key)))
        for key in keys
        for entry in config.sources(key)
    ]
    stores: dict[str, dict[str, Store]] = {}
    train_files = []
    for key, entry, files in found:
        store, digests = tokenise(
            f"data.{key}", files, recipe(entry.columns), special_ids, cache_dir, partial(note, key)
        )
        if key == "train":
            train_files += zip(files, digests, strict=True)
        stores.setdefault(key, {})[entry.name] = store
    return stores, train_files


def _combine(
    config: DataConfig, stores: dict[str, dict[str, Store]], cache_dir: Path
) -> tuple[Dataset, Dataset | None]:
    train = list(stores["train"].values())
    weights = [entry.weight for entry in config.sources("train") if entry.weight]
    split, validation = None, None
    if fraction := config.validation_fraction:
        split = Split(fraction, config.seed, held_out=False)
        validation = combine(cache_dir, train, split=Split(fraction, config.seed, held_out=True))
    elif "validation" in stores:
        validation = combine(cache_dir, list(stores["validation"].values()))
    return combine(cache_dir, train, weights, split, config.seed), validation


def _require_targets(key: str, dataset: Dataset, names: list[str]) -> None:
    targets = np.bincount(dataset.index["source"], dataset.target_counts)
    for name, count in zip(names, targets, strict=True):
        if not count:
            raise UserError(
                f"data.{key}: no row of `{name}` has a target, so there is no loss to compute. "
                "Give rows whose `labels` are not all -100; the first token is never a target."
            )


def _shares(train: Dataset, names: list[str]) -> Iterator[str]:
    for number, name in enumerate(names):
        own = train.index["source"] == number
        starts, tokens = np.sort(train.index["start"][own]), train.lengths[own].sum()
        passes = len(starts) / (1 + np.count_nonzero(np.diff(starts)))
        yield (
            f"data.train: `{name}` gives {len(starts):,} rows an epoch ({own.mean():.1%} of the "
            f"rows, {tokens / train.lengths.sum():.1%} of the tokens), each {passes:.3g} time(s)."
        )
