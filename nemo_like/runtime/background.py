"""A thread for work that all ranks do beside training, such as writing a checkpoint.

Such work has collectives of its own, which must not interleave with those of the training loop.
"""

import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from nemo_like import collectives, heartbeat
from nemo_like.runtime import rank


class Background:
    """All ranks create it, and start the same functions in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A group of its own keeps this thread's collectives apart from those of the training loop.
        self._group = dist.new_group(backend="gloo", timeout=heartbeat.GROUP_TIMEOUT)
        self._thread: threading.Thread | None = None

    def start(self, function: Callable[[], None]) -> None:
        """It runs after the one before. If it fails the run ends, as other ranks may wait."""
        earlier = self._thread

        def run() -> None:
            if earlier is not None:
                earlier.join()
            with rank.ending_run_on_failure(), collectives.within(self._group):
                if self._device.type == "cuda":  # A new thread would open a context on GPU 0.
                    torch.cuda.set_device(self._device.index)
                function()
            heartbeat.beat()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def wait(self, timeout_s: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout_s)
