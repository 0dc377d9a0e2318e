"""All that a config's automatic values depend on: the machine, the model and the data.

Finding these out takes downloads, tokenising and CUDA. Once they are plain values, `resolve` can be
a pure function, and task=plan can describe GPUs that it does not have.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nemo_like.data.corpus import Corpus
from nemo_like.models.architecture import Architecture


@dataclass(frozen=True)
class Machine:
    device: str  # cuda or cpu.
    ranks: int  # On all nodes together.
    has_bf16: bool
    memory_gb: float | None  # Of the smallest GPU. None on a CPU.


@dataclass(frozen=True)
class DataFacts:
    """Lengths are in tokens, and are those of the rows before any completion is sampled.

    A pair's is that of its longer side.
    """

    longest_rows: tuple[int, ...]  # As many training rows as a step takes, the longest first.
    mean_length: float
    mean_targets: float
    validation_rows: int = 0
    longest_validation_row: int = 0
    special_targets: tuple[int, ...] = ()  # The ids of the special tokens that are trained on.
    largest_pair: int = 0  # In training or validation, with the start that its sides share once.

    @classmethod
    def of_lengths(cls, lengths: NDArray, target_counts: NDArray, batch_size: int) -> Self:
        count = min(batch_size, len(lengths))
        longest = np.partition(lengths, -count)[-count:].tolist()
        return cls(
            longest_rows=tuple(sorted(longest, reverse=True)),
            mean_length=float(lengths.mean()),
            mean_targets=float(target_counts.mean()),
        )

    @classmethod
    def of_corpus(cls, corpus: Corpus, batch_size: int) -> Self:
        facts = cls.of_lengths(corpus.train.lengths, corpus.train.target_counts, batch_size)
        facts = replace(facts, special_targets=tuple(corpus.special_targets))
        if corpus.rows == "pairs":
            datasets = [data for data in (corpus.train, corpus.validation) if data is not None]
            largest = max(int(data.index["computed"].max()) for data in datasets)
            facts = replace(facts, largest_pair=largest)
        if corpus.validation is None:
            return facts
        return replace(
            facts,
            validation_rows=len(corpus.validation),
            longest_validation_row=int(corpus.validation.lengths.max()),
        )


@dataclass(frozen=True)
class Facts:
    machine: Machine
    model: Architecture
    data: DataFacts
    teacher: Architecture | None = None
