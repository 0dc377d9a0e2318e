"""Whether a kind of layer decodes with the Triton kernel.

As with every fast kernel, it does only after it has matched the portable one in this process.
"""

from functools import cache, partial

import torch
from torch import Tensor

from nemo_like.engine.decoding.paged.pages import LayerPages, PageTable, Place
from nemo_like.engine.decoding.paged.portable import LengthBuckets, PortablePass
from nemo_like.engine.layers.attention.kernel_choice import KernelNeeds
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.engine.layers.fast_kernel import passes_check, relative_error


def triton_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: LayerPages,
    table: PageTable,
    positions: Tensor,
    options: AttentionOptions,
) -> Tensor:
    # Only torch's CUDA builds come with Triton.
    from nemo_like.engine.decoding.paged import triton_kernel

    return triton_kernel.attend(q, k, v, pages, table.rows, positions, options)


def triton_can_attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    """The first call for each kind of layer runs the check, and so waits for the device."""
    if not q.is_cuda or {q.dtype, k.dtype, v.dtype} != {torch.bfloat16}:
        return False
    return _passes_check(KernelNeeds.of(k, v, options), q.size(1) // k.size(1), q.device)


@cache
def _passes_check(needs: KernelNeeds, group: int, device: torch.device) -> bool:
    return passes_check("Paged attention", partial(kernel_error, needs, group, device))


def kernel_error(needs: KernelNeeds, group: int, device: torch.device) -> float:
    """How far the kernel is from the portable one in fp32, in its output and in what it writes.

    The kernel is also compiled for `group`, the number of query heads that share a KV head.
    """
    long_prompt = list(range(79, 9, -1))  # The kernel splits it into parts.
    places = [
        Place(1111, long_prompt, [1, 5]),
        Place(3, [2], [7]),
        Place(1111, long_prompt, [4, 3]),
    ]
    positions = torch.tensor([1111 + 20, 3, 1111 + 16], device=device)
    table = PageTable(len(places), len(long_prompt) + 2, device)
    table.fill(places)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    q = normal(3, 2 * group, needs.key_dim)
    k, v = normal(3, 2, needs.key_dim), normal(3, 2, needs.value_dim)
    pages = LayerPages(*(normal(*x.shape) for x in LayerPages.like(k, v, 80)))
    fp32_pages = LayerPages(*(x.to(torch.float32, copy=True) for x in pages))
    portable = PortablePass(LengthBuckets(places, device), positions)
    actual: list[Tensor] = []
    expected: list[Tensor] = []
    # This window is so short that one key too many or too few would show.
    for window in (None, 19) if needs.has_window else (None,):
        options = AttentionOptions(
            scale=2 * needs.key_dim**-0.5,
            window=window,
            soft_cap=2.0 if needs.has_soft_cap else None,
            sinks=normal(q.size(1)) + 2 if needs.has_sinks else None,
        )
        actual += triton_attention(q, k, v, pages, table, positions, options)
        expected += portable.attend(q.float(), k.float(), v.float(), fp32_pages, options)
    written = torch.tensor([5, 7, 3], device=device)
    actual += [x.index_select(1, written) for x in pages]
    expected += [x.index_select(1, written) for x in fp32_pages]
    return relative_error(actual, expected)
