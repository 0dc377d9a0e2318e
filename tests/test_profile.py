"""The figures and the trace that tell where a step's time goes."""

import gzip
import json

import pytest
from safetensors.torch import load_file

from tests.conftest import LENGTHS
from tests.harness import layout


def test_the_chosen_step_is_traced_on_each_rank(train):
    folder = train("trainer.profile_step=2", *layout("pp=2")).run_dir / "profile"
    traces = sorted(folder.glob("*.json.gz"))
    assert [path.name for path in traces] == [f"step-000002-rank-{n}.json.gz" for n in (0, 1)]
    for path in traces:
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert any(event["name"] == "aten::mm" for event in events)
    assert "aten::mm" in (folder / "step-000002-rank-1.txt").read_text()


def test_flops_follow_from_the_weights_and_the_lengths(train, model_dir):
    row = train("trainer.max_steps=1", "trainer.peak_tflops=0.5", "parallel.dp=2").steps[0]
    weights = load_file(model_dir / "model.safetensors")
    linear = sum(weight.numel() for name, weight in weights.items() if "proj.weight" in name)
    width = sum(len(weight) for name, weight in weights.items() if "q_proj.weight" in name)
    head = weights["model.embed_tokens.weight"].numel() * row["train/target_tokens"]
    flops = 6 * (head + sum(linear * length + width * length**2 for length in LENGTHS[:6]))
    assert row["train/flops"] == pytest.approx(flops)
    assert row["train/flops_per_s"] == pytest.approx(flops / row["time/step_s"])
    assert row["train/mfu"] == pytest.approx(row["train/flops_per_s"] / 1e12)
    adapted = train("trainer.max_steps=1", "lora.rank=2", "run_dir=lora").steps[0]
    frozen = 2 * (head + linear * sum(LENGTHS[:6]))  # These weights get no gradient.
    assert adapted["train/flops"] == pytest.approx(flops - frozen) and "train/mfu" not in adapted
