"""CUDA graphs of decoding passes.

A pass has hundreds of kernels that each take a few microseconds, and launching them one by one from
Python takes ten times as long as running them. A graph launches them all at once.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_like.errors import RunError

logger = logging.getLogger(__name__)

_WAIT_WARNING = "called a synchronizing CUDA operation"  # torch's own words.


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class Graphs:
    """A graph holds the addresses of one rollout's cache. After `close`, none is replayed."""

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording] = {}
        self._has_given_up = False
        # All graphs share the memory of their temporaries, which lasts only while one graph does.
        # So this one outlives its rollout, and the next rollout's graphs take that memory over.
        self._latest: torch.cuda.CUDAGraph | None = None

    def run(
        self, key: Hashable, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Calls with one key must launch the same kernels, on the same tensors but for `inputs`."""
        if self._has_given_up:
            return function(*inputs)
        if key not in self._recordings:
            # The first call is a plain one. It compiles, and shows whether a graph is possible.
            with _noting_waits() as waits:
                outputs = function(*inputs)
            if waits:
                self._has_given_up = True
                logger.info(
                    "Decoding is slower without CUDA graphs, because this model's code waits for "
                    "the GPU, at %s.",
                    waits[0],
                )
                return outputs
            try:
                self._recordings[key] = self._record(function, inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # The job cannot go on, as torch leaves its random generator stuck in the recording.
                cause = str(error.__context__ or error).partition("\n")[0]
                raise RunError(
                    f"This model's decoding cannot be recorded as a CUDA graph ({cause}). "
                    "Use trainer.cuda_graphs=false."
                ) from None
            return outputs
        recording = self._recordings[key]
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(given)
        recording.graph.replay()
        return [output.clone() for output in recording.outputs]

    def close(self) -> None:
        self._recordings.clear()

    def _record(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
    ) -> _Recording:
        """Nothing runs. `torch.cuda.graph` would also empty the allocator's cache."""
        inputs = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        pool = None if self._latest is None else self._latest.pool()
        with torch.cuda.stream(self._stream):
            # Other threads may go on using the GPU, as a save in the background does.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = function(*inputs)
            finally:
                graph.capture_end()
        self._latest = graph
        return _Recording(graph, inputs, outputs)

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """CUDA cannot record its default stream."""
        return torch.cuda.Stream()


@contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """Gives a list of the lines at which this thread has waited for the GPU in the block."""
    waits: list[str] = []
    thread, show = threading.current_thread(), warnings.showwarning

    def note(message: Any, category: Any, file: str, line: int, *others: Any) -> None:
        if not str(message).startswith(_WAIT_WARNING):
            show(message, category, file, line, *others)
        elif threading.current_thread() is thread:
            waits.append(f"{Path(file).name}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT_WARNING)
        warnings.showwarning = note  # type: ignore[assignment]
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
