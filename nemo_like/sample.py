"""The tokenised records that pass from the data to the algorithms and the engine."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORE = -100

Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence. Labels follow Hugging Face: unshifted, with IGNORE where nothing is trained."""

    input_ids: Tokens
    labels: Tokens
    # Samples of one group begin with the same `prefix` tokens, which need computing only once.
    group: int | None = None
    prefix: int = 0

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def target_positions(self) -> NDArray[np.intp]:
        """The positions whose next token is trained. Nothing predicts the first token."""
        return np.flatnonzero(self.labels[1:] != IGNORE)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A sequence to complete, with what a reward function is told about it."""

    input_ids: Tokens
    content: str | list[dict[str, Any]]  # Plain text, or chat messages.
    columns: dict[str, Any]  # The row's other columns.
