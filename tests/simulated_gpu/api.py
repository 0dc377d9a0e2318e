"""`torch.cuda` for the simulated device: H100s, whose number and memory the environment sets."""

import os
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils import checkpoint

from tests.simulated_gpu import graphs, modes, state


def _visible_gpus():
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    return [str(index) for index in range(int(os.environ.get(state.GPU_COUNT, 16)))]


def _properties(device=None):
    index = getattr(device, "index", device)
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=state.capacity(),
        uuid=_visible_gpus()[state.device.index if index is None else index],
    )


def _set_device(index):
    """A rank's first act. From here on the process and its new threads pay for the modes."""
    if index >= len(_visible_gpus()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    state.thread.index = index
    if threading.current_thread() is not threading.main_thread():
        return
    state.device.index = index
    modes.Functions().__enter__()
    modes.Operators().__enter__()
    threading.Thread.run = modes.active()(threading.Thread.run)


class _Stream:
    """There is one order for all work, so only the host's waits matter."""

    device_type = "cuda"

    def __init__(self, *args, **kwargs):
        pass

    wait_stream = wait_event = record = wait = __init__

    def record_event(self):
        return self

    def synchronize(self):
        state.synchronise()


def _on_stream(stream):
    if state.thread.index != state.device.index:
        raise RuntimeError("This thread has set no device, and would open a context on GPU 0.")
    return nullcontext()


def _set_sync_debug_mode(mode):
    state.device.warns_of_syncs = {"default": False, "warn": True}[mode]


def _reset_peak(*_):
    state.device.peak = state.device.allocated


def _keep_modes_in_backward():
    """torch leaves the function mode for the whole of a backward pass."""
    run_backward = torch.autograd._engine_run_backward

    def backward(roots, *args, **kwargs):
        if not any(map(state.on_gpu, state.tensors_in(roots))):
            return run_backward(roots, *args, **kwargs)
        with modes.Functions(), state.thread_state(on_gpu=True):
            return run_backward(roots, *args, **kwargs)

    torch.autograd._engine_run_backward = backward


def _saved_tensor_metadata(tensor):
    """Recomputation compares these. It reads them inside an operator, where the modes are off."""
    return {"shape": tensor.shape, "dtype": tensor.dtype, "on_gpu": state.on_gpu(tensor)}


def install():
    state.device.installed = True
    vars(torch.cuda).update(
        init=lambda: None,
        is_available=lambda: bool(_visible_gpus()),
        device_count=lambda: len(_visible_gpus()),
        current_device=lambda: state.device.index,
        set_device=_set_device,
        get_device_properties=_properties,
        get_device_name=lambda *_: _properties().name,
        get_device_capability=lambda *_: (_properties().major, _properties().minor),
        synchronize=lambda *_: state.synchronise(),
        set_sync_debug_mode=_set_sync_debug_mode,
        get_sync_debug_mode=lambda: "warn" if state.device.warns_of_syncs else "default",
        mem_get_info=lambda *_: (state.capacity() - state.device.allocated, state.capacity()),
        memory_reserved=lambda *_: state.device.allocated,
        memory_allocated=lambda *_: state.device.allocated,
        max_memory_allocated=lambda *_: state.device.peak,
        reset_peak_memory_stats=_reset_peak,
        empty_cache=lambda: None,
        Stream=_Stream,
        Event=_Stream,
        CUDAGraph=graphs.Graph,
        current_stream=_Stream,
        stream=_on_stream,
        is_current_stream_capturing=lambda: state.thread.graph is not None,
    )
    torch.Tensor.record_stream = lambda *_: None
    checkpoint._allowed_determinism_checks_to_fns["default"] = _saved_tensor_metadata
    _keep_modes_in_backward()
