"""The newest Python trains the demo, and goes on with runs that the tests' own Python saved."""

import os
import platform

import pytest
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from tests import reference, rewards
from tests.cluster.programs import run
from tests.harness import ROOT, layout, read_jsonl, write_jsonl

pytestmark = pytest.mark.newest_python

NEWEST = ROOT / ".venv-newest" / "bin"


def train_on_newest(folder, *overrides):
    # The tests have a private XDG_CACHE_HOME, in which the model would be downloaded again.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_CACHE": HF_HUB_CACHE}
    return run(NEWEST / "nemo-like", *overrides, cwd=folder, env=environment)


def test_the_demo_learns(tmp_path):
    train_on_newest(tmp_path, "experiment=demo", "run_dir=demo")
    rows = read_jsonl(tmp_path / "demo" / "metrics.jsonl")
    assert rows[0]["val/loss"] > 1 and rows[-1]["val/loss"] < 0.05
    assert (tmp_path / "demo" / "hf" / "model.safetensors").exists()


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_resumed_run_equals_an_unbroken_one(algorithm, base, train, tmp_path):
    job = [*layout("dp=2"), "logger=offline"]
    if algorithm == "grpo":
        prompts = [{"input_ids": [3 + n, 5, 7]} for n in range(18)]
        job += [
            "algorithm=grpo",
            f"data.train={write_jsonl(tmp_path / 'prompts.jsonl', prompts)}",
            f"algorithm.rewards=[{rewards.__file__}:dense]",
            "algorithm.average=token",
            "algorithm.group_size=4",
            "algorithm.max_new_tokens=6",
        ]
    unbroken = train(*job, "run_dir=unbroken")
    resumed = train(*job, "trainer.stop_after=1")

    assert "Resuming from step 1" in train_on_newest(tmp_path, *base, *job)
    log = (resumed.run_dir / "train.log").read_text()
    assert f"Python {platform.python_version()}" in log and "Python 3.13" in log
    assert len(resumed.steps) == 3
    for row, expected in zip(resumed.steps, unbroken.steps, strict=True):
        assert expected["train/grad_norm"] > 0
        for metric in ("train/lr", "train/tokens", "train/loss", "train/grad_norm"):
            assert row[metric] == pytest.approx(expected[metric], rel=1e-4, abs=1e-6), metric
    weights = [reference.load(each.run_dir / "hf").state_dict() for each in (resumed, unbroken)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
