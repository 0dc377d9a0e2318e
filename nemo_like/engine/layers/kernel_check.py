"""The start-up check of the fast kernels, on random values in the shapes of this rank's model.

The compiled ones are compiled here, in the very forms that training and decoding then call, so no
step has to wait for the compiler. Attention has its own check, in `attention/kernel_choice.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from nemo_like.engine.layers import divergence, lm_head, matmul, swiglu
from nemo_like.engine.layers.attention import rotary
from nemo_like.engine.layers.attention.self_attention import Attention, HeadNorm
from nemo_like.engine.layers.fast_kernel import approve
from nemo_like.engine.layers.megatron_stage import MegatronStage
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.transformers_stage.fused import swiglu_width
from nemo_like.engine.layers.transformers_stage.rotary import (
    has_fused_rotation,
    rotate,
    rotate_halves,
)
from nemo_like.engine.layers.transformers_stage.stage import TransformersStage
from nemo_like.models.families import MegatronArchitecture
from nemo_like.models.structure import TransformersArchitecture

# The compiler tunes a kernel for the size that it first meets, so the check uses the job's own
# number of tokens, within these limits.
_FEWEST_TOKENS = 64
_MOST_TOKENS = 4096
_TIGHT_SOFT_CAP = 8.0  # The check's logits reach it, so a kernel that left it out would fail.
# Major compute capabilities. On other GPUs torch loops, and waits for the device in each call.
_GPUS_WITH_GROUPED_KERNEL = (9, 10)


def check_fast_kernels(
    stages: Sequence[Stage],
    max_tokens: int,
    needs_entropy: bool,
    teacher_stages: Sequence[Stage] = (),
) -> None:
    """Switch on each fast kernel that this rank's stages use, if it matches. They are in bf16.

    A kernel is on for all models or for none, so it has to match in the teacher's shapes too.
    """
    last_stage = stages[-1]
    models = [stages, teacher_stages] if teacher_stages else [stages]
    device = last_stage.topology.device
    tokens = _checked_tokens(max_tokens)
    check = partial(approve, device=device)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)

    check(
        "The matmul into fp32",
        [matmul.add_product, matmul.fp32_bmm],
        partial(_run_products, normal(3, 72, 40), normal(3, 72, 56)),
    )
    if widths := sorted(set(chain(*map(_swiglu_widths, models)))):
        check(
            "Compiled SwiGLU",
            [swiglu.swiglu_forward, swiglu.swiglu_backward],
            partial(_run_swiglu, [normal(tokens, 2 * width) for width in widths]),
        )
    rotations = []
    for *_, stage in models:
        if isinstance(stage, MegatronStage):
            attention = stage.decoder.layers[0].self_attention
            heads = normal(tokens, *attention.heads_shape)
            rotations.append(partial(_run_rotation, attention, stage.rotary, heads))
    if rotations:
        check(
            "The compiled rotary embedding",
            [rotary.rotate_forward, rotary.rotate_backward],
            partial(_run_each, rotations),
        )
    if shapes := _rotated_shapes([*stages, *teacher_stages]):
        check(
            "The compiled rotary embedding",
            [rotate_halves],
            partial(_run_rotate_halves, [normal(tokens, *shape) for shape in shapes]),
        )
    if last_stage.post_process:
        _check_lm_head(last_stage, tokens, needs_entropy)
    expert_shapes = list(chain(*map(_expert_shapes, models)))
    if expert_shapes and _has_grouped_kernel(device, expert_shapes):
        outputs, inputs = expert_shapes[0]
        check(
            "The grouped matmul",
            [matmul.grouped_product, matmul.add_grouped_products],
            partial(_run_grouped, normal(tokens, inputs), normal(4, outputs, inputs)),
        )


def check_divergence_kernels(
    stage: Stage, teacher_stage: Stage, rows: int, reverse: bool, max_tokens: int
) -> None:
    """For the last stages of the policy and the teacher, whose heads share so many rows."""
    tokens = _checked_tokens(max_tokens)
    heads = [_random_head(one, tokens, rows) for one in (stage, teacher_stage)]
    approve(
        "The compiled divergence",
        [divergence.block_sums, divergence.block_gradient],
        partial(_run_divergence, heads[0], heads[1], reverse),
        stage.topology.device,
    )


def _checked_tokens(max_tokens: int) -> int:
    return min(max(max_tokens, _FEWEST_TOKENS), _MOST_TOKENS)


def _check_lm_head(stage: Stage, tokens: int, needs_entropy: bool) -> None:
    tp_rank = stage.topology.tp.rank()
    rows = lm_head.unpadded_rows(stage.head_weight, stage.architecture.vocab, tp_rank)
    approve(
        "The compiled LM head",
        [lm_head.block_sums, lm_head.block_gradient],
        partial(_run_lm_head, *_random_head(stage, tokens, rows), needs_entropy),
        stage.topology.device,
    )


def _random_head(stage: Stage, tokens: int, rows: int) -> divergence.HeadInput:
    """It compiles what the stage's own head would, with that many rows."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device=stage.topology.device)
    # Each width of block is compiled once. There are two: a whole block, and the last one.
    rows = min(max(rows, 1), lm_head.WIDEST_BLOCK + rows % lm_head.WIDEST_BLOCK)
    # Logits this large make a few tokens likely, without which the softmax would hardly count.
    width = stage.head_weight.size(1)
    hidden = normal(tokens, width) * 4 * width**-0.5
    # Of the stage's transform, only whether it has a soft cap changes what is compiled.
    transform = lm_head.PLAIN_LOGITS
    if stage.logit_transform.soft_cap is not None:
        transform = lm_head.LogitTransform(soft_cap=_TIGHT_SOFT_CAP)
    return divergence.HeadInput(hidden, normal(rows, width), transform)


