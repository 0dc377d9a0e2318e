"""Running nemo-like or TRL in a process of its own, and reading back its steps."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from nemo_like.runtime.hardware import cpu_has_bf16

ON_GPU = torch.cuda.is_available()
HAS_BF16 = ON_GPU or cpu_has_bf16()  # Without it, fp32 is both sides' fastest.
HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED_MALLOC = {  # For TRL. nemo-like makes the first two settings itself.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def question_rows(data):
    """From a JSONL file, or from GSM8K on the hub."""
    if data:
        return [json.loads(line) for line in Path(data).read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train"))


def our_command(model, data, out, overrides):
    files = [f"model.name={model}", f"data.train={data}", f"run_dir={out}"]
    options = [*files, "parallel.dp=1", "logger=none", *overrides]
    return [sys.executable, HERE.parent / "train.py", *options]


def trl_command(model, data, out, settings):
    options = [f"--model={model}", f"--data={data}", f"--out={out}"]
    return [sys.executable, HERE / "trl_run.py", *options, f"--settings={json.dumps(settings)}"]


def run_ours(rows, overrides, model=MODEL):
    return _run(rows, lambda data, out: our_command(model, data, out, overrides), os.environ)


def run_trl(rows, settings, model=MODEL):
    env = {**os.environ, **TUNED_MALLOC}
    return _run(rows, lambda data, out: trl_command(model, data, out, settings), env)


def _run(rows, command, env):
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "rows.jsonl"), Path(folder, "run")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        done = subprocess.run(command(data, out), env=env, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
