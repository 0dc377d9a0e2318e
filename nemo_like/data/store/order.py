"""Which rows make up each global batch.

The order depends only on the seed and on how many samples have been consumed. So every rank finds
the same batch without communicating, and a resumed run goes on where it stopped.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_like.planning.lookahead import regroup


@dataclass(frozen=True)
class EpochOrder:
    epoch: int
    shuffle: bool
    seed: int

    def rows(self, size: int) -> NDArray[np.int64]:
        if self.shuffle:
            return np.random.default_rng([self.seed, self.epoch]).permutation(size)
        return np.arange(size, dtype=np.int64)


class BatchOrder:
    """Batches as a function of the samples consumed, so a resume needs only that one number.

    An epoch that was `begun` under another seed keeps its order, or it would repeat some rows and
    miss others.
    """

    def __init__(
        self, size: int, batch_size: int, shuffle: bool, seed: int, begun: EpochOrder | None = None
    ) -> None:
        self.size = size
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self._begun = begun
        self._epoch: int | None = None
        self._rows = np.empty(0, np.int64)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def steps_for(self, epochs: float, position: int = 0) -> int:
        """The steps from `position` to the end of so many epochs. No batch spans two of them."""
        end = math.ceil(round(epochs * self.size, 6)) or 1
        if end <= position:
            return 0
        in_this_epoch = min(end - position, -position % self.size)
        whole_epochs, in_last_epoch = divmod(end - position - in_this_epoch, self.size)
        return (
            math.ceil(in_this_epoch / self.batch_size)
            + whole_epochs * self.steps_per_epoch
            + math.ceil(in_last_epoch / self.batch_size)
        )

    def batch(self, position: int) -> NDArray[np.int64]:
        """The rows that follow `position` samples, over all epochs. It stops at an epoch's end."""
        epoch, start = divmod(position, self.size)
        if epoch != self._epoch:
            order = EpochOrder(epoch, self.shuffle, self.seed)
            if self._begun and self._begun.epoch == epoch:
                order = self._begun
            self._epoch = epoch
            self._rows = order.rows(self.size)
        return self._rows[start : start + self.batch_size].copy()


class Lookahead:
    """The batches of `order`, with outliers moved between the steps of each window.

    A window is drawn whole. Its rows that are still `pending` belong in the checkpoint, so that a
    resume can finish it under any batch size and window.
    """

    def __init__(self, order: BatchOrder, lengths: NDArray[np.int64], window: int) -> None:
        self._order = order
        self._lengths = lengths
        self._window = window

    def batch(self, position: int, pending: list[int]) -> tuple[list[int], list[int]]:
        """The rows that follow `position` samples, and those that are pending afterwards."""
        size = self._order.batch_size
        drawn = position + len(pending)
        left_in_epoch = self._order.size - position % self._order.size - len(pending)
        if len(pending) < size and left_in_epoch:
            # Only a changed batch size leaves part of a batch pending. The new window tops it up.
            steps = [self._order.batch(drawn)[: size - len(pending)]]
            taken = len(steps[0])
            while len(steps) < self._window and taken < left_in_epoch:
                steps.append(self._order.batch(drawn + taken))
                taken += len(steps[-1])
            groups = regroup([self._lengths[rows].tolist() for rows in steps])
            pending = pending + np.concatenate(steps)[np.concatenate(groups)].tolist()
        return pending[:size], pending[size:]
