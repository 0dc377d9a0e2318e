"""Work that all ranks do beside training, one job at a time."""

import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from nemo_like import collectives, heartbeat
from nemo_like.runtime import rank


class Background:
    """All ranks create it, and start the same jobs in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A group of its own keeps a job's collectives apart from those of the training loop.
        self._group = dist.new_group(backend="gloo", timeout=heartbeat.GROUP_TIMEOUT)
        self._thread: threading.Thread | None = None

    def start(self, job: Callable[[], None]) -> None:
        """It runs after the job before. If it fails the run ends, as others may wait for it."""
        earlier = self._thread

        def run() -> None:
            if earlier is not None:
                earlier.join()
            with rank.ending_run_on_failure(), collectives.within(self._group):
                if self._device.type == "cuda":  # A new thread would open a context on GPU 0.
                    torch.cuda.set_device(self._device.index)
                job()
            heartbeat.beat()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def wait(self, timeout_s: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout_s)
