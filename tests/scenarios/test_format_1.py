"""Runs that the release of format 1 saved resume and export. tests/format_1/ holds small ones."""

import tarfile

import numpy as np
import pytest
import torch
from peft import PeftModel

from tests import harness, reference
from tests.format_1.make_runs import COMMON, RUNS
from tests.harness import ROOT, read_jsonl


@pytest.fixture
def resume(tmp_path):
    with tarfile.open(ROOT / "tests/format_1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")

    def resume(name, *overrides, status=0):
        command = [*COMMON, *RUNS[name], f"run_dir={name}", *overrides]
        return harness.start(tmp_path, *command).finish(status)

    return resume


@pytest.mark.parametrize("name", ["sft", "lora", "grpo"])
def test_a_run_goes_on_as_it_would_have_under_its_own_defaults(resume, tmp_path, name):
    """Since then the limit on length, the rates, the demo rows and DAPO's updates have changed."""
    first = resume(name, "trainer.stop_after=2")  # What is kept must outlast the first resume.
    assert "kv_cache_gb" not in first.output
    run, unbroken = resume(name), read_jsonl(tmp_path / f"{name}.jsonl")
    assert "Resuming from step 2" in run.output and len(run.steps) == len(unbroken) == 3
    for row, expected in zip(run.steps, unbroken, strict=True):
        for metric in ("train/lr", "train/tokens", "train/loss", "train/grad_norm"):
            assert row[metric] == pytest.approx(expected[metric], rel=1e-4, abs=1e-6), metric
    exported, source = (reference.load(tmp_path / folder) for folder in (f"{name}/hf", "model"))
    assert any(
        not torch.equal(*pair)
        for pair in zip(exported.parameters(), source.parameters(), strict=True)
    )


def test_a_key_that_the_user_now_sets_takes_effect(resume):
    run = resume("grpo", "optim.lr=1e-6", "algorithm.baseline=leave_one_out")
    assert run.steps[-1]["train/lr"] == 1e-6
    assert "Changed algorithm.baseline: unset -> leave_one_out" in run.output


def test_rows_that_now_make_several_samples_finish_their_epoch(resume, tmp_path):
    """Each row that the first step left is trained once, and each turn with its reasoning."""
    run, unbroken = resume("retokenised"), read_jsonl(tmp_path / "retokenised.jsonl")
    rows = read_jsonl(tmp_path / "turns.jsonl")
    order = np.random.default_rng([0, 0]).permutation(len(rows))

    def targets(row):
        if "answer" in row:
            return len(row["answer"]) + 1
        return 2 * (len("<think>hm</think>") + len(row["messages"][1]["content"]) + 1)

    assert run.steps[0]["train/loss"] == unbroken[0]["train/loss"]
    trained = sum(row["train/target_tokens"] for row in run.steps[1:])
    assert trained == sum(targets(rows[index]) for index in order[3:])
    assert (run.run_dir / "hf/model.safetensors").exists()
    assert "already finished" in resume("retokenised").output


def test_other_data_is_still_refused(resume, tmp_path):
    newer_key = 'data.prompt_format="Q: {prompt}"'
    output = resume("retokenised", "data.prompt_suffix=x", newer_key, status=2).output
    assert "is not the data" in output
    assert "data.prompt_format: unset -> Q: {prompt}; data.prompt_suffix: " in output
    harness.write_jsonl(tmp_path / "turns.jsonl", read_jsonl(tmp_path / "turns.jsonl")[1:])
    assert "turns.jsonl was written later" in resume("retokenised", status=2).output


@pytest.mark.parametrize("name", ["sft", "lora", "grpo"])
def test_a_checkpoint_exports(resume, tmp_path, name):
    harness.start(tmp_path, "task=export", f"run_dir={name}", "model.name=model").finish()
    exported, source = (reference.load(tmp_path / folder) for folder in (f"{name}/hf", "model"))
    ids = torch.arange(20)[None]
    assert not torch.equal(exported(ids).logits, source(ids).logits)
    if name == "lora":
        adapted = PeftModel.from_pretrained(source, tmp_path / "lora/hf/adapter")
        torch.testing.assert_close(adapted(ids).logits, exported(ids).logits)


def test_the_same_data_under_another_spelling_or_folder_resumes(resume, tmp_path):
    resume("retokenised", "data.train=./turns.jsonl", "trainer.stop_after=2")
    (tmp_path / "moved").mkdir()
    (tmp_path / "turns.jsonl").rename(tmp_path / "moved/turns.jsonl")
    assert "Finished" in resume("retokenised", "data.train=moved/turns.jsonl").output


def test_the_old_cache_vouches_for_rows_that_were_written_again(resume, tmp_path):
    harness.write_jsonl(tmp_path / "again.jsonl", read_jsonl(tmp_path / "turns.jsonl"))
    assert "is not the data" in resume("retokenised", "data.train=again.jsonl", status=2).output
    assert "Finished" in resume("retokenised", "data.train=again.jsonl", "cache_dir=cache").output
