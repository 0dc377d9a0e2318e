"""Tensors as they were at one moment, for a thread that writes them out while training goes on.

Nothing is copied at first: the optimizer's state stays as it is until the next update. Only what
the writer has not reached by then is set aside in host memory.
"""

import threading
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from nemo_like import heartbeat


class Snapshot:
    def __init__(self, tensors: Mapping[Hashable, Tensor], room: float) -> None:
        """`room` is the most bytes to set aside."""
        self._unread, self._room = dict(tensors), room
        self._unread_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._set_aside = False
        self._progress = threading.Condition()
        # On a stream of its own, a copy need not queue behind the next step's kernels.
        on_gpu = any(tensor.is_cuda for tensor in tensors.values())
        self._stream = torch.cuda.Stream() if on_gpu else None

    def take(self, key: Hashable) -> Tensor:
        """For the writer: a copy in host memory. Each tensor is given once."""
        heartbeat.beat()
        with self._progress:
            tensor = self._unread.pop(key)
            self._unread_bytes -= tensor.nbytes
            self._progress.notify()
            return tensor if self._set_aside else self._copy(tensor)

    def release(self) -> None:
        """For the trainer: once this returns, it may change the tensors."""
        with self._progress:
            self._progress.wait_for(lambda: self._unread_bytes <= self._room)
            self._unread = {key: self._copy(tensor) for key, tensor in self._unread.items()}
            self._set_aside = True

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.clone()
        with torch.cuda.stream(self._stream):
            return tensor.cpu()
