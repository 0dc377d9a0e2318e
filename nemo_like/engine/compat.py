"""Every adaptation of megatron-core: to the CPU, and to running without NVIDIA's extensions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.tensor_parallel import random as megatron_random

from nemo_like.engine.layers.matmul import add_product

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


def _add_weight_gradient(inputs: torch.Tensor, grad: torch.Tensor, into: torch.Tensor) -> None:
    add_product(grad.T, inputs, into)


def adapt_megatron(device: torch.device) -> None:
    """Call once a process, after megatron's modules are imported."""
    # Megatron looks to an extension of Apex for this one matmul.
    megatron_layers._grad_accum_fusion_available = True
    megatron_layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=_add_weight_gradient
    )
    # Without dropout nothing in the model is random, so there is no RNG state to track.
    megatron_random.initialize_rng_tracker(inference_rng_tracker=True)
    megatron_random._get_cuda_rng_state = megatron_random._set_cuda_rng_state = _nothing
    if device.type == "cuda":
        return
    # Rebinding `torch` inside megatron's modules leaves the real one alone for everyone else.
    cpu_torch = _Overlay(
        torch,
        cuda=_Overlay(torch.cuda, current_device=lambda: _CPU),
        **{name: _on_cpu(getattr(torch, name)) for name in ("empty", "ones", "tensor", "zeros")},
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch


@contextmanager
def gloo_only_for(descriptions: set[str]) -> Iterator[None]:
    """Megatron's other groups get NCCL alone, which connects only when a group is first used.

    gloo connects every pair of a group's ranks at once, and megatron makes many large groups.
    """
    create_group = parallel_state.create_group

    def create(ranks: list[int], **options: Any) -> Any:
        if options["group_desc"] not in descriptions:
            options["backend"] = "nccl"
        return create_group(ranks, **options)

    with patch.object(parallel_state, "create_group", create):
        yield
