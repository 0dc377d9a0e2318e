"""Showing rows as they will be trained: the work of task=preview.

A wrong template or mask raises no error, and only makes a worse model. So a few rows are decoded
from the very tokens that training will read, with their targets marked.
"""

import json
from collections.abc import Callable
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from nemo_like.data.corpus import Corpus
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import UserError
from nemo_like.runtime.console import printable
from nemo_like.sample import IGNORE, RowKind, Sample
from nemo_like.storage import replace_text

_FILE = "preview.jsonl"
_SAMPLES_SAVED = 100
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_ENDS_SHOWN = 400  # Characters at each end of a long stretch.


def preview(corpus: Corpus, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    train, kind = corpus.train, corpus.rows
    are_prompts = kind == "prompts"
    every_record = chain.from_iterable(_records(train, row, kind) for row in range(len(train)))
    saved = list(islice(every_record, _SAMPLES_SAVED))
    _save(saved, folder)

    console = Console(markup=False, highlight=False, emoji=False)
    decode = tokenizer.decode if tokenizer else str
    legend = "the model continues from its end" if are_prompts else "[[trained tokens]]"
    for row, remark in _rows_to_show(train).items():
        for record in _records(train, row, kind):
            side = f", {record['side']}" if "side" in record else ""
            tokens = len(record["input_ids"])
            console.rule(f"Row {row + 1}{remark}{side}: {tokens:,} tokens; {legend}")
            text = _highlighted(record, decode)
            text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
            console.print(text, soft_wrap=True)
    console.print(_statistics(corpus))
    console.print(f"The first {len(saved)} are in {folder / _FILE}.", soft_wrap=True)


def _records(dataset: Dataset, row: int, kind: RowKind) -> list[dict[str, Any]]:
    if kind == "prompts":
        prompt = dataset.prompt(row)
        ids = prompt.input_ids.tolist()
        return [{"input_ids": ids, "labels": [IGNORE] * len(ids), "columns": prompt.columns}]
    if kind == "pairs":
        pair = dataset.pair(row)
        return [
            _record(pair.chosen) | {"side": "chosen"},
            _record(pair.rejected) | {"side": "rejected"},
        ]
    return [_record(dataset.sample(row))]


def _record(sample: Sample) -> dict[str, Any]:
    return {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}


def _save(records: list[dict[str, Any]], folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / _FILE, "".join(json.dumps(record) + "\n" for record in records))
    except OSError as error:
        raise UserError(f"run_dir={folder} cannot be written ({error}). Choose another.") from None


def _rows_to_show(dataset: Dataset) -> dict[int, str]:
    """The first two, the first of each source, and the longest, each with a remark on it."""
    _, first_of_each_source = np.unique(dataset.index["source"], return_index=True)
    rows = {*range(min(2, len(dataset))), *first_of_each_source.tolist()}
    remarks = dict.fromkeys(sorted(rows), "")
    remarks[int(dataset.lengths.argmax())] = ", the longest"
    return remarks


def _highlighted(record: dict[str, Any], decode: Callable[[list[int]], Any]) -> Text:
    is_target = [label != IGNORE for label in record["labels"]]
    is_target[0] = False  # Nothing predicts the first token.
    marked_tokens = zip(is_target, record["input_ids"], strict=True)
    text = Text()
    for is_trained, stretch in groupby(marked_tokens, itemgetter(0)):
        piece = _shortened(decode([token for _, token in stretch]))
        if is_trained:
            text.append(f"[[{piece}]]", "bold green")  # The brackets are for logs without colour.
        else:
            text.append(piece, "dim")
    if "columns" in record:
        text.append(f"\nRewards also get: {_shortened(repr(record['columns']))}")
    return text


def _shortened(text: str) -> str:
    hidden = len(text) - 2 * _ENDS_SHOWN
    if hidden > _ENDS_SHOWN:
        text = f"{text[:_ENDS_SHOWN]} ... ({hidden:,} characters) ... {text[-_ENDS_SHOWN:]}"
    return printable(text)


def _statistics(corpus: Corpus) -> Table:
    """A pair's length is its longer side's, and its tokens count the shared start once."""
    has_targets = corpus.rows == "samples"
    table = Table("", "rows", "tokens", *_PERCENTILES, box=None, padding=(0, 1, 0, 0))
    if has_targets:
        table.add_column("trained")
    for name, data in (("train", corpus.train), ("validation", corpus.validation)):
        if data is None:
            continue
        tokens = data.index["computed"].sum()
        lengths = np.percentile(data.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        cells = [f"{int(count):,}" for count in (len(data), tokens, *lengths)]
        if has_targets:
            cells.append(f"{data.target_counts.sum() / tokens:.1%}")
        table.add_row(name, *cells)
    return table
