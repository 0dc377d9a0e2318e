"""`verify.shrink=true`: the same layout, on a small random model of the same kind and random rows.

Rank 0 holds a whole plain model and its optimizer, which a large model does not allow.
"""

import json
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_like.config import Config
from nemo_like.config.data import DataConfig
from nemo_like.config.dotted import with_settings
from nemo_like.config.parallel import ParallelConfig
from nemo_like.models.shrink import VOCAB, write_shrunk
from nemo_like.models.structure import TransformersArchitecture
from nemo_like.models.teacher import check_layouts
from nemo_like.sample import IGNORE
from nemo_like.training.inputs import load_source, load_teacher

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 8


def shrink(config: Config, folder: Path) -> Config:
    """Write the model and the rows to `folder`, and return the config that uses them."""
    parallel = config.parallel
    source = load_source(config.model, config.cache_dir, weights=False)
    teacher = load_teacher(config, source)
    check_layouts(parallel, source.architecture, teacher.architecture if teacher else None)
    most_layers = parallel.pp * parallel.vpp + 1
    write_shrunk(source, min(source.architecture.layers, most_layers), parallel.tp, folder)
    if teacher is not None:  # Another seed keeps it from being the student.
        layers = min(teacher.architecture.layers, most_layers)
        write_shrunk(teacher, layers, parallel.tp, folder / "teacher", seed=1)
        keys = {"algorithm.teacher": str(folder / "teacher")}
        config = with_settings(config, keys | {"algorithm.teacher_revision": None})

    batch_size = min(config.trainer.batch_size, _MAX_BATCH_SIZE)
    longest = max(48, 2 * parallel.pad_multiple)
    max_length = longest + config.algorithm.needs.new_tokens
    rows_file = folder / "rows.jsonl"
    are_pairs = config.algorithm.needs.rows == "pairs"
    _write_random_rows(rows_file, batch_size * config.verify.steps, longest, config.seed, are_pairs)

    lora = config.lora
    if lora.rank and lora.tokens != []:
        lora = replace(lora, tokens=[1, VOCAB - 1])  # On the first TP rank and on the last.
    dp = _small_dp(parallel)
    # The small model of a text model within another might be one that megatron's layers take.
    uses_transformers = isinstance(source.architecture, TransformersArchitecture)
    implementation = "transformers" if uses_transformers else "megatron"
    model = replace(config.model, name=str(folder), revision=None, implementation=implementation)
    model = replace(model, add_tokens=[])  # The small model has no tokenizer.
    # It has more layers than we asked for if it needs them to show each kind.
    layers = load_source(model, config.cache_dir, weights=False).architecture.layers
    logger.info("Shrunk to %d layers and dp=%d, with random weights and rows.", layers, dp)
    return replace(
        config,
        cache_dir=str(folder / "cache"),
        model=model,
        parallel=replace(parallel, dp=dp, stage_layers=None),
        packing=replace(config.packing, max_tokens=None),
        data=DataConfig(train=str(rows_file), max_length=max_length),
        trainer=replace(config.trainer, batch_size=batch_size),
        lora=lora,
    )


def _small_dp(parallel: ParallelConfig) -> int:
    """At most 2, unless expert parallelism needs more."""
    needed = parallel.ep // math.gcd(parallel.ep, parallel.tp * parallel.cp)
    if needed > 1:
        return needed
    return min(parallel.dp or 1, 2)


def _write_random_rows(path: Path, count: int, longest: int, seed: int, are_pairs: bool) -> None:
    """The second half of each row is trained."""
    rng = np.random.default_rng(seed)
    with path.open("w") as file:
        for length in rng.integers(4, longest, count):
            ids = rng.integers(1, VOCAB, length).tolist()
            prompt, reply = ids[: length // 2], ids[length // 2 :]
            row = {"input_ids": ids, "labels": [IGNORE] * len(prompt) + reply}
            if are_pairs:
                other = rng.integers(1, VOCAB, len(reply) - 1).tolist()
                row = {"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": other}
            print(json.dumps(row), file=file)