def _swiglu_widths(stages: Sequence[Stage]) -> list[int]:
    """Dense layers, experts and shared experts may each have their own."""
    model = stages[0].architecture
    if isinstance(model, MegatronArchitecture):
        if model.experts:  # TP splits a dense MLP, but not an expert.
            return [model.ffn]
        return [model.ffn // stages[0].topology.tp.size()]
    widths: set[int] = set()
    for stage in stages:
        widths.update(filter(None, map(swiglu_width, stage.modules())))
    return sorted(widths)


def _rotated_shapes(stages: Sequence[Stage]) -> list[tuple[int, int]]:
    """[heads, dim] of the queries and the keys that transformers' layers rotate with our kernel."""
    shapes = set()
    for stage in stages:
        if not isinstance(stage, TransformersStage):
            continue
        for index, layer in zip(stage.layer_range, stage.layers, strict=True):
            structure = stage.architecture.layer_sizes(index)
            modules = map(layer.get_submodule, structure.attention_modules)
            if structure.attention and any(map(has_fused_rotation, modules)):
                sizes = structure.attention
                split = structure.head_split(stage.topology.tp.size())
                for heads in (sizes.heads, sizes.kv_heads):
                    # KV heads that TP does not divide are gathered, and rotated on every rank.
                    shapes.add((heads if heads % split else heads // split, sizes.key_dim))
    return sorted(shapes)


def _expert_shapes(stages: Sequence[Stage]) -> list[tuple[int, ...]]:
    """The shapes of one expert's matrices. A rank that holds only dense layers has none."""
    model = stages[0].architecture
    if isinstance(model, MegatronArchitecture):
        return [(model.ffn, model.hidden)] if model.experts else []
    assert isinstance(model, TransformersArchitecture)
    shapes = set()
    for index in chain(*(stage.layer_range for stage in stages)):
        layer = model.layer_sizes(index)
        for name, shape in layer.shapes.items():
            if layer.is_expert_weight(name) and len(shape) == 3:  # The others are biases.
                shapes.add(shape[1:])
    return sorted(shapes)


def _has_grouped_kernel(device: torch.device, shapes: list[tuple[int, ...]]) -> bool:
    is_aligned = all(size % 8 == 0 for size in chain(*shapes))  # The kernel needs aligned rows.
    if device.type != "cuda" or not is_aligned:
        return False
    return torch.cuda.get_device_capability()[0] in _GPUS_WITH_GROUPED_KERNEL


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, followed by the gradients of the inputs."""
    output_grads = [output.detach().sin() for output in outputs]  # Any varied values would do.
    return [*outputs, *torch.autograd.grad(outputs, inputs, output_grads)]


def _run_each(runs: Sequence[Callable[[], list[Tensor]]]) -> list[Tensor]:
    return [result for run in runs for result in run()]


def _run_products(left: Tensor, right: Tensor) -> list[Tensor]:
    total = torch.full((left.size(2), right.size(2)), 5.0, device=left.device)
    matmul.add_product(left[0].T, right[0], total)
    return [total, matmul.fp32_bmm(left.mT, right)]


def _run_swiglu(inputs: list[Tensor]) -> list[Tensor]:
    outputs = [swiglu.swiglu(gate_and_up.requires_grad_()) for gate_and_up in inputs]
    return _with_gradients(outputs, inputs)


def _run_rotation(
    attention: Attention, embedding: rotary.RotaryEmbedding, heads: Tensor
) -> list[Tensor]:
    angles = embedding(torch.arange(len(heads), device=heads.device))
    inputs = [heads.requires_grad_()]
    for module in attention.modules():
        if isinstance(module, HeadNorm) and module.weight.requires_grad:
            inputs.append(module.weight)
    return _with_gradients(attention.split_and_rotate(heads, angles), inputs)


def _run_rotate_halves(inputs: list[Tensor]) -> list[Tensor]:
    results = []
    for vectors in inputs:
        angles = vectors[:, :1].detach()
        rotated = rotate(vectors.requires_grad_(), angles.cos(), angles.sin())
        results += _with_gradients([rotated], [vectors])
    return results


def _run_lm_head(
    hidden: Tensor, weight: Tensor, transform: lm_head.LogitTransform, needs_entropy: bool
) -> list[Tensor]:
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
            hidden,
            weight,
            targets,
            vocab,
            temperature=0.7,
            needs_entropy=with_entropy,
            transform=transform,
        )
        outputs = [logprobs]
        if entropy is not None:
            outputs.append(entropy)
        results += _with_gradients(outputs, [hidden])
    return results


def _run_divergence(
    student: divergence.HeadInput, teacher: divergence.HeadInput, reverse: bool
) -> list[Tensor]:
    hidden = student.hidden.requires_grad_()
    values = divergence.target_divergences(student, teacher, reverse, temperature=0.7)
    return _with_gradients([values], [hidden])


def _run_grouped(rows: Tensor, matrices: Tensor) -> list[Tensor]:
    # This makes three groups of unequal sizes, and leaves the fourth empty.
    group_of_row = torch.arange(len(rows), device=rows.device) ** 2 % 7 % 3
    groups = matmul.RowGroups(group_of_row, len(matrices))
    output = matmul.grouped_product(rows, matrices.mT, groups)
    total = torch.ones_like(matrices, dtype=torch.float32)
    matmul.add_grouped_products(output, rows, groups, total)
    return [output, matmul.grouped_product(output, matrices, groups), total]
