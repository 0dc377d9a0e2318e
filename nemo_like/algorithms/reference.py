"""The starting model's logprobs of preference pairs.

They never change, so they are computed once and before training, and no frozen model has to stay.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nemo_like.errors import RunError, UserError
from nemo_like.interfaces import VALIDATION_ROWS, Model

if TYPE_CHECKING:
    from nemo_like.data.store.dataset import Dataset


class ReferenceLogprobs:
    """An algorithm calls only `of`. All ranks hold the same values."""

    def __init__(self) -> None:
        self._tables: dict[str, NDArray[np.float64]] = {}

    def of(self, dataset: Dataset, rows: Sequence[int]) -> NDArray[np.float64]:
        """[rows, 2]: the logprob of each pair's whole chosen reply, and of its rejected one."""
        sums = self.table(dataset)[rows]
        if np.isnan(sums).any():
            raise UserError(
                "The algorithm asked for reference logprobs that are not known. Declare "
                "`reference_logprobs` in its needs, and ask only for its step's or validation rows."
            )
        return sums

    def table(self, dataset: Dataset) -> NDArray[np.float64]:
        """The values of all rows, with NaN for those that are not scored yet."""
        if dataset.fingerprint not in self._tables:
            self._tables[dataset.fingerprint] = np.full((len(dataset), 2), np.nan)
        return self._tables[dataset.fingerprint]

    def score(self, model: Model, dataset: Dataset, rows: Sequence[int]) -> int:
        """Have the starting model score those of the rows that it has not. Returns their number."""
        table = self.table(dataset)
        missing = [row for row in rows if np.isnan(table[row, 0])]
        if missing:
            sums = model.logprobs([dataset.pair(row).as_set() for row in missing]).sums
            if not np.isfinite(sums).all():
                raise RunError(
                    "The starting model gives a logprob that is not finite. Check its weights, or "
                    "try precision=fp32."
                )
            table[missing] = sums.reshape(-1, 2)
        return len(missing)

    def score_all(self, model: Model, dataset: Dataset) -> None:
        for rows in dataset.row_ranges(VALIDATION_ROWS):
            self.score(model, dataset, rows)
