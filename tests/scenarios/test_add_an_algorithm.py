"""docs/add-an-algorithm.md works as written, and its algorithm is exact in every layout."""

import shutil

import numpy as np
import pytest
import torch

from tests import reference, rewards
from tests.harness import ROOT, layout, read_jsonl, write_jsonl
from tests.manual import code_blocks, run_block
from tests.test_grpo import PROMPTS, as_row, recorded_steps

EXAMPLE = ROOT / "examples/online_dpo.py"
BETA = 0.3


@pytest.fixture
def online_dpo(tmp_path):
    """Overrides for three steps of three prompts. The file's name is not a module's."""
    path = shutil.copy(EXAMPLE, tmp_path / "my-dpo.py")
    rows = [{"input_ids": prompt, "row": row} for row, prompt in enumerate(PROMPTS)]
    return [
        f"algorithm={path}:OnlineDpo",
        f"algorithm.beta={BETA}",
        f"data.train={write_jsonl(tmp_path / 'prompts.jsonl', rows)}",
        f"algorithm.rewards=[{rewards.__file__}:recorded]",
        "algorithm.group_size=4",
        "algorithm.max_new_tokens=14",
        "trainer.batch_size=3",
        "packing.max_tokens=null",
        "data.max_length=44",
    ]


def plain_online_dpo(model_dir):
    start = reference.load(model_dir)

    def log_ratio(model, row):
        return (reference.logprobs(model, row) - reference.logprobs(start, row).detach()).sum()

    def loss(model, groups):
        margins = []
        for row, group in groups.items():
            best, worst = max(group, key=rewards.mean_id), min(group, key=rewards.mean_id)
            margins.append(
                log_ratio(model, as_row(row, best)) - log_ratio(model, as_row(row, worst))
            )
        return -(BETA * torch.stack(margins)).sigmoid().log().mean()

    return loss


def assert_equal_to_plain_torch(run, model_dir, folder):
    model = reference.load(model_dir)
    history = reference.train(model, recorded_steps(folder), 1e-3, plain_online_dpo(model_dir))
    assert len(history) == 3
    reference.assert_same_history(run.steps, history)
    trained = reference.load(run.run_dir / "hf")
    reference.assert_same_tensors(trained.state_dict(), model.state_dict())


@pytest.mark.parametrize("settings", ["pp=2 dp=2", "tp=2 cp=2 partition=round_robin"])
def test_updates_equal_plain_torch(train, online_dpo, model_dir, tmp_path, settings):
    run = train(*online_dpo, *layout(settings))
    assert_equal_to_plain_torch(run, model_dir, tmp_path)
    assert [row["train/pairs"] for row in run.steps] == [3, 3, 3]
    assert [row["train/valid_sequences"] for row in run.steps] == [6, 6, 6]
    assert run.steps[0]["train/margin"] == pytest.approx(0, abs=1e-5)


def test_it_resumes_in_another_layout(train, online_dpo, model_dir, tmp_path):
    train(*online_dpo, "trainer.stop_after=1", *layout("dp=2"))
    run = train(*online_dpo, *layout("packing=padded"))
    assert_equal_to_plain_torch(run, model_dir, tmp_path)


def test_a_step_without_pairs_makes_no_update(train, online_dpo):
    constant = f"algorithm.rewards=[{rewards.__file__}:constant]"
    for row in train(*online_dpo, constant, *layout("dp=2")).steps:
        assert (row["train/pairs"], row["train/loss"], row["train/grad_norm"]) == (0, 0, 0)


def test_the_page_quotes_the_example_and_its_commands_run(tmp_path):
    *excerpts, verify, train = code_blocks("add-an-algorithm.md")
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 80
    for excerpt in excerpts:
        assert excerpt.code in source

    shutil.copytree(EXAMPLE.parent, tmp_path / "examples")
    assert "Verified" in run_block(verify, tmp_path)
    run_block(train, tmp_path)
    before_training, *steps = read_jsonl(tmp_path / "trial/metrics.jsonl")
    assert "val/reward" in before_training
    assert len(steps) == 2
    assert all(step["train/pairs"] > 0 and step["train/grad_norm"] > 0 for step in steps)
    assert steps[0]["train/loss"] == pytest.approx(np.log(2))
