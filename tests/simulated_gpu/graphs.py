"""CUDA graphs: a replay runs the recorded kernels on the recorded memory, and no Python.

So a value that Python baked into a recording goes stale here, as it would on a GPU.
"""

import weakref

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu import state


class _Address:
    """A graph does not keep the memory that it was given alive, only that of its temporaries."""

    def __init__(self, tensor, is_own):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._kept = tensor.untyped_storage() if is_own else None
        self._dtype = tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self._storage() is not None, "A graph was replayed on memory that has been freed."
        return torch.empty(0, dtype=self._dtype).set_(self._storage(), *self._view)


class Graph:
    def __init__(self):
        self._kernels = []
        self._overwritten = []

    def pool(self):
        return (0, 1)

    def capture_begin(self, pool, capture_error_mode):
        state.thread.graph = self

    def capture_end(self):
        """A real capture runs nothing, so all that this one wrote is undone."""
        state.thread.graph = None
        with state.unobserved():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)

    def note_writes(self, operator, args, kwargs):
        names = [argument.name for argument in operator._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.will_write(*state.tensors_in(given[argument.name]))

    def will_write(self, *tensors):
        with state.unobserved():
            self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in tensors]

    def add(self, kernel, args, kwargs, result):
        if state.thread.in_kernel or torch.Tag.inplace_view in getattr(kernel, "tags", ()):
            return
        with state.unobserved():
            given = [
                tensor.untyped_storage() for tensor in state.tensors_in(args, [*kwargs.values()])
            ]

            def address(tensor):
                is_new = not any(tensor.untyped_storage() is storage for storage in given)
                return _Address(tensor, is_new or not state.on_gpu(tensor))

            self._kernels.append(
                (kernel, tree_map_only(torch.Tensor, address, (args, kwargs, result)))
            )

    def replay(self):
        state.launch("graph")
        with state.unobserved():
            for kernel, call in self._kernels:
                args, kwargs, recorded = tree_map_only(_Address, _Address.tensor, call)
                results = state.tensors_in(kernel(*args, **kwargs))
                for place, result in zip(state.tensors_in(recorded), results, strict=True):
                    place.copy_(result)
