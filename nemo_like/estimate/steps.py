"""The sample lengths of the steps that `task=plan` looks at."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.config import Config
from nemo_like.data.store.order import BatchOrder, Lookahead
from nemo_like.errors import UserError
from nemo_like.estimate.sizing import Demand
from nemo_like.models.source import ModelSource
from nemo_like.planning.workload import BatchLengths
from nemo_like.training.job import load_corpus


@dataclass(frozen=True)
class Steps:
    planned: list[BatchLengths]
    heaviest: BatchLengths  # It holds the longest row, even if no planned step does.
    in_run: int
    demand: Demand
    target_share: float


def load_steps(config: Config, source: ModelSource) -> Steps:
    """As training would draw them. In GRPO, every completion is taken to be as long as allowed."""
    new_tokens, trainer = config.new_tokens, config.trainer
    validation: NDArray | tuple[()] = ()
    if config.plan.lengths is None:
        corpus = load_corpus(config, source)
        lengths, targets = corpus.train.lengths, corpus.train.target_counts
        validation = corpus.validation.lengths if corpus.validation else ()
        longest = int(max(lengths.max(), np.max(validation, initial=0)))
    else:
        lengths, targets = _read_lengths(config.plan.lengths)
        longest = int(lengths.max())
        if longest + new_tokens > (config.data.max_length or longest + new_tokens):
            raise UserError(
                f"plan.lengths={config.plan.lengths} makes a sample of {longest + new_tokens} "
                f"tokens, beyond data.max_length={config.data.max_length}. Give the lengths as "
                "they will be trained, or set data.max_length=null."
            )
    copies, demand = 1, Demand.of(config, lengths, longest, validation)
    if isinstance(config.algorithm, GrpoConfig):
        lengths, targets = lengths + new_tokens, np.full_like(lengths, new_tokens)
        copies = config.algorithm.group_size
    order = BatchOrder(len(lengths), trainer.batch_size, config.data.shuffle, config.seed)
    batches = Lookahead(order, lengths, config.partition.lookahead)
    in_run = trainer.max_steps or order.steps_for(trainer.epochs)
    drawn, position = [], 0
    pending: list[int] = []
    for _ in range(min(in_run, config.plan.steps)):
        rows, pending = batches.batch(position, pending)
        position += len(rows)
        drawn.append(np.array(rows))
    heaviest = max(drawn, key=lambda rows: (lengths[rows].max(), lengths[rows].sum())).copy()
    if len(drawn) < in_run:
        heaviest[lengths[heaviest].argmax()] = lengths.argmax()

    def as_step(rows: NDArray) -> BatchLengths:
        samples = np.repeat(rows, copies)
        return BatchLengths(lengths[samples].tolist(), targets[samples].tolist())

    share = float(targets.sum() / lengths.sum())
    return Steps(list(map(as_step, drawn)), as_step(heaviest), in_run, demand, share)


def _read_lengths(name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(
            f"plan.lengths={name} cannot be read ({error.strerror}). Give a text file with one "
            "sample length a line."
        ) from None
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.split()):
            continue
        values = [int(word) for word in words if word.isdecimal() and len(word) < 10]
        if len(words) == len(values) == 1:
            values.append(values[0] - 1)  # Nothing predicts the first token.
        elif len(words) != len(values):
            values = []
        if len(values) != 2 or not 0 <= values[1] <= values[0] or not values[0]:
            raise UserError(
                f"plan.lengths: {name}, line {number}, is {line[:40]!r}. Write a positive whole "
                "length, and optionally after it how many of those tokens are trained."
            )
        rows.append(values)
    if not rows:
        raise UserError(f"plan.lengths={name} is empty. Write one sample length a line.")
    table = np.array(rows, np.int64)
    return table[:, 0], table[:, 1]
