"""Makes megatron create its tensors on the CPU.

megatron asks for `device="cuda"` or `torch.cuda.current_device()` in many places. Its modules are
given a stand-in for `torch` that answers with the CPU. Everyone else keeps the real `torch`.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

_CPU = torch.device("cpu")
_TENSOR_FACTORIES = ("empty", "ones", "tensor", "zeros")


class _ModuleOverlay:
    """Behaves as a module does, but with some of its names replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


def redirect_megatron_tensors() -> None:
    """This reaches only those of megatron's modules that have already been imported."""
    factories = {name: _on_cpu(getattr(torch, name)) for name in _TENSOR_FACTORIES}
    cpu_as_cuda = _ModuleOverlay(torch.cuda, current_device=lambda: _CPU)
    cpu_torch = _ModuleOverlay(torch, cuda=cpu_as_cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch
