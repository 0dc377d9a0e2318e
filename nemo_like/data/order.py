"""Which rows make up each global batch."""

import numpy as np
from numpy.typing import NDArray

from nemo_like.planning.lookahead import regroup


class BatchOrder:
    """Batches as a function of the samples consumed, so a resume needs only that one number."""

    def __init__(self, size: int, batch_size: int, shuffle: bool, seed: int) -> None:
        self.size = size
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self._epoch: int | None = None
        self._permutation = np.empty(0, np.int64)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.size // self.batch_size)

    def batch(self, position: int) -> NDArray[np.int64]:
        """The rows that follow `position` samples, over all epochs. It stops at an epoch's end."""
        epoch, start = divmod(position, self.size)
        rows = np.arange(start, min(start + self.batch_size, self.size), dtype=np.int64)
        if not self.shuffle:
            return rows
        if epoch != self._epoch:
            self._permutation = np.random.default_rng([self.seed, epoch]).permutation(self.size)
            self._epoch = epoch
        return self._permutation[rows]


class Lookahead:
    """The batches of `order`, with outliers moved between the steps of each window.

    A window is drawn whole. Its rows that are still `pending` belong in the checkpoint, so that a
    resume can finish it under any batch size and window.
    """

    def __init__(self, order: BatchOrder, lengths: NDArray[np.int64], window: int) -> None:
        self._order, self._lengths, self._window = order, lengths, window

    def batch(self, position: int, pending: list[int]) -> tuple[list[int], list[int]]:
        """The rows that follow `position` samples, and those that are pending afterwards."""
        size, drawn = self._order.batch_size, position + len(pending)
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
