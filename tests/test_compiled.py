"""The real torch.compile on our kernels: right, whole, and compiled once for all lengths.

On a CPU it generates C++ and not Triton, but traces and guards in the same way.
"""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from nemo_like.engine.layers import divergence, kernel_check, lm_head, matmul, swiglu
from nemo_like.engine.layers.attention import rotary
from nemo_like.engine.layers.fast_kernel import relative_error
from nemo_like.engine.layers.transformers_stage.rotary import rotate_halves
from nemo_like.interfaces import Objective
from tests import reference
from tests.harness import on_ranks, write_jsonl
from tests.simulated_gpu import state
from tests.test_families import make
from tests.test_generation import SAMPLING, generate_each
from tests.test_packing_and_loss import as_samples

pytestmark = pytest.mark.compiler

KERNELS = [
    *(swiglu.swiglu_forward, swiglu.swiglu_backward),
    *(lm_head.block_sums, lm_head.block_gradient),
]
ROTATIONS = {
    "auto": [rotary.rotate_forward, rotary.rotate_backward],
    "transformers": [rotate_halves],
}


def _terms(targets):
    return {"train/loss": -(targets.logprobs + 0.1 * targets.entropy).sum()}


def _graphs_before_and_after_work(implementation, engine):
    stage = engine.stages[-1]
    if stage.topology.device.type == "cpu":  # Only on a GPU does a job run the check itself.
        lm_head.BLOCK_ELEMENTS["cpu"] = lm_head.BLOCK_ELEMENTS["cuda"]
        for kernel in (matmul.add_product, matmul.fp32_bmm):  # Their fast forms need CUDA.
            kernel._fast = kernel._plain
        kernel_check.check_fast_kernels(engine.stages, 4096, needs_entropy=True)
    at_start = counters["stats"]["unique_graphs"]
    objective = Objective(_terms, 0.9, needs_entropy=True)
    engine.trainer.begin_step(1e-3)
    for lengths in ([2], [3], [16], [32], [5, 60], [101], [700, 300], [1000] * 5):
        samples = as_samples(reference.make_rows(lengths))
        engine.trainer.update(engine.trainer.place(samples), objective)
        engine.logprobs(samples)
    generate_each([(2, SAMPLING)], engine)
    approved = all(kernel.approved for kernel in KERNELS + ROTATIONS[implementation])
    return approved, dict(counters["graph_break"]), at_start, counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("name", "implementation", "more"),
    [("qwen3", "auto", []), ("qwen2", "auto", ["lora.rank=2"]), ("qwen3", "transformers", [])],
)
def test_the_start_up_check_compiles_all_that_a_job_needs(
    base, tmp_path, device, name, implementation, more
):
    if state.device.installed:
        pytest.skip("the simulated device has no compiler")
    folder = make(name, tmp_path, num_hidden_layers=2)
    options = [f"model.name={folder}", f"device={device}", "precision=bf16", "parallel.dp=1", *more]
    options += ["algorithm=grpo", "algorithm.entropy_coef=0.1", "packing.max_tokens=8192"]
    options.append(f"data.train={write_jsonl(tmp_path / 'rows.jsonl', [{'input_ids': [5, 6]}])}")
    options.append(f"model.implementation={implementation}")
    [(approved, breaks, at_start, at_end)] = on_ranks(
        partial(_graphs_before_and_after_work, implementation), *base, *options
    )
    assert approved and not breaks
    assert at_start == at_end == 8  # Both ways: SwiGLU, rotation, and the head's two kinds.


def _graphs_before_and_after_distilling(engine):
    from nemo_like.training.ranks import make_algorithm

    stage, teacher = engine.stages[-1], engine.model.teacher
    if stage.topology.device.type == "cpu":
        lm_head.BLOCK_ELEMENTS["cpu"] = lm_head.BLOCK_ELEMENTS["cuda"]
        kernel_check.check_divergence_kernels(
            stage, teacher.stages[-1], reference.VOCAB, teacher.reverse, 4096
        )
    at_start = counters["stats"]["unique_graphs"]
    algorithm = make_algorithm(engine.job, 1)
    engine.trainer.begin_step(1e-3)
    for lengths in ([2], [3], [5, 60], [700, 300]):
        samples = as_samples(reference.make_rows(lengths))
        algorithm.update(samples, engine.models, engine.trainer)
        engine.model.divergences(samples, 0.5)
    approved = divergence.block_sums.approved and divergence.block_gradient.approved
    return approved, dict(counters["graph_break"]), counters["stats"]["unique_graphs"] - at_start


def test_the_start_up_check_compiles_the_divergence(base, distill, device):
    if state.device.installed:
        pytest.skip("the simulated device has no compiler")
    options = [f"device={device}", "precision=bf16", "parallel.dp=1", "packing.max_tokens=8192"]
    [(approved, breaks, new_graphs)] = on_ranks(
        _graphs_before_and_after_distilling, *base, *distill, *options
    )
    assert approved and not breaks and not new_graphs


@pytest.mark.in_process
def test_one_compilation_of_the_lm_head_serves_every_scale_and_soft_cap(device, monkeypatch):
    if state.device.installed:
        pytest.skip("the simulated device has no compiler")
    torch.manual_seed(0)
    hidden = torch.randn(40, 16, dtype=torch.bfloat16, device=device).requires_grad_()
    weight = torch.randn(200, 16, dtype=torch.bfloat16, device=device)
    tokens = torch.arange(40, device=device)

    def results(count, scale, soft_cap):
        transform = lm_head.LogitTransform(scale, soft_cap)
        outputs = lm_head.target_logprobs(
            hidden[:count], weight, tokens[:count], 200, 0.7, True, transform=transform
        )
        return [*outputs, *torch.autograd.grad(sum(outputs).sum(), hidden)]

    cases = [(40, 0.5, 3.0), (17, 2.0, 8.0)]
    expected = [results(*case) for case in cases]
    for kernel in (lm_head.block_sums, lm_head.block_gradient):
        monkeypatch.setattr(kernel, "approved", {(hidden.device, hidden.dtype)})
    graphs_before = counters["stats"]["unique_graphs"]
    for case, plain in zip(cases, expected, strict=True):
        assert relative_error(results(*case), plain) < 0.01
    assert counters["stats"]["unique_graphs"] - graphs_before == 2
