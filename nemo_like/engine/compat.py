"""Every adaptation of megatron-core: to the CPU, and to running without Transformer Engine."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import megatron.core.optimizer
import torch
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

_CPU = torch.device("cpu")


class _Overlay:
    """A module with some names replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: factory(*args, **{**kwargs, "device": _CPU})


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _splits_as_lists(dispatcher: Any, point: str, tokens_per_expert: Any = None) -> Any:
    """Stands in for the expert dispatcher's copy from the GPU."""
    for name in ("input_splits", "output_splits"):
        if isinstance(splits := getattr(dispatcher, name), torch.Tensor):
            setattr(dispatcher, name, splits.tolist())
    return tokens_per_expert


def adapt_megatron(device: torch.device) -> None:
    """Call once a process, after megatron's modules are imported."""
    # Checkpoints hold torch AdamW's state, so it serves even where Apex or TE is installed.
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = True
    # Without dropout nothing in the model is random, so there is no RNG state to track.
    megatron_random.initialize_rng_tracker(inference_rng_tracker=True)
    megatron_random._get_cuda_rng_state = megatron_random._set_cuda_rng_state = _nothing
    if device.type == "cuda":
        return
    MoEAlltoAllTokenDispatcher.cuda_dtoh_stream = "unused"
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = _splits_as_lists
    # Rebinding `torch` inside megatron's modules leaves the real one alone for everyone else.
    cpu_torch = _Overlay(
        torch,
        cuda=_Overlay(torch.cuda, current_device=lambda: _CPU, synchronize=_nothing),
        **{name: _on_cpu(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")},
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch


@contextmanager
def typed_as_cuda(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The optimizer's constructor tells dtypes apart by their CUDA type names."""
    on_cpu = [parameter for parameter in parameters if parameter.is_cpu]
    for parameter in on_cpu:
        name = parameter.type().replace("torch.", "torch.cuda.")
        vars(parameter)["type"] = lambda name=name: name
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]
