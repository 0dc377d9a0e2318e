"""The start-up check of the fast kernels, on random values in the shapes of this rank's model.

The compiled ones are compiled here, in the very forms that training and decoding then call.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nemo_like.engine.layers import fused, lm_head, matmul
from nemo_like.engine.layers.attention import Attention, HeadNorm, Rotary
from nemo_like.engine.layers.fast import approve
from nemo_like.engine.layers.stage import Stage

_TOKENS = range(64, 4096)  # The compiler tunes a kernel for the size that it first meets.
_GROUPED_KERNEL_MAJORS = (9, 10)  # On other GPUs torch loops, and waits for the device each call.


def check_fast_kernels(stage: Stage, max_tokens: int, needs_entropy: bool) -> None:
    """Switch on each fast kernel that matches. `stage` is the rank's last one, and in bf16."""
    model, device = stage.architecture, stage.topology.device
    tokens = min(max(max_tokens, _TOKENS.start), _TOKENS.stop)
    attention = stage.decoder.layers[0].self_attention
    ffn = model.ffn if model.experts else model.ffn // stage.topology.tp.size()

    check = partial(approve, device=device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    check(
        "The matmul into fp32",
        [matmul.add_product, matmul.fp32_bmm],
        partial(_products, normal(3, 72, 40), normal(3, 72, 56)),
    )
    check(
        "Compiled SwiGLU",
        [fused.swiglu_forward, fused.swiglu_backward],
        partial(_swiglu, normal(tokens, 2 * ffn)),
    )
    check(
        "The compiled rotary embedding",
        [fused.rotate_forward, fused.rotate_backward],
        partial(_rotation, attention, stage.rotary, normal(tokens, *attention.heads_shape)),
    )
    if stage.post_process:
        rows = lm_head.real_rows(stage.head_weight, model.vocab, stage.topology.tp.rank())
        # One whole block and the last, narrower one are all the widths that there are.
        rows = min(max(rows, 1), lm_head.WIDEST_BLOCK + rows % lm_head.WIDEST_BLOCK)
        # Logits this large make a few tokens likely, without which the softmax would hardly count.
        hidden = normal(tokens, model.hidden) * 4 * model.hidden**-0.5
        check(
            "The compiled LM head",
            [lm_head.block_sums, lm_head.block_gradient],
            partial(_head, hidden, normal(rows, model.hidden), needs_entropy),
        )
    if model.experts and _has_grouped_kernel(device, model.hidden, ffn):
        check(
            "The grouped matmul",
            [matmul.grouped_product, matmul.add_grouped_products],
            partial(_grouped_products, normal(tokens, model.hidden), normal(4, ffn, model.hidden)),
        )


def _has_grouped_kernel(device: torch.device, *widths: int) -> bool:
    aligned = all(width % 8 == 0 for width in widths)
    is_cuda = device.type == "cuda"
    return aligned and is_cuda and torch.cuda.get_device_capability()[0] in _GROUPED_KERNEL_MAJORS


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Any values but constant ones do as the outputs' gradients."""
    grads = [output.detach().sin() for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def _products(left: Tensor, right: Tensor) -> list[Tensor]:
    total = torch.full((left.size(2), right.size(2)), 5.0, device=left.device)
    matmul.add_product(left[0].T, right[0], total)
    return [total, matmul.fp32_bmm(left.mT, right)]


def _swiglu(gate_and_up: Tensor) -> list[Tensor]:
    return _with_gradients([fused.swiglu(gate_and_up.requires_grad_())], [gate_and_up])


def _rotation(attention: Attention, rotary: Rotary, heads: Tensor) -> list[Tensor]:
    angles = rotary(torch.arange(len(heads), device=heads.device))
    norms = [module.weight for module in attention.modules() if isinstance(module, HeadNorm)]
    trained = [weight for weight in norms if weight.requires_grad]
    return _with_gradients(attention.rotated(heads.requires_grad_(), angles), [heads, *trained])


def _head(hidden: Tensor, weight: Tensor, needs_entropy: bool) -> list[Tensor]:
    tokens = torch.arange(len(hidden), device=hidden.device) * 7919 % len(weight)
    weight_grad = vars(weight)["main_grad"] = torch.zeros_like(weight, dtype=torch.float32)
    results = [weight_grad]
    for with_entropy in {False, needs_entropy}:
        outputs = lm_head.target_logprobs(
            hidden.requires_grad_(), weight.requires_grad_(), tokens, len(weight), 0.7, with_entropy
        )
        results += _with_gradients([output for output in outputs if output is not None], [hidden])
    return results


def _grouped_products(rows: Tensor, matrices: Tensor) -> list[Tensor]:
    # Three groups of unequal sizes, and an empty one.
    groups = matmul.Groups(torch.arange(len(rows), device=rows.device) ** 2 % 7 % 3, len(matrices))
    output = matmul.grouped_product(rows, matrices.mT, groups)
    total = torch.ones_like(matrices, dtype=torch.float32)
    matmul.add_grouped_products(output, rows, groups, total)
    return [output, matmul.grouped_product(output, matrices, groups), total]
