"""task=verify passes transformers' layers where they are right, and catches them where not."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig

from nemo_like.config.model import ModelConfig
from nemo_like.models.skeleton import build_skeleton
from nemo_like.models.source import open_model
from nemo_like.verify.near_ties import ChooseRunnersUp, MisrouteNearTies
from nemo_like.verify.plain_loading import load_plain_model
from tests import harness, released
from tests.harness import layout
from tests.models.small import save_small
from tests.test_grpo import grpo  # noqa: F401

LORA = ["lora.rank=2", "lora.tokens=[3,60,300]"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's override. The last two have a vision tower."""
    overrides = {}
    for model_type in ("deepseek_v3", "gpt_oss", "qwen3_5_moe", "gemma3"):
        folder = save_small(model_type, tmp_path_factory.mktemp(model_type))
        overrides[model_type] = f"model.name={folder}"
    return overrides


def _verify_all(jobs):
    from nemo_like.training.job import prepare_job
    from nemo_like.training.ranks import on_all_ranks
    from nemo_like.verify.steps import verify_jobs

    prepared = []
    for overrides in jobs:
        config = harness.compose("task=verify", *overrides)
        algorithm = config.algorithm.for_verify(False)
        prepared.append(prepare_job(replace(config, algorithm=algorithm)))
    on_all_ranks(prepared[0], partial(verify_jobs, prepared))


def verify_all(folder, common, jobs):
    """In one launch, so they have the same layout. A mismatch makes it fail."""
    jobs = [[*common, *overrides] for overrides in jobs]
    output = harness.Launch(partial(_verify_all, jobs), common, folder).finish().output
    assert output.count("worst gradient error") == len(jobs) and "Verified" in output
    return output


def test_right_jobs_pass(base, grpo, models, tmp_path):  # noqa: F811
    jobs = [
        [models["deepseek_v3"], "precision=bf16", *grpo],
        [models["gpt_oss"], "model.router_aux_coef=0.5", "optim.weight_decay=0.1"],
        [models["qwen3_5_moe"], "precision=bf16"],
        [models["gemma3"], *LORA, *grpo, "algorithm.kl_coef=0.1"],
    ]
    verify_all(tmp_path, [*base, "verify.steps=2", *layout("tp=2")], jobs)


def _forget_the_soft_cap_and_the_sinks():
    from nemo_like.engine.layers.transformers_stage import attention

    options = attention.AttentionOptions
    attention.AttentionOptions = lambda scale, window, *_: options(scale, window)


def _forget_to_sum_over_tp():
    from nemo_like.engine.layers.transformers_stage.stage import TransformersStage

    TransformersStage.finish_gradients = lambda self: None


def _plant(fault):
    """The check before step 1 would find the fault first."""
    from nemo_like.verify import steps

    steps.check_models = lambda *_: None
    fault()


@pytest.mark.parametrize(
    ("model_type", "settings", "fault"),
    [
        ("gemma2", "precision=fp32", _forget_the_soft_cap_and_the_sinks),
        ("deepseek_v3", "precision=bf16 tp=2", _forget_to_sum_over_tp),
    ],
)
def test_a_planted_fault_fails_on_the_shrunk_model(train, tmp_path, model_type, settings, fault):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    options = ["task=verify", "verify.shrink=true", "verify.steps=1", "model.name=./model"]
    output = train(*options, *layout(settings), prepare=partial(_plant, fault), status=1).output
    assert "Shrunk to 2 layers" in output and "MISMATCH" in output


@pytest.mark.parametrize(
    ("model_type", "quantise"),
    [
        ("qwen3_moe", partial(released.quantise_fp8, block=(8, 8))),
        ("gemma3", partial(released.quantise_fp8, block=(8, 8))),
        ("gpt_oss", released.quantise_mxfp4),
        ("qwen3_5", lambda folder: folder),
        ("gemma4", lambda folder: folder),
        ("mistral3", lambda folder: folder),
    ],
)
def test_the_reference_is_the_text_model_dequantised(tmp_path, model_type, quantise):
    folder = released.write_model(tmp_path / "model", model_type)
    expected = released.text_tensors(quantise(folder))
    source = open_model(ModelConfig(str(folder)), tmp_path, weights=True)
    loaded = load_plain_model(source, torch.float32).state_dict()
    assert loaded.keys() == build_skeleton(source.hf_config).state_dict().keys()
    torch.testing.assert_close(loaded, {name: expected[name] for name in loaded})


@pytest.mark.parametrize("to_scores", [torch.clone, torch.sigmoid, partial(torch.softmax, dim=-1)])
def test_only_nearly_tied_choices_are_misrouted(to_scores):
    logits = torch.tensor([[2.0, 1.0, 0.99, -3.0], [-2.0, 1.0, -1.0, 0.1]])
    with MisrouteNearTies():
        _, experts = torch.topk(to_scores(logits), k=2, dim=-1, sorted=False)
    assert experts.sort().values.tolist() == [[0, 3], [1, 3]]
    with ChooseRunnersUp():
        weights, experts = torch.topk(to_scores(logits), k=2, dim=-1, sorted=False)
    assert experts.sort().values.tolist() == [[0, 2], [1, 3]]
    assert torch.equal(weights, to_scores(logits).gather(1, experts))


def test_a_near_tie_between_two_groups_also_misroutes_an_expert():
    groups = torch.tensor([[1.0, 1.001], [2.0, -1.0]])
    experts = torch.tensor([[3.0, 2.0, 1.0, -1.0]] * 2)
    with MisrouteNearTies():
        assert groups.topk(1).indices.tolist() == [[0], [0]]
        assert experts.topk(2).indices.tolist() == [[0, 3], [0, 1]]
