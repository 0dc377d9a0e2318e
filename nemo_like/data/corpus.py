"""From the `data` settings to a run's training and validation sets.

This is the package's entry point. It finds every source's files, has each source tokenised, and
combines them. What was changed or left out on the way is collected as notes for the user.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from nemo_like.config.data import DataConfig, Source
from nemo_like.data.cache import digest
from nemo_like.data.chat.example_encoder import ExampleEncoder
from nemo_like.data.chat.row_encoder import RowEncoder
from nemo_like.data.chat.tools import Tool
from nemo_like.data.readers.files import find_files, is_folder_of_files, short_list
from nemo_like.data.store.dataset import Dataset, TokenisedSource
from nemo_like.data.store.mixture import HoldOut, combine
from nemo_like.data.store.tokenise import tokenise
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.sample import RowKind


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
    train_files_digest: str = ""  # A hash of their content in order, whatever their names.
    tools: list[Tool] | None = None  # The schemas that every prompt lists, in episodes.
    rows: RowKind = "samples"


@dataclass
class _SourceFiles:
    """One entry of data.train or data.validation, with the files that it gives."""

    key: str  # train or validation.
    entry: Source
    files: list[Path]


# The tokenised sources by their key, which is train or validation, and then by their name.
_Sources = dict[str, dict[str, TokenisedSource]]


def prepare_corpus(
    config: DataConfig,
    source: ModelSource,
    cache_dir: Path,
    *,
    max_length: int,
    rows: RowKind,
    trains: bool = True,
    hub_cache: Path | None = None,
    tools: list[Tool] | None = None,
) -> Corpus:
    """Tokenise the data or find it in the cache. `max_length` bounds a sample, or a prompt.

    `rows` says what each row becomes.
    Without `trains`, only the rows to score are read, and both data sets hold each of them once.
    `hub_cache` takes downloads in place of the user's Hugging Face cache.
    `tools` are the schemas that every prompt lists, if completions are episodes.
    """
    prompts = rows == "prompts"
    if rows != "samples" and config.split_turns:
        raise UserError(
            "data.split_turns is for an algorithm that trains on the rows as they are, such as "
            f"SFT. This one takes {rows}, so give each prompt a row of its own."
        )
    encoder = ExampleEncoder(source, config)
    row_encoder = partial(
        RowEncoder, config, encoder, max_length=max_length, rows=rows, tools=tools
    )
    notes: list[str] = []
    only_scores = not (trains or config.validation_fraction)
    keys = ["train", "validation"]
    if only_scores:
        keys = ["validation" if config.validation else "train"]
    validation: Dataset | None
    try:
        source_files = _find_all_files(config, keys, cache_dir, hub_cache, notes)
        sources, train_digest = _tokenise_each(source_files, row_encoder, cache_dir, notes)
        first_sources = list(sources[keys[0]].values())
        if only_scores:
            train = validation = combine(cache_dir, first_sources)
        else:
            train, validation = _combine(config, sources, cache_dir)
    except OSError as error:
        raise UserError(
            f"Cannot prepare the data: {error}. The data files must be readable, and "
            f"cache_dir={cache_dir} writable and not full. Its data/ folder is safe to delete."
        ) from None

    train_names = list(sources.get("train", {}))
    validation_names = list(sources.get("validation", {})) or train_names
    if not prompts and train_names:
        _require_targets("train", train, train_names)
    if not prompts and validation is not None:
        _require_targets("validation", validation, validation_names)
    if trains and len(train_names) > 1:
        notes += _describe_shares(train, train_names)
    if validation is not None and config.validation_fraction:
        notes.append(f"data.train: {len(validation):,} rows are held out for validation.")

    # A run without chats leaves a base model's template and end token as they are.
    uses_template = bool(config.template or config.template_args or config.system_prompt)
    if prompts:
        uses_template |= any(map(_holds_chat_prompts, first_sources))
    else:
        uses_template |= encoder.end_of_turn in train.special_targets
    return Corpus(
        train=train,
        validation=validation,
        notes=notes,
        stop_ids=encoder.stop_ids,
        chat_template=encoder.chat_template if uses_template else None,
        validation_parts=_rows_by_source(validation, validation_names),
        end_of_turn=encoder.end_of_turn if uses_template else None,
        special_targets=train.special_targets,
        train_files=_train_files(source_files),
        train_files_digest=train_digest,
        tools=tools,
        rows=rows,
    )


def _find_all_files(
    config: DataConfig, keys: list[str], cache_dir: Path, hub_cache: Path | None, notes: list[str]
) -> list[_SourceFiles]:
    """All at once, so that a mistyped path does not wait for other sources to be tokenised."""
    source_files = []
    for key in keys:
        note = partial(_note, notes, key)
        for entry in config.sources(key):
            files = find_files(f"data.{key}", entry, cache_dir, hub_cache, note)
            source_files.append(_SourceFiles(key, entry, files))
    _keep_validation_apart(source_files, notes)
    return source_files


def _keep_validation_apart(source_files: list[_SourceFiles], notes: list[str]) -> None:
    """A training folder or glob can take in the validation files without the user's noticing."""
    validation_entries: dict[Path, Source] = {}
    for source in source_files:
        if source.key == "validation":
            for path in source.files:
                validation_entries[path.resolve()] = source.entry
    for source in source_files:
        if source.key != "train":
            continue
        shared = [path for path in source.files if path.resolve() in validation_entries]
        if 0 < len(shared) < len(source.files):
            source.files = [
                path for path in source.files if path.resolve() not in validation_entries
            ]
            names = short_list([path.name for path in shared])
            _note(notes, "train", f"in data.validation, so not trained on: {names}")
        elif shared:
            # Naming the same files for both keys is a choice. One folder is likely a mistake.
            entry = validation_entries[shared[0].resolve()]
            if is_folder_of_files(Path(entry.path).expanduser()) and not entry.split:
                raise UserError(
                    f"data.validation={entry.path} gives the files that data.train takes. Add a "
                    "file such as validation.jsonl, or set data.validation_fraction instead."
                )


