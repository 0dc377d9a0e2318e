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
    def __init__(self, tensors: Mapping[Hashable, Tensor], buffer_bytes: float) -> None:
        """No more than `buffer_bytes` are ever set aside."""
        self._unread = dict(tensors)
        self._unread_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._buffer_bytes = buffer_bytes
        self._is_set_aside = False
        self._progress = threading.Condition()
        # On a stream of its own, a copy need not queue behind the next step's kernels.
        self._stream = None
        if any(tensor.is_cuda for tensor in tensors.values()):
            self._stream = torch.cuda.Stream()

    def take(self, key: Hashable) -> Tensor:
        """For the writer: a copy in host memory. Each tensor can be taken once."""
        heartbeat.beat()
        with self._progress:
            tensor = self._unread.pop(key)
            self._unread_bytes -= tensor.nbytes
            self._progress.notify()
            if self._is_set_aside:
                return tensor
            return self._copy_to_host(tensor)

    def release(self) -> None:
        """For the trainer, which may change the tensors once this returns.

        It waits until what the writer has not taken fits in the buffer, and then copies that.
        """
        with self._progress:
            while self._unread_bytes > self._buffer_bytes:
                self._progress.wait()
            self._unread = {key: self._copy_to_host(tensor) for key, tensor in self._unread.items()}
            self._is_set_aside = True

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.clone()
        with torch.cuda.stream(self._stream):
            return tensor.cpu()
