"""How preparing data grows with the rows: first start, cached start, and a rank's own memory.

Each measurement is a fresh process. Times leave out the imports, which do not depend on the data.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from nemo_like.config.data import DataConfig
from nemo_like.config.model import ModelConfig
from nemo_like.data.corpus import prepare_corpus
from nemo_like.data.store.order import BatchOrder
from nemo_like.models.source import open_model


def write_rows(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            a, b = rng.randrange(10**6), rng.randrange(10**6)
            file.write(json.dumps({"question": f"{a} + {b}?", "answer": str(a + b)}) + "\n")


def own_bytes() -> int:
    """Resident memory less the pages of files, which ranks share."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def start(model: str, path: Path) -> tuple[float, int]:
    """The seconds until the first batch is read, and the memory held by then."""
    cache = path.parent / "cache"
    source = open_model(ModelConfig(model), cache, weights=False)
    began = time.perf_counter()
    train = prepare_corpus(
        DataConfig(str(path)), source, cache, max_length=2048, rows="samples"
    ).train
    order = BatchOrder(len(train), 16, shuffle=True, seed=0)
    for row in order.batch(0):
        train.sample(row)
    return time.perf_counter() - began, own_bytes()


def in_new_process(model: str, path: Path) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(start, model, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100, 100_000, 1_000_000])
    parser.add_argument("--model", default="tiny")
    arguments = parser.parse_args()
    print("| Rows | First start | Per row | Cached start | Own memory | Per added row |")
    with tempfile.TemporaryDirectory() as folder:
        open_model(ModelConfig(arguments.model), Path(folder, "cache"), weights=False).tokenizer()
        smallest = None
        for rows in arguments.rows:
            write_rows(path := Path(folder, f"{rows}.jsonl"), rows)
            first, _ = in_new_process(arguments.model, path)
            cached, memory = in_new_process(arguments.model, path)
            smallest = smallest or (rows, memory)
            growth = (memory - smallest[1]) / max(1, rows - smallest[0])
            print(
                f"| {rows:,} | {first:.2f} s | {first / rows * 1e6:.0f} µs | {cached:.2f} s "
                f"| {memory / 1e6:.0f} MB | {growth:.1f} bytes |",
                flush=True,
            )


if __name__ == "__main__":
    main()
