"""`task=preview`: check every row, and show what would be trained, without loading weights."""

import json
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nemo_like.config import Config
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import UserError
from nemo_like.runtime.console import printable
from nemo_like.runtime.run_dir import default_run_dir
from nemo_like.runtime.world import find_world
from nemo_like.sample import IGNORE
from nemo_like.storage import replace_text
from nemo_like.tasks import TaskFolders
from nemo_like.training.inputs import load_corpus, load_source

_ROWS_SAVED = 100
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_ENDS_SHOWN = 400  # Characters at each end of a long stretch.

Record = dict[str, Any]
Decode = Callable[[list[int]], Any]


def run(config: Config) -> TaskFolders | None:
    if (world := find_world()) and world.rank:
        return None
    source = load_source(config.model, config.cache_dir, weights=False)
    corpus, tokenizer = load_corpus(config, source), source.tokenizer()
    train, prompts = corpus.train, config.algorithm.needs.rows == "prompts"
    folder = Path(config.run_dir or default_run_dir()).expanduser()
    records = [_record(train, row, prompts) for row in range(min(len(train), _ROWS_SAVED))]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        replace_text(folder / "preview.jsonl", "".join(json.dumps(r) + "\n" for r in records))
    except OSError as error:
        raise UserError(f"run_dir={folder} cannot be written ({error}). Choose another.") from None

    console = Console(markup=False, highlight=False, emoji=False)
    # Brackets as well as colour, for logs.
    legend = "the model continues from its end" if prompts else "[[trained tokens]]"
    for row, title in _rows_to_show(train).items():
        console.rule(f"Row {row + 1}{title}: {train.lengths[row]:,} tokens; {legend}")
        text = _highlighted(_record(train, row, prompts), tokenizer.decode if tokenizer else str)
        text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(text, soft_wrap=True)
    console.print(_statistics({"train": train, "validation": corpus.validation}, prompts))
    console.print(f"The first {len(records)} are in {folder / 'preview.jsonl'}.", soft_wrap=True)
    return TaskFolders(folder.absolute())


def _record(dataset: Dataset, row: int, prompts: bool) -> Record:
    if prompts:
        prompt = dataset.prompt(row)
        ids = prompt.input_ids.tolist()
        return {"input_ids": ids, "labels": [IGNORE] * len(ids), "columns": prompt.columns}
    sample = dataset.sample(row)
    return {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}


def _rows_to_show(dataset: Dataset) -> dict[int, str]:
    """The first two, the first of each source, and the longest."""
    firsts = np.unique(dataset.index["source"], return_index=True)[1].tolist()
    rows = dict.fromkeys(sorted({*range(min(2, len(dataset))), *firsts}), "")
    return rows | {int(dataset.lengths.argmax()): ", the longest"}


def _highlighted(record: Record, decode: Decode) -> Text:
    trained = [False, *(label != IGNORE for label in record["labels"][1:])]  # Nothing predicts 0.
    text = Text()
    for is_target, run in groupby(zip(trained, record["input_ids"], strict=True), lambda p: p[0]):
        piece = _shortened(decode([token for _, token in run]))
        text.append(*(f"[[{piece}]]", "bold green") if is_target else (piece, "dim"))
    if "columns" in record:
        text.append(f"\nRewards also get: {_shortened(repr(record['columns']))}")
    return text


def _shortened(text: str) -> str:
    if (hidden := len(text) - 2 * _ENDS_SHOWN) > _ENDS_SHOWN:
        text = f"{text[:_ENDS_SHOWN]} ... ({hidden:,} characters) ... {text[-_ENDS_SHOWN:]}"
    return printable(text)


def _statistics(datasets: dict[str, Dataset | None], prompts: bool) -> Table:
    titles = ["", "rows", "tokens", *_PERCENTILES, *["trained"] * (not prompts)]
    table = Table(*titles, box=None, padding=(0, 1, 0, 0))
    for name, data in datasets.items():
        if data is not None:
            lengths = np.percentile(data.lengths, [*_PERCENTILES.values()], method="inverted_cdf")
            counts = [f"{int(count):,}" for count in (len(data), data.lengths.sum(), *lengths)]
            share = f"{data.target_counts.sum() / data.lengths.sum():.1%}"
            table.add_row(name, *counts, *[share] * (not prompts))
    return table
