"""The two torch modes that make a CPU tensor behave as a CUDA tensor.

The function mode sees Python calls, and translates `device=`, `.to()` and `.device`. The dispatch
mode sees every operator, backward ones included, and applies CUDA's rules to it.
"""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import state
from tests.simulated_gpu.operators import CUDA_KERNELS, rms_norm
from tests.simulated_gpu.state import on_gpu, put_on_gpu, tensors_in, thread

aten = torch.ops.aten

# The host needs these results, or their shapes.
_SYNCHRONISING = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_consecutive, aten.unique_dim),
}
_WITHOUT_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten._local_scalar_dense),
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _transfer(host_tensor, non_blocking):
    """Only a copy with pinned memory is sure to leave the host running."""
    assert not thread.graph, "A graph would copy from host memory that has since been freed."
    state.land_copies()
    state.launch("memcpy")
    if not (non_blocking and state.is_pinned(host_tensor)):
        state.synchronise()


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = ("cuda" if on_gpu(args[0]) else "cpu", args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(*args, **kwargs)
    if device is None or _is_cuda(device) == on_gpu(tensor):
        return tensor.to(dtype or tensor.dtype, copy=copy)
    _transfer(tensor, non_blocking)
    with torch._C._DisableTorchDispatch():
        moved = tensor.to(dtype or tensor.dtype, copy=True)
    return put_on_gpu(moved) if _is_cuda(device) else moved


def _pin_memory(tensor):
    if on_gpu(tensor):
        raise RuntimeError("Only CPU tensors can be pinned.")
    return state.pin(tensor.clone())


_METHODS = {
    "to": _to,
    "cpu": lambda tensor: _to(tensor, "cpu"),
    "cuda": lambda tensor, *_, **options: _to(tensor, "cuda", **options),
    "pin_memory": _pin_memory,
    "is_pinned": state.is_pinned,
}


def _attribute(getter, tensor):
    name = getter.__self__.__name__
    if name not in ("device", "is_cuda", "is_cpu") or not on_gpu(tensor):
        return getter(tensor)
    return torch.device("cuda", state.device.index) if name == "device" else name == "is_cuda"


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args[0])
        if name in _METHODS:
            return _METHODS[name](*args, **kwargs)
        if func is torch.device or name == "_parse_to" or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        given_gpu = any(map(on_gpu, tensors_in(args)))
        if given_gpu:
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
            if name == "type" and len(args) == 1 and not kwargs:
                return func(*args).replace("torch.", "torch.cuda.")
            if name == "rms_norm":
                return rms_norm(*args, **kwargs)
            if name == "tolist" or (name.endswith("etitem__") and isinstance(args[1], list)):
                state.synchronise()
        makes_gpu, pinned = given_gpu, kwargs.pop("pin_memory", False)
        if kwargs.get("device") is not None:
            makes_gpu, kwargs["device"] = _is_cuda(kwargs["device"]), "cpu"
        outer, thread.on_gpu = thread.on_gpu, makes_gpu
        try:
            result = func(*args, **kwargs)
        finally:
            thread.on_gpu = outer
        if name in ("tensor", "as_tensor", "new_tensor") and makes_gpu and not on_gpu(result):
            state.synchronise()  # The values are copied from pageable memory.
            put_on_gpu(result)
        return state.pin(result) if pinned else result


def _copy_between_devices(destination, source, non_blocking=False):
    if on_gpu(destination):
        if source.dim():  # A scalar becomes an argument of a kernel.
            _transfer(source, non_blocking)
    elif non_blocking and state.is_pinned(destination):
        state.launch("memcpy")
        with state.unobserved():
            state.copies_to_host.append((destination, source.clone()))
        return destination
    else:
        _transfer(destination, False)
    return destination.copy_(source)


def _check_indexing(packet, tensor, indices, *values):
    if not on_gpu(tensor):
        raise RuntimeError("indices should be on the CPU or on the indexed tensor's device")
    indices = tensors_in(indices)
    masks = [index for index in indices if index.dtype == torch.bool]
    fills = packet is not aten.index and len(indices) == 1 and values[0].numel() == 1
    if (masks and not fills) or not all(map(on_gpu, indices)):
        state.synchronise()


def _check_operator(func, args, kwargs, given):
    packet = func.overloadpacket
    if packet in _INDEXING:
        _check_indexing(packet, *args)
        return
    on_host = [tensor for tensor in given if not on_gpu(tensor)]
    writes_to_host = func._schema.is_mutable and on_host and on_host[0] is given[0]
    if writes_to_host or any(tensor.dim() for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if packet in (aten.mm, aten.bmm) and not args[0].is_floating_point():
        raise RuntimeError(f"{func} is not implemented for integers on CUDA")
    unknown_size = func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    if packet in _SYNCHRONISING or unknown_size:
        state.synchronise()


def _run_operator(func, args, kwargs):
    if func.is_view or func.namespace in ("c10d", "profiler"):
        return func(*args, **kwargs)
    given = tensors_in(args, list(kwargs.values()))
    # Only a size and a dtype are taken from the tensor in `x.new_zeros(3, device=...)`.
    is_factory = not given or "device" in kwargs
    inputs_on_gpu = any(map(on_gpu, given))
    if not (thread.on_gpu if is_factory else inputs_on_gpu):
        return func(*args, **kwargs)
    if func is aten.copy_.default and on_gpu(args[0]) != on_gpu(args[1]):
        return _copy_between_devices(*args, **kwargs)
    if not is_factory:
        _check_operator(func, args, kwargs, given)
    kernel = CUDA_KERNELS.get(func, func)
    if thread.graph and torch.Tag.inplace_view not in func.tags:
        thread.graph.note_writes(func, args, kwargs)
    result = kernel(*args, **kwargs)
    if thread.graph:
        thread.graph.add(kernel, args, kwargs, result)
    if func.overloadpacket not in _WITHOUT_KERNEL:
        state.launch(func.overloadpacket.__name__)
    for tensor in tensors_in(result):
        put_on_gpu(tensor)
    return result


class Operators(TorchDispatchMode):
    def _dispatch(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _run_operator(func, args, kwargs or {})


# Set afterwards, because torch wraps the method of a class body for dynamo, which is slow.
Operators.__torch_dispatch__ = Operators._dispatch


@contextmanager
def active():
    with Functions(), Operators():
        yield
