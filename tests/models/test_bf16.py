"""In bf16, each family stays about as close to fp32 as plain transformers does in bf16."""

import pytest
import torch

from tests import reference
from tests.harness import assemble, each_on_ranks, layout, own_pieces
from tests.models.families import BATCHES, DENSE
from tests.test_packing_and_loss import as_samples

# Each token goes to every expert, so that rounding cannot change the routing.
EVERY_EXPERT = {
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 4},
    "glm4_moe": {"num_experts_per_tok": 8},
    "gpt_oss": {"num_experts_per_tok": 4},
    "qwen3_5_moe_text": {"num_experts_per_tok": 4},
    "qwen3_next": {"num_experts_per_tok": 4},
    "mixtral": {"num_experts_per_tok": 4},
    "gemma4_moe": {"top_k_experts": 4},
}


def first_step(engine):
    metrics = engine.sft_step(as_samples(BATCHES[0]), lr=0.0)
    return metrics["train/loss"], own_pieces(engine, "grad")


def _plain_step(folder, dtype):
    model = reference.load(folder, dtype)
    loss = reference.sft_loss(model, BATCHES[0])
    return loss.item(), _as_vector(reference.gradients(model, loss))


def _as_vector(gradients):
    return torch.cat([gradients[name].flatten().float() for name in sorted(gradients)])


def assert_rounds_like_transformers(family, ranks):
    """`ranks` has what `first_step` gave on each rank."""
    loss, exact = _plain_step(family.folder, torch.float32)
    _, rounded = _plain_step(family.folder, torch.bfloat16)
    losses, pieces = zip(*ranks, strict=True)
    assert losses[0] == pytest.approx(loss, rel=1e-2)
    assert (_as_vector(assemble(pieces)) - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize(
    ("changes", "settings"), [({name: {} for name in DENSE}, "tp=2"), (EVERY_EXPERT, "tp=2 ep=2")]
)
def test_the_gradient_is_near_that_of_fp32(base, family, subtests, changes, settings):
    models = {name: family(name, **changes[name]) for name in changes}
    common = layout(f"{settings} precision=bf16 optim.clip_grad=0")
    jobs = {name: [*base, *model.overrides, *common] for name, model in models.items()}
    for name, ranks in each_on_ranks(first_step, jobs).items():
        with subtests.test(name):
            assert_rounds_like_transformers(models[name], ranks)


def _gradients_of_copies(engine):
    """Of one row, and of 128 copies of it. A power of two scales the loss without rounding."""
    gradients = []
    for copies in (1, 128):
        engine.sft_step(as_samples(reference.make_rows([32]) * copies), lr=0.0)
        gradients.append(own_pieces(engine, "grad"))
    return gradients


def test_rounding_does_not_build_up_over_a_long_microbatch(base, tmp_path, subtests):
    settings = layout("precision=bf16 optim.clip_grad=0 packing.max_tokens=4096")
    settings.append("packing.share_prompts=false")  # Or the copies would be computed once.
    jobs = {}
    for model_type in ("llama", "stablelm"):  # They have an RMS norm and a layer norm.
        folder = reference.make_model(tmp_path / model_type, model_type=model_type)
        jobs[model_type] = [*base, f"model.name={folder}", *settings]
    for model_type, ranks in each_on_ranks(_gradients_of_copies, jobs).items():
        once, copied = map(assemble, zip(*ranks, strict=True))
        with subtests.test(model_type):
            for name, gradient in once.items():
                assert (copied[name] - gradient).norm() < 0.02 * gradient.norm(), name
