"""`algorithm.max_new_tokens=null`: a completion may have all the room that its prompt leaves."""

import json

import numpy as np
import pytest
import torch

from tests import reference, rewards
from tests.harness import layout, read_jsonl
from tests.test_grpo import PROMPTS, TEMPERATURE, as_row, grpo, recorded_steps  # noqa: F401

CONTEXT = 31  # The longest prompt leaves one token.
OPEN = "algorithm.max_new_tokens=null"
SHORT_PROMPTS = [prompt for prompt in PROMPTS if len(prompt) < 24]


def dr_grpo_with_overlong_penalty(model, groups):
    losses = []
    for row, group in groups.items():
        room = CONTEXT - len(PROMPTS[row])
        penalties = [max(0, len(ids) - room / 2) / (room / 2) for ids in group]
        scores = torch.tensor([rewards.mean_id(ids) for ids in group]) - torch.tensor(penalties)
        for ids, advantage in zip(group, scores - scores.mean(), strict=True):
            new = reference.logprobs(model, as_row(row, ids), TEMPERATURE)
            losses.append(-advantage * (new - new.detach()).exp().sum())
    return sum(losses) / (len(losses) * CONTEXT)


def test_completions_fill_the_context_and_a_resume_keeps_it(train, grpo, tmp_path):  # noqa: F811
    stops = [2, 3, 4]
    folder = reference.make_model(
        tmp_path / "short", max_position_embeddings=CONTEXT, eos_token_id=stops
    )
    options = [*grpo, OPEN, f"model.name={folder}", "algorithm.overlong_fraction=0.5"]
    options += ["algorithm.average=constant", "algorithm.scale_advantages=false"]
    train(*options, "trainer.stop_after=2", *layout("pp=2"))
    run = train(*options, "algorithm.kv_cache_gb=0", *layout("dp=1"))
    steps = recorded_steps(tmp_path)
    stopped = []
    for step in steps:
        for row, group in step.items():
            for ids in group:
                length = len(PROMPTS[row] + ids)
                assert length == CONTEXT or (length < CONTEXT and ids[-1] in stops)
                stopped.append(ids[-1] in stops)
    assert 0 < np.mean(stopped) < 1
    history = reference.train(reference.load(folder), steps, 1e-3, dr_grpo_with_overlong_penalty)
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, history, rtol=1e-4, atol=1e-6)

    fewer_prompts = ["algorithm.max_new_tokens=8", "data.overlong=drop"]
    refusal = train(*options, *fewer_prompts, *layout("dp=1"), status=2).output
    assert "is not the data" in refusal and "algorithm.max_new_tokens: None -> 8" in refusal


def evaluate(train, *overrides):
    run = train(*overrides, OPEN, "data.max_length=24", "task=eval", *layout("dp=1"))
    assert "dropped, because they are longer than 23 tokens" in run.output
    return run


def assert_logs_the_lengths(run, completions):
    cut_off = [ids[-1] != reference.EOS for ids in completions]
    [metrics] = run.metrics
    assert metrics["val/length_mean"] == pytest.approx(np.mean(list(map(len, completions))))
    assert 0 < metrics["val/truncated"] == pytest.approx(np.mean(cut_off))


def test_validation_decodes_as_far_as_transformers(train, grpo, model_dir):  # noqa: F811
    model, completions = reference.load(model_dir), []
    for prompt in SHORT_PROMPTS:
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        output = model.generate(ids, attention_mask=mask, do_sample=False, max_length=24)
        completions.append(output[0, len(prompt) :].tolist())
    assert_logs_the_lengths(evaluate(train, *grpo), completions)


def test_on_policy_distillation_fills_max_length(train, grpo, distill):  # noqa: F811
    run = evaluate(train, *distill, "algorithm.on_policy=true", grpo[1])
    records = read_jsonl(run.run_dir / "completions.jsonl")
    completions = [json.loads(record["completion"]) for record in records]
    for prompt, ids in zip(SHORT_PROMPTS, completions, strict=True):
        assert len(prompt + ids) == 24 or (len(prompt + ids) < 24 and ids[-1] == reference.EOS)
    assert_logs_the_lengths(run, completions)
