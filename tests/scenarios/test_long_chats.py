"""The default length, through the command line."""

import json
import shutil

from nemo_like.models.tiny import tiny_model
from tests import harness
from tests.data.samples import jsonl


def test_a_long_chat_that_fits_the_context_is_not_cut(tmp_path):
    model = shutil.copytree(tiny_model(tmp_path), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    rows = [{"question": "q", "answer": "a" * 3078}, {"text": "t" * 9000}]
    (tmp_path / "rows.jsonl").write_text(jsonl(rows))
    overrides = "task=preview", "model.name=model", "data.train=rows.jsonl", "run_dir=run"
    run = harness.start(tmp_path, *overrides).finish()
    samples = harness.read_jsonl(run.run_dir / "preview.jsonl")
    assert [len(sample["input_ids"]) for sample in samples] == [3100, 8192, 810]
    assert samples[0]["labels"][-2] == config["eos_token_id"]
