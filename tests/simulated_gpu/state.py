"""What the simulated device remembers: its memory, its launches and the trace for the replay."""

import json
import os
import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

GPU_COUNT, GPU_GB, TRACE_FOLDER = "SIMULATED_GPUS", "SIMULATED_GPU_GB", "SIMULATED_GPU_TRACES"
SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's own words.


class Device:
    installed = False
    index = 0
    allocated = 0
    peak = 0
    warns_of_syncs = False


class Thread(threading.local):
    on_gpu = False  # Whether a tensor that an operator makes from nothing is on the GPU.
    in_kernel = False  # Inside one fused kernel, whose parts neither launch nor allocate.
    index = 0  # Each thread has its own current device.
    graph = None  # The CUDA graph that is being recorded.
    batch = None  # The running batch_isend_irecv.


device, thread = Device(), Thread()
launches = Counter()  # By operator.
copies_to_host = []  # Non-blocking ones, which land only when something waits for them.


@contextmanager
def thread_state(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def capacity():
    return int(float(os.environ.get(GPU_GB, 80)) * 2**30)


class _Allocation:
    """Hangs on a storage, and so is freed with it."""

    def __init__(self, size):
        self.size = 0
        if device.allocated + size > capacity():
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size, self._device = size, device
        device.allocated += size
        device.peak = max(device.peak, device.allocated)

    def __del__(self):
        if self.size:
            self._device.allocated -= self.size


def _notes(tensor):
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return {}
    with torch._C.DisableTorchFunction():
        return vars(tensor.untyped_storage())


def on_gpu(tensor):
    return "gpu" in _notes(tensor)


def is_pinned(tensor):
    return "pinned" in _notes(tensor)


def pin(tensor):
    _notes(tensor)["pinned"] = True
    return tensor


def put_on_gpu(tensor):
    notes = _notes(tensor)
    if "gpu" not in notes or not notes["gpu"].size:
        with torch._C.DisableTorchFunction():
            size = 0 if thread.in_kernel else tensor.untyped_storage().nbytes()
        notes["gpu"] = _Allocation(size)
    return tensor


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


@contextmanager
def unobserved():
    """For the simulator's own work on tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def launch(name):
    if not (thread.in_kernel or thread.graph):
        launches[name] += 1


def land_copies():
    with unobserved():
        while copies_to_host:
            destination, values = copies_to_host.pop(0)
            destination.copy_(values)


def synchronise():
    """The host waits for the device."""
    if thread.in_kernel:
        raise RuntimeError("A fused kernel cannot wait for the host.")
    if thread.graph:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    land_copies()
    if device.warns_of_syncs:
        warnings.warn(f"{SYNC_WARNING} at {_caller()}", stacklevel=1)
    record(op="sync")


def _caller():
    frame = sys._getframe(1)
    while frame.f_back and not _is_product(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_product(filename):
    return "/nemo_like/" in filename or "/megatron/" in filename


@cache
def _trace_file(folder, rank):
    return Path(folder, f"{rank}.jsonl").open("w", buffering=1)


def record(**event):
    """Other threads than the main one may not use NCCL, so only its events matter."""
    folder = os.environ.get(TRACE_FOLDER)
    if folder and dist.is_initialized() and threading.current_thread() is threading.main_thread():
        print(json.dumps({"at": _caller(), **event}), file=_trace_file(folder, dist.get_rank()))


def read_traces(folder):
    """Each rank's events."""
    return {
        int(path.stem): [json.loads(line) for line in path.read_text().splitlines()]
        for path in folder.glob("*.jsonl")
    }
