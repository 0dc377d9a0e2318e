"""`task=preview` through the command line."""

import re
import shutil
import subprocess
import sys

from tests import harness
from tests.data.samples import numbered


def test_a_preview_needs_neither_weights_nor_megatron(tiny, save, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"question": "Hi\x1b", "answer": "Yo"}, *numbered(149), {"text": "long" * 20}]
    overrides = "model.name=model", f"data.train={save(rows)}", "data.max_length=40", "run_dir=run"
    command = [sys.executable, "-X", "importtime", harness.ROOT / "train.py", "task=preview"]
    done = subprocess.run([*command, *overrides], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "transformers" in imported and not imported & {"megatron.core", "datasets"}

    assert "Hi\\x1b<|im_end|>\n<|im_start|>assistant\n[[Yo<|im_end|>]]" in done.stdout
    assert "1 of 151 rows truncated to 40 tokens" in done.stdout
    assert "train 151 850 4 5 6 26 40 40.0%" in " ".join(done.stdout.split())
    saved = harness.read_jsonl(tmp_path / "run" / "preview.jsonl")
    ids = tiny.tokenizer().encode("q98a<|im_end|>")
    assert len(saved) == 100 and saved[99] == {"input_ids": ids, "labels": [-100] * 3 + ids[3:]}


def test_a_preview_of_prompts(tiny, save, tmp_path):
    data = save([{"question": "Hi", "answer": "Yo", "level": 2}])
    overrides = "task=preview", "algorithm=grpo", "model=tiny", f"data.train={data}", "run_dir=run"
    run = harness.start(tmp_path, *overrides).finish()
    assert "assistant\n\nRewards also get: {'answer': 'Yo', 'level': 2}" in run.output
    (saved,) = harness.read_jsonl(run.run_dir / "preview.jsonl")
    assert tiny.tokenizer().decode(saved["input_ids"]).endswith("<|im_start|>assistant\n")
    assert set(saved["labels"]) == {-100}


def test_a_preview_of_pairs_shows_both_sides(save, tmp_path):
    data = save([{"question": "Hi", "chosen": "Yes", "rejected": "No"}])
    overrides = "task=preview", "algorithm=dpo", "model=tiny", f"data.train={data}", "run_dir=run"
    run = harness.start(tmp_path, *overrides).finish()
    assert re.search(r"chosen.*\[\[Yes<.*rejected.*\[\[No<", run.output, re.DOTALL)
    saved = harness.read_jsonl(run.run_dir / "preview.jsonl")
    assert [record["side"] for record in saved] == ["chosen", "rejected"]