def _train_files(source_files: list[_SourceFiles]) -> list[Path]:
    files = []
    for source in source_files:
        if source.key == "train":
            files += source.files
    return files


def _tokenise_each(
    source_files: list[_SourceFiles],
    row_encoder: partial[RowEncoder],
    cache_dir: Path,
    notes: list[str],
) -> tuple[_Sources, str]:
    """The tokenised sources, and the digest of the training files."""
    sources: _Sources = {}
    train_digests = []
    for source in source_files:
        encoder = row_encoder(source.entry.columns)
        note = partial(_note, notes, source.key)
        tokenised, digests = tokenise(f"data.{source.key}", source.files, encoder, cache_dir, note)
        sources.setdefault(source.key, {})[source.entry.name] = tokenised
        if source.key == "train":
            train_digests += digests
    return sources, digest(train_digests)


def _note(notes: list[str], key: str, text: str) -> None:
    notes.append(f"data.{key}: {text}.")


def _combine(
    config: DataConfig, sources: _Sources, cache_dir: Path
) -> tuple[Dataset, Dataset | None]:
    """The training set, and the validation set if there is one."""
    train = list(sources["train"].values())
    weights = [entry.weight for entry in config.sources("train") if entry.weight]
    training_side = None
    validation = None
    if fraction := config.validation_fraction:
        training_side = HoldOut(fraction, config.seed, take_validation=False)
        validation_side = HoldOut(fraction, config.seed, take_validation=True)
        validation = combine(cache_dir, train, hold_out=validation_side)
    elif "validation" in sources:
        validation = combine(cache_dir, list(sources["validation"].values()))
    return combine(cache_dir, train, weights, training_side, config.seed), validation


def _rows_by_source(validation: Dataset | None, names: list[str]) -> dict[str, range]:
    """Validation sources follow one another, so each has a range of rows."""
    if validation is None or len(names) == 1:
        return {}
    rows = {}
    start = 0
    for name, count in zip(names, np.bincount(validation.index["source"]).tolist(), strict=True):
        rows[name] = range(start, start + count)
        start += count
    return rows


def _holds_chat_prompts(source: TokenisedSource) -> bool:
    return isinstance(Dataset(source.folder).prompt(0).content, list)


def _require_targets(key: str, dataset: Dataset, names: list[str]) -> None:
    targets = np.bincount(dataset.index["source"], dataset.target_counts)
    for name, count in zip(names, targets, strict=True):
        if not count:
            raise UserError(
                f"data.{key}: no row of `{name}` has a target, so there is no loss to compute. "
                "Give rows whose `labels` are not all -100; the first token is never a target."
            )


def _describe_shares(train: Dataset, names: list[str]) -> Iterator[str]:
    for number, name in enumerate(names):
        in_source = train.index["source"] == number
        starts = np.sort(train.index["start"][in_source])  # A repeated row has the same start.
        distinct_rows = 1 + np.count_nonzero(np.diff(starts))
        token_share = train.lengths[in_source].sum() / train.lengths.sum()
        yield (
            f"data.train: `{name}` gives {len(starts):,} rows an epoch "
            f"({in_source.mean():.1%} of the rows, {token_share:.1%} of the tokens), "
            f"each {len(starts) / distinct_rows:.3g} time(s)."
        )
