"""Chooses the attention kernel for each kind of layer, and calls it.

Whether flash works depends on the GPU, on torch's version, on the size of a head and on the
layer's options. So it is used only after it has matched the portable kernel in this process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nemo_like.engine.layers.attention.flash import LARGEST_HEAD, flash_attention
from nemo_like.engine.layers.attention.portable import portable_attention
from nemo_like.engine.layers.attention.sequences import (
    AttentionKernel,
    AttentionOptions,
    PackedSequences,
)
from nemo_like.engine.layers.fast_kernel import passes_check, relative_error


class KernelNeeds(NamedTuple):
    """All that the choice of a layer's kernel depends on, besides the dtype and the device."""

    key_dim: int
    value_dim: int
    has_window: bool = False
    has_soft_cap: bool = False
    has_sinks: bool = False

    @classmethod
    def of(cls, k: Tensor, v: Tensor, options: AttentionOptions) -> Self:
        return cls(
            key_dim=k.size(2),
            value_dim=v.size(2),
            has_window=options.window is not None,
            has_soft_cap=options.soft_cap is not None,
            has_sinks=options.sinks is not None,
        )

    @property
    def suits_flash(self) -> bool:
        return not self.has_soft_cap and max(self.key_dim, self.value_dim) <= LARGEST_HEAD


def attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: PackedSequences, options: AttentionOptions
) -> Tensor:
    """Causal attention within each sequence, as [tokens, heads, the values' dim]."""
    kernel = choose_kernel(KernelNeeds.of(k, v, options), q.dtype, q.device)
    return kernel(q, k, v, sequences, options)


@cache
def choose_kernel(needs: KernelNeeds, dtype: torch.dtype, device: torch.device) -> AttentionKernel:
    """The first call for each kind of layer runs the check, and so waits for the device."""
    if device.type != "cuda" or dtype != torch.bfloat16 or not needs.suits_flash:
        return portable_attention
    if passes_check("Flash attention", partial(kernel_error, flash_attention, needs, device)):
        return flash_attention
    return portable_attention


@contextmanager
def _own_autograd() -> Iterator[None]:
    """The check may run inside a forward pass, which may have no gradients or be recomputed."""
    # These hooks replace those of recomputation, which would count our tensors as the layer's.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_hooks:
        yield


@_own_autograd()
def kernel_error(kernel: AttentionKernel, needs: KernelNeeds, device: torch.device) -> float:
    """How far a kernel in bf16 is from the portable one in fp32, in output and gradients."""
    query_offsets = [0, 5, 45, 48]
    prefix = range(80, 108)
    cases = [
        # The last two sequences have more keys than queries, which tests the mask's alignment.
        PackedSequences(query_offsets, [0, 5, 75, 108], device),
        PackedSequences(query_offsets, [0, 5, 75, 80], device, [range(0), prefix, prefix]),
    ]
    windows: list[int | None] = [None]  # A window that is longer than every sample counts as none.
    if needs.has_window:
        windows.append(7)  # It is so short that one key too many or too few would show.
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    fp32_inputs = [
        normal(48, 4, needs.key_dim),
        normal(108, 2, needs.key_dim),
        normal(108, 2, needs.value_dim),
    ]
    output_grad = normal(48, 4, needs.value_dim)
    if needs.has_sinks:
        fp32_inputs.append(normal(4) + 2)  # Sinks this high take a good part of the attention.
    scale = 1.25 * needs.key_dim**-0.5  # A kernel that used the default instead would fail.

    def run(kernel: AttentionKernel, dtype: torch.dtype) -> list[Tensor]:
        # Both kernels get the same rounded values, so that only their own errors count.
        inputs = [tensor.bfloat16().to(dtype).requires_grad_() for tensor in fp32_inputs]
        q, k, v = inputs[:3]
        sinks = inputs[3] if needs.has_sinks else None
        results = []
        for sequences, window in product(cases, windows):
            output = kernel(q, k, v, sequences, AttentionOptions(scale, window, sinks=sinks))
            results.append(output.detach())
            results += torch.autograd.grad(output, inputs, output_grad.bfloat16().to(dtype))
        return results

    return relative_error(run(kernel, torch.bfloat16), run(portable_attention, torch.float32))
