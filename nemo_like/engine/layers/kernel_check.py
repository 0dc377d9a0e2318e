"""The start-up check of the fast kernels, on random values in the shapes of this rank's model.

The compiled ones are compiled here, in the very forms that training and decoding then call, so no
step has to wait for the compiler.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nemo_like.engine.layers import lm_head, matmul, swiglu
from nemo_like.engine.layers.attention import rotary
from nemo_like.engine.layers.attention.self_attention import Attention, HeadNorm
from nemo_like.engine.layers.fast_kernel import approve
from nemo_like.engine.layers.stage import Stage

# The compiler tunes a kernel for the size that it first meets, so the check uses the job's own
# number of tokens, within these limits.
_FEWEST_TOKENS = 64
_MOST_TOKENS = 4096
# Major compute capabilities. On other GPUs torch loops, and waits for the device in each call.
_GPUS_WITH_GROUPED_KERNEL = (9, 10)


def check_fast_kernels(stage: Stage, max_tokens: int, needs_entropy: bool) -> None:
    """Switch on each fast kernel that matches. `stage` is the rank's last one, and in bf16."""
    model = stage.architecture
    device = stage.topology.device
    tokens = min(max(max_tokens, _FEWEST_TOKENS), _MOST_TOKENS)
    attention = stage.decoder.layers[0].self_attention
    ffn = model.ffn
    if not model.experts:  # TP splits a dense MLP, but not an expert.
        ffn //= stage.topology.tp.size()

    check = partial(approve, device=device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    check(
        "The matmul into fp32",
        [matmul.add_product, matmul.fp32_bmm],
        partial(_run_products, normal(3, 72, 40), normal(3, 72, 56)),
    )
    check(
        "Compiled SwiGLU",
        [swiglu.swiglu_forward, swiglu.swiglu_backward],
        partial(_run_swiglu, normal(tokens, 2 * ffn)),
    )
    check(
        "The compiled rotary embedding",
        [rotary.rotate_forward, rotary.rotate_backward],
        partial(_run_rotation, attention, stage.rotary, normal(tokens, *attention.heads_shape)),
    )
    if stage.post_process:
        rows = lm_head.unpadded_rows(stage.head_weight, model.vocab, stage.topology.tp.rank())
        # Each width of block is compiled once. There are two: a whole block, and the last one.
        rows = min(max(rows, 1), lm_head.WIDEST_BLOCK + rows % lm_head.WIDEST_BLOCK)
        # Logits this large make a few tokens likely, without which the softmax would hardly count.
        hidden = normal(tokens, model.hidden) * 4 * model.hidden**-0.5
        check(
            "The compiled LM head",
            [lm_head.block_sums, lm_head.block_gradient],
            partial(_run_lm_head, hidden, normal(rows, model.hidden), needs_entropy),
        )
    if model.experts and _has_grouped_kernel(device, model.hidden, ffn):
        check(
            "The grouped matmul",
            [matmul.grouped_product, matmul.add_grouped_products],
            partial(_run_grouped, normal(tokens, model.hidden), normal(4, ffn, model.hidden)),
        )


def _has_grouped_kernel(device: torch.device, hidden: int, ffn: int) -> bool:
    if device.type != "cuda" or hidden % 8 or ffn % 8:  # The kernel needs aligned rows.
        return False
    return torch.cuda.get_device_capability()[0] in _GPUS_WITH_GROUPED_KERNEL


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, followed by the gradients of the inputs."""
    output_grads = [output.detach().sin() for output in outputs]  # Any varied values would do.
    return [*outputs, *torch.autograd.grad(outputs, inputs, output_grads)]


def _run_products(left: Tensor, right: Tensor) -> list[Tensor]:
    total = torch.full((left.size(2), right.size(2)), 5.0, device=left.device)
    matmul.add_product(left[0].T, right[0], total)
    return [total, matmul.fp32_bmm(left.mT, right)]


def _run_swiglu(gate_and_up: Tensor) -> list[Tensor]:
    gate_and_up.requires_grad_()
    return _with_gradients([swiglu.swiglu(gate_and_up)], [gate_and_up])


def _run_rotation(
    attention: Attention, embedding: rotary.RotaryEmbedding, heads: Tensor
) -> list[Tensor]:
    angles = embedding(torch.arange(len(heads), device=heads.device))
    inputs = [heads.requires_grad_()]
    for module in attention.modules():
        if isinstance(module, HeadNorm) and module.weight.requires_grad:
            inputs.append(module.weight)
    return _with_gradients(attention.split_and_rotate(heads, angles), inputs)


def _run_lm_head(hidden: Tensor, weight: Tensor, needs_entropy: bool) -> list[Tensor]:
    vocab = len(weight)
    # Steps of a large prime spread the targets over all blocks.
    targets = torch.arange(len(hidden), device=hidden.device) * 7919 % vocab
    weight_grad = torch.zeros_like(weight, dtype=torch.float32)
    vars(weight)["main_grad"] = weight_grad
    hidden.requires_grad_()
    weight.requires_grad_()
    results = [weight_grad]
    for with_entropy in {False, needs_entropy}:  # Passes that only score never ask for entropy.
        logprobs, entropy = lm_head.target_logprobs(
            hidden, weight, targets, vocab, temperature=0.7, needs_entropy=with_entropy
        )
        outputs = [logprobs]
        if entropy is not None:
            outputs.append(entropy)
        results += _with_gradients(outputs, [hidden])
    return results


def _run_grouped(rows: Tensor, matrices: Tensor) -> list[Tensor]:
    # This makes three groups of unequal sizes, and leaves the fourth empty.
    group_of_row = torch.arange(len(rows), device=rows.device) ** 2 % 7 % 3
    groups = matmul.RowGroups(group_of_row, len(matrices))
    output = matmul.grouped_product(rows, matrices.mT, groups)
    total = torch.ones_like(matrices, dtype=torch.float32)
    matmul.add_grouped_products(output, rows, groups, total)
    return [output, matmul.grouped_product(output, matrices, groups), total]
