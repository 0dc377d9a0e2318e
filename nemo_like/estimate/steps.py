"""The sample lengths of the steps that task=plan looks at.

The rows are drawn as training would draw them, so the plan is the one that the run will follow.
Sampled completions are not known in advance. Each is taken to be as long as it may be, except in
the estimates of time, for which the user can say what to expect.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_like.config import Config
from nemo_like.config.algorithm import SamplingNeeds
from nemo_like.data.store.dataset import Dataset
from nemo_like.data.store.order import BatchOrder, Lookahead
from nemo_like.errors import UserError
from nemo_like.planning.workload import BatchLengths

_MOST_DIGITS = 9
_BISECTIONS = 40


class PairLengths(NamedTuple):
    """A value for each sample. Each chosen one is followed by its rejected one."""

    lengths: list[int]
    targets: list[int]
    prefixes: list[int]  # The tokens that it shares with the other.


DrawnStep = BatchLengths | PairLengths


@dataclass(frozen=True)
class StepLengths:
    first_steps: list[DrawnStep]  # As many as plan.steps asks for.
    heaviest: DrawnStep  # It holds the longest row, even if none of the first steps does.
    steps_in_run: int
    steps_in_epoch: int

    @cached_property
    def typical(self) -> DrawnStep:
        """That of the first steps whose number of tokens is nearest to their mean."""
        mean = fmean(sum(step.lengths) for step in self.first_steps)
        return min(self.first_steps, key=lambda step: abs(sum(step.lengths) - mean))


def draw_steps(
    config: Config, lengths: NDArray, target_counts: NDArray, dataset: Dataset | None = None
) -> StepLengths:
    """From each training row's length and number of targets, and the rows if there are any."""
    trainer = config.trainer
    order = BatchOrder(len(lengths), trainer.batch_size, config.data.shuffle, config.seed)
    batches = Lookahead(order, lengths, config.partition.lookahead)
    steps_in_run = trainer.max_steps or order.steps_for(trainer.epochs)
    rows_by_step = []
    position = 0
    pending: list[int] = []
    for _ in range(min(steps_in_run, config.plan.steps)):
        rows, pending = batches.batch(position, pending)
        position += len(rows)
        rows_by_step.append(np.array(rows))

    needs = config.algorithm.needs

    def weight(rows: NDArray) -> tuple[int, int]:
        return lengths[rows].max(), sum(map(needs.longest_sample, lengths[rows]))

    heaviest = max(rows_by_step, key=weight).copy()
    if len(rows_by_step) < steps_in_run:  # A later step may have the longest row.
        heaviest[lengths[heaviest].argmax()] = lengths.argmax()

    def samples_of(rows: NDArray) -> DrawnStep:
        if needs.rows == "pairs" and dataset is not None:
            return _of_pairs(dataset, rows)
        if needs.rows == "pairs":  # Both sides are alike, and share all but their targets.
            prefixes = lengths[rows] - np.maximum(target_counts[rows], 1)
            columns = lengths[rows], target_counts[rows], prefixes
            return PairLengths(*(column.repeat(2).tolist() for column in columns))
        if needs.sampling:
            return _with_completions(lengths[rows], needs.sampling)
        return BatchLengths(lengths[rows].tolist(), target_counts[rows].tolist())

    first_steps = list(map(samples_of, rows_by_step))
    return StepLengths(first_steps, samples_of(heaviest), steps_in_run, order.steps_for(1))


def _of_pairs(dataset: Dataset, rows: NDArray) -> PairLengths:
    step = PairLengths([], [], [])
    for pair in map(dataset.pair, rows):
        for sample in pair.sides:
            step.lengths.append(len(sample))
            step.targets.append(sample.target_count)
            step.prefixes.append(pair.prefix)
    return step


def _with_completions(prompt_lengths: NDArray, sampling: SamplingNeeds) -> BatchLengths:
    prompts = np.repeat(prompt_lengths, sampling.group_size)
    rooms = list(map(sampling.room_after, prompts.tolist()))
    return BatchLengths((prompts + rooms).tolist(), rooms)


