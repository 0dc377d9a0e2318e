"""The changes to megatron-core that it has no option for, made from outside its files.

They let it run without NVIDIA's extensions, and start quickly on many GPUs. What it needs in order
to run on a CPU is in `cpu/`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.tensor_parallel import random as megatron_random

from nemo_like.engine.layers.matmul import add_product


def adapt_megatron() -> None:
    """Call this once in a process, before the model is built."""
    # megatron's linear layers expect Apex to add their weight's gradient to the fp32 buffer.
    megatron_layers._grad_accum_fusion_available = True
    megatron_layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=_add_weight_gradient
    )
    # Without dropout nothing in the model is random, so there is no RNG state to track.
    megatron_random.initialize_rng_tracker(inference_rng_tracker=True)
    megatron_random._get_cuda_rng_state = _do_nothing
    megatron_random._set_cuda_rng_state = _do_nothing


def _add_weight_gradient(inputs: torch.Tensor, grad: torch.Tensor, into: torch.Tensor) -> None:
    add_product(grad.T, inputs, into)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


@contextmanager
def gloo_only_for(group_names: set[str]) -> Iterator[None]:
    """Of the groups that megatron creates in this block, only these can carry CPU tensors.

    gloo connects every pair of a group's ranks at once, and megatron makes many large groups. The
    others get NCCL alone, which connects only when a group is first used.
    """
    create_group = parallel_state.create_group

    def create(ranks: list[int], **options: Any) -> Any:
        if options["group_desc"] not in group_names:
            options["backend"] = "nccl"
        return create_group(ranks, **options)

    with patch.object(parallel_state, "create_group", create):
        yield
