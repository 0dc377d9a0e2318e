"""CUDA graphs: a replay runs the recorded kernels on the recorded memory, and no Python.

So a value that Python baked into a recording goes stale here, as it would on a GPU.
"""

import torch
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu import state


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
        with state.unobserved():  # These aliases keep their shapes, whatever the tensors do later.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
        self._kernels.append((kernel, *call))

    def replay(self):
        state.launch("graph")
        with state.unobserved():
            for kernel, args, kwargs, recorded in self._kernels:
                results = state.tensors_in(kernel(*args, **kwargs))
                for place, result in zip(state.tensors_in(recorded), results, strict=True):
                    place.copy_(result)
