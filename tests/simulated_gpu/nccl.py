"""NCCL, played by gloo. Every collective is recorded for the replay.

A result reaches its tensor only when the caller waits for it, so a forgotten wait gives a wrong
answer every time, and not just now and then as on a GPU.
"""

import itertools
import threading

import torch
import torch.distributed as dist

from tests.simulated_gpu import state

_COLLECTIVES = ("all", "reduce", "send", "recv", "broadcast", "gather", "scatter", "barrier")
_NCCL_TAG = 900

_numbers = itertools.count()
_nccl_only = set()  # The names of the groups that have no gloo backend.
_unfinished = set()  # gloo cancels a transfer whose handle is dropped, and NCCL does not.


class _Work:
    def __init__(self, work, number, results, outputs):
        self._work, self._number, self._results, self._outputs = work, number, results, outputs
        _unfinished.add(self)

    def wait(self, *args):
        if self in _unfinished:
            _unfinished.remove(self)
            state.record(op="wait", id=self._number)
            with state.unobserved():
                self._work.wait(*args)
                for output, result in zip(self._outputs, self._results, strict=True):
                    output.data.copy_(result)
        return True


def _copied(value):
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _check(name, group, tensors, on_nccl):
    if not on_nccl and group.group_name in _nccl_only:
        raise RuntimeError("No backend type associated with device type cpu")
    if on_nccl and not all(state.on_gpu(x) and x.is_contiguous() for x in tensors):
        raise ValueError(f"NCCL's {name} needs contiguous CUDA tensors")
    if on_nccl and threading.current_thread() is not threading.main_thread():
        raise RuntimeError("NCCL calls from two threads have no order, and can deadlock.")


def _traced(name, real):
    def method(group, *args, **kwargs):
        tensors, number = state.tensors_in(args), next(_numbers)
        on_nccl = name == "barrier" or any(map(state.on_gpu, tensors))
        _check(name, group, tensors, on_nccl)
        ranks, point_to_point = dist.get_process_group_ranks(group), name in ("send", "recv")
        uneven = "to_all" in name or "toall" in name or not on_nccl
        state.record(
            op=name,
            id=number,
            nccl=on_nccl,
            group=group.group_name,
            ranks=ranks,
            peer=ranks[args[1]] if point_to_point else None,
            tag=args[2] if point_to_point and not on_nccl else None,
            batch=state.thread.batch if on_nccl else None,
            sizes=None if uneven else [f"{x.numel()} {x.dtype}" for x in tensors],
        )
        outputs = results = []
        with state.unobserved():
            if on_nccl:
                state.launch(f"nccl_{name}")
                originals, args = args, _copied(list(args))
                if name != "send":  # The first argument always receives the result.
                    outputs, results = state.tensors_in(originals[:1]), state.tensors_in(args[:1])
                if point_to_point:  # NCCL ignores tags, and a batch has a communicator of its own.
                    args[2] = _NCCL_TAG + (state.thread.batch is not None)
            return _Work(real(group, *args, **kwargs), number, results, outputs)

    return method


def _batched(real):
    def batch_isend_irecv(operations):
        with state.thread_state(batch=next(_numbers)):
            return real(operations)

    return batch_isend_irecv


def _on_gloo(real):
    def new_group(ranks=None, backend=None, **options):
        group = real(ranks, backend="gloo", **options)
        if isinstance(group, dist.ProcessGroup):
            state.record(op="new_group", size=group.size(), gloo=backend != "nccl")
            if backend == "nccl":
                _nccl_only.add(group.group_name)
        return group

    return new_group


def install():
    for name in dir(dist.ProcessGroup):
        if not name.startswith("__") and name.lstrip("_").startswith(_COLLECTIVES):
            setattr(dist.ProcessGroup, name, _traced(name, getattr(dist.ProcessGroup, name)))
    dist.batch_isend_irecv = _batched(dist.batch_isend_irecv)
    dist.new_group = _on_gloo(dist.new_group)
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