def with_expected_completions(config: Config, steps: StepLengths) -> StepLengths:
    """The first steps' completions get the lengths that plan.completion_tokens describes."""
    mean = config.plan.completion_tokens
    if mean is None:
        return steps
    if config.algorithm.needs.sampling is None:
        raise UserError(
            f"plan.completion_tokens is for sampled completions, and algorithm="
            f"{config.algorithm.name} samples none. Remove it."
        )
    most = max(max(step.targets) for step in steps.first_steps)
    if mean > most:
        raise UserError(
            f"plan.completion_tokens={mean} is more than the {most} tokens that a completion may "
            "have. Lower it, or remove it."
        )
    random = np.random.default_rng(0)
    expected: list[DrawnStep] = []
    for step in steps.first_steps:
        rooms = np.array(step.targets)
        completions = _log_normal_lengths(mean, config.plan.completion_spread, rooms, random)
        lengths = np.array(step.lengths) - rooms + completions
        expected.append(BatchLengths(lengths.tolist(), completions.tolist()))
    return replace(steps, first_steps=expected)


def _log_normal_lengths(
    mean: int, spread: float, rooms: NDArray, random: np.random.Generator
) -> NDArray:
    """One from each quantile, shuffled. They have that mean after each is cut to its room."""
    quantiles = (random.permutation(len(rooms)) + 0.5) / len(rooms)
    shape = np.exp(spread * np.array(list(map(NormalDist().inv_cdf, quantiles))))
    low, high = 1 / shape.max(), rooms.max() / shape.min()
    for _ in range(_BISECTIONS):
        scale = (low * high) ** 0.5
        lengths = np.clip(scale * shape, 1, rooms)
        if lengths.mean() < mean:
            low = scale
        else:
            high = scale
    return lengths.round().astype(np.int64)


def read_lengths(config: Config) -> tuple[NDArray, NDArray]:
    """Each row's length and number of targets, from the file that plan.lengths names."""
    name = str(config.plan.lengths)
    table = np.array(_read_rows(name), np.int64)
    lengths, target_counts = table.T
    longest = int(lengths.max()) + config.algorithm.needs.new_tokens
    if config.data.max_length and longest > config.data.max_length:
        raise UserError(
            f"plan.lengths={name} makes a sample of {longest} tokens, beyond "
            f"data.max_length={config.data.max_length}. Give the lengths as they will be trained, "
            "or set data.max_length=null."
        )
    sampling = config.algorithm.needs.sampling
    if sampling and sampling.room_after(int(lengths.max())) < 1:
        raise UserError(
            f"plan.lengths={name} has a prompt of {lengths.max()} tokens, which leaves no room for "
            f"a completion in the model's context of {sampling.max_length}. Remove it."
        )
    return lengths, target_counts


def _read_rows(name: str) -> list[tuple[int, int]]:
    try:
        text = Path(name).expanduser().read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(
            f"plan.lengths={name} cannot be read ({error.strerror}). Give a text file with one "
            "sample length a line."
        ) from None
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        row = _parse_row(line)
        if row is None:
            raise UserError(
                f"plan.lengths: {name}, line {number}, is {line[:40]!r}. Write a positive whole "
                "length, and optionally after it how many of those tokens are trained."
            )
        rows.append(row)
    if not rows:
        raise UserError(f"plan.lengths={name} is empty. Write one sample length a line.")
    return rows


def _parse_row(line: str) -> tuple[int, int] | None:
    """None unless the line is a length, with or without a number of targets after it."""
    words = line.split()
    if len(words) > 2 or not all(word.isdecimal() and len(word) <= _MOST_DIGITS for word in words):
        return None
    length = int(words[0])
    targets = length - 1  # Nothing predicts the first token.
    if len(words) == 2:
        targets = int(words[1])
    if length == 0 or targets > length:
        return None
    return length, targets
