"""From the `data` settings to the data sets of a run, with an account of what was changed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from nemo_like.config import DataConfig
from nemo_like.config.data import Source
from nemo_like.data.cache import digest
from nemo_like.data.chat.example_encoder import ExampleEncoder
from nemo_like.data.chat.row_encoder import RowEncoder
from nemo_like.data.readers.files import find_files, is_folder_of_files, short_list
from nemo_like.data.store.dataset import Dataset, TokenisedSource
from nemo_like.data.store.mixture import Split, combine
from nemo_like.data.store.tokenise import tokenise
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource


@dataclass(frozen=True)
class Corpus:
    train: Dataset
    validation: Dataset | None
    notes: list[str]  # Lines for the user: what was truncated or dropped, and why.
    stop_ids: list[int]
    chat_template: str | dict[str, str] | None  # To export; None keeps the model's own.
    # Each named source's rows within `validation`; empty for one source.
    validation_parts: dict[str, range] = field(default_factory=dict)
    end_of_turn: int | None = None  # The token with which the chat template ends a reply.
    # The ids of the special tokens and stop tokens that are targets in `train`, in order.
    special_targets: list[int] = field(default_factory=list)
    train_files: list[Path] = field(default_factory=list)
    train_files_digest: str = ""  # Of their content in order, whatever their names.


@dataclass
class _SourceFiles:
    key: str  # train or validation.
    entry: Source
    files: list[Path]


def prepare_corpus(
    config: DataConfig,
    source: ModelSource,
    cache_dir: Path,
    *,
    max_length: int,
    prompts: bool,
    trains: bool = True,
    hub_cache: Path | None = None,
) -> Corpus:
    """Tokenise the data or find it in the cache. `max_length` bounds a sample, or a prompt.

    Without `trains`, only the rows to score are read, and both data sets hold each of them once.
    `hub_cache` takes downloads in place of the user's Hugging Face cache.
    """
    if prompts and config.split_turns:
        raise UserError("data.split_turns is for SFT. In GRPO, give each prompt a row of its own.")
    encoder, notes = ExampleEncoder(source, config), list[str]()
    recipe = partial(RowEncoder, config, encoder, max_length=max_length, prompts=prompts)
    only_scores = not (trains or config.validation_fraction)
    keys = ["train", "validation"]
    if only_scores:
        keys = ["validation" if config.validation else "train"]
    validation: Dataset | None
    try:
        found = _find(config, keys, cache_dir, hub_cache, notes)
        stores, train_digest = _tokenise_each(found, recipe, cache_dir, notes)
        if only_scores:
            train = validation = combine(cache_dir, list(stores[keys[0]].values()))
        else:
            train, validation = _combine(config, stores, cache_dir)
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
    if validation is not None and config.validation_fraction:
        notes.append(f"data.train: {len(validation):,} rows are held out for validation.")
    # A run without chats leaves a base model's template and end token as they are.
    uses_template = bool(config.template or config.template_args or config.system_prompt)
    if prompts:
        uses_template |= any(map(_holds_chat_prompts, stores[keys[0]].values()))
    else:
        uses_template |= encoder.end_of_turn in train.special_targets
    return Corpus(
        train=train,
        validation=validation,
        notes=notes,
        stop_ids=encoder.stop_ids,
        chat_template=encoder.chat_template if uses_template else None,
        validation_parts=_rows_by_source(validation, names["validation"]),
        end_of_turn=encoder.end_of_turn if uses_template else None,
        special_targets=train.special_targets,
        train_files=[path for item in found if item.key == "train" for path in item.files],
        train_files_digest=train_digest,
    )


def _find(
    config: DataConfig, keys: list[str], cache_dir: Path, hub_cache: Path | None, notes: list[str]
) -> list[_SourceFiles]:
    """All at once, so that a mistyped path does not wait for other sources to be tokenised."""
    found = []
    for key in keys:
        for entry in config.sources(key):
            files = find_files(
                f"data.{key}", entry, cache_dir, hub_cache, partial(_note, notes, key)
            )
            found.append(_SourceFiles(key, entry, files))
    _keep_validation_apart(found, notes)
    return found


def _keep_validation_apart(found: list[_SourceFiles], notes: list[str]) -> None:
    """A folder or a glob can take in the validation files without the user's noticing."""
    scored: dict[Path, Source] = {}
    for item in found:
        if item.key == "validation":
            scored |= {path.resolve(): item.entry for path in item.files}
    for item in found:
        if item.key != "train":
            continue
        shared = [path for path in item.files if path.resolve() in scored]
        if 0 < len(shared) < len(item.files):
            item.files = [path for path in item.files if path.resolve() not in scored]
            names = short_list([path.name for path in shared])
            _note(notes, "train", f"in data.validation, so not trained on: {names}")
        elif shared:
            entry = scored[shared[0].resolve()]
            if is_folder_of_files(Path(entry.path).expanduser()) and not entry.split:
                raise UserError(
                    f"data.validation={entry.path} gives the files that data.train takes. Add a "
                    "file such as validation.jsonl, or set data.validation_fraction instead."
                )


def _tokenise_each(
    found: list[_SourceFiles], recipe: partial[RowEncoder], cache_dir: Path, notes: list[str]
) -> tuple[dict[str, dict[str, TokenisedSource]], str]:
    """A store for each source, by key and name, and the digest of the training files."""
    stores: dict[str, dict[str, TokenisedSource]] = {}
    train_digests = []
    for item in found:
        own_recipe, note = recipe(item.entry.columns), partial(_note, notes, item.key)
        store, digests = tokenise(f"data.{item.key}", item.files, own_recipe, cache_dir, note)
        stores.setdefault(item.key, {})[item.entry.name] = store
        if item.key == "train":
            train_digests += digests
    return stores, digest(train_digests)


def _note(notes: list[str], key: str, text: str) -> None:
    notes.append(f"data.{key}: {text}.")


def _combine(
    config: DataConfig, stores: dict[str, dict[str, TokenisedSource]], cache_dir: Path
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


def _rows_by_source(validation: Dataset | None, names: list[str]) -> dict[str, range]:
    if validation is None or len(names) == 1:
        return {}
    ends = list(accumulate(np.bincount(validation.index["source"]).tolist()))
    return dict(zip(names, map(range, [0, *ends], ends), strict=True))


def _holds_chat_prompts(store: TokenisedSource) -> bool:
    return isinstance(Dataset(store.folder).prompt(0).content, list)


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
