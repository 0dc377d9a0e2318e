"""What a run says of itself: config.yaml, train.log, its best step and its model card."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard

from tests import harness, reference
from tests.runs import assert_identical, weights

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
SECRET = "hf_0123456789abcdef"
REWARD = """
import os

def noisy(completion_ids, **_):
    os.write(2, f"The key is {os.environ['JUDGE_API_KEY']}.\\n".encode())
    return [sum(ids) % 5 for ids in completion_ids]
"""


def log_of(run_dir):
    """Its lines without their times."""
    lines = (run_dir / "train.log").read_text().splitlines()
    assert all(re.match(TIME, line) for line in lines)
    return [line[20:] for line in lines]


def test_the_config_runs_the_run_again_from_another_folder(tmp_path):
    first, elsewhere = tmp_path / "first", tmp_path / "elsewhere"
    first.mkdir(), elsewhere.mkdir()
    harness.write_jsonl(first / "rows.jsonl", [{"question": "1+1?", "answer": "2"}] * 4)
    for name in ("by_file", "by_module"):
        (first / f"{name}.py").write_text(REWARD)
    env = {"JUDGE_API_KEY": SECRET}
    overrides = ["model=tiny", "algorithm=dr_grpo", "data.train=rows.jsonl", "logger=none"]
    overrides += ["algorithm.rewards=[by_file.py:noisy,by_module:noisy]", "algorithm.group_size=2"]
    overrides += ["algorithm.max_new_tokens=3", "trainer.batch_size=2", "precision=fp32"]
    overrides += ["data.validation=rows.jsonl", "checkpoint.best=val/reward"]
    run = harness.start(first, *overrides, "run_dir=run", env=env).finish()
    saved = yaml.safe_load((run.run_dir / "config.yaml").read_text())
    assert (saved["device"], saved["parallel"]["dp"], saved["optim"]["lr"]) == ("cpu", 1, 1e-6)

    config = ["--config-dir", str(run.run_dir), "--config-name", "config"]
    assert_identical(harness.start(elsewhere, *config, "run_dir=again", env=env).finish(), run)

    shares = [row["rollout/truncated"] for row in run.steps]
    assert re.findall(r"cut off (\d+%)", run.output) == [f"{share:.0%}" for share in shares]
    assert min(shares) >= 0.9 and run.output.count("Raise algorithm.max_new_tokens") == 1
    log = log_of(run.run_dir)
    assert log[0].startswith("Command: train.py model=tiny algorithm=dr_grpo ")
    assert log[2].startswith("Code: nemo-like 0.") and f"torch {torch.__version__}" in log[3]
    assert SECRET in run.output and log[4:] == run.output.replace(SECRET, "***").splitlines()

    # The rewards now have other paths, and the best step must not lose its place for that.
    resumed = harness.start(elsewhere, *config, "trainer.max_steps=3", env=env).finish()
    assert "Resuming from step 2" in resumed.output and "starts again" not in resumed.output


JUDGED = """
from dataclasses import dataclass
from nemo_like.algorithms.sft import Sft

@dataclass(frozen=True)
class JudgedConfig(Sft.Config):
    api_key: str = ""
    header: str = ""

class Judged(Sft):
    Config = JudgedConfig
"""


def test_no_file_of_a_run_holds_a_secret(train, tmp_path):
    (tmp_path / "judged.py").write_text(JUDGED)
    options = [f"algorithm={tmp_path}/judged.py:Judged", "algorithm.api_key=typed-here"]
    options += ["algorithm.header=Bearer ${oc.env:JUDGE_TOKEN}", "logger=offline"]
    run = train(*options, env={"JUDGE_TOKEN": SECRET})
    [sent] = run.run_dir.glob("wandb/offline-run-*/*.wandb")
    assert b"Bearer ***" in sent.read_bytes() and b"api_key=***" in sent.read_bytes()
    for path in filter(Path.is_file, run.run_dir.rglob("*")):
        assert not re.search(f"typed-here|{SECRET}".encode(), path.read_bytes()), path
    scoring = harness.start(tmp_path, "task=eval", f"run_dir={run.run_dir}").finish(2)
    assert "give algorithm.api_key again" in scoring.output


def test_the_best_step_is_exported_across_resumes(train, model_dir, rows, tmp_path):
    """At this rate the run only gets worse on other rows, and better on its own."""
    other = harness.write_jsonl(tmp_path / "other.jsonl", rows[:6])
    options = [f"data.validation={other}", "checkpoint.best=val/loss", "trainer.validate_every=1"]
    options += ["lora.rank=2", "checkpoint.keep=1", "parallel.dp=2"]
    run = train(*options, "optim.lr=0", "trainer.stop_after=1")
    best = run.run_dir / "hf-best"
    assert f"step 0, val/loss {run.metrics[0]['val/loss']:.4f}" in run.output
    assert not (run.run_dir / "hf").exists()
    torch.testing.assert_close(weights(best), weights(model_dir), rtol=0, atol=0)

    config = (run.run_dir / "config.yaml").read_text()
    train(*options, "lora.rank=4", status=2)
    assert (run.run_dir / "config.yaml").read_text() == config

    run = train(*options, "optim.lr=0.02", "trainer.max_steps=4")
    row = min(run.metrics, key=lambda row: row["val/loss"])
    assert row["step"] > 0 and f"step {row['step']}, val/loss {row['val/loss']:.4f}" in run.output
    assert loss_of(best, rows[:6]) == pytest.approx(row["val/loss"], rel=1e-4)
    assert yaml.safe_load((run.run_dir / "config.yaml").read_text())["optim"]["lr"] == 0.02
    card = ModelCard.load(best / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    assert f"| Steps | {row['step']} |" in card.text and model_dir.name not in card.text
    log = "\n".join(log_of(run.run_dir))
    assert log.count("Command: ") == 3 and log.count("Error: lora.rank=4 is not the") == 1

    shutil.rmtree(best)
    assert "already finished" in train(*options, "trainer.max_steps=4").output
    assert json.loads((best / "nemo_like.json").read_text())["step"] == row["step"]

    for name in ("checkpoints", "hf"):
        shutil.rmtree(run.run_dir / name)
    assert "Choose another run_dir, or move the model" in train(*options, status=2).output


def loss_of(folder, rows):
    model = reference.load(folder)
    total = count = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        if targets := int((labels[0, 1:] != -100).sum()):
            total += model(ids, labels=labels).loss.item() * targets
            count += targets
    return total / count


CRASHES = """
import os, sys, pathlib
from nemo_like.runtime import train_log

with train_log.recording("hunter2"):
    print("before the folder", os.isatty(1), os.get_terminal_size(1).columns, flush=True)
    train_log.write_to(pathlib.Path(sys.argv[1]))
    os.write(1, b"\\x1b[31mbar 1\\r\\x1b[2Kbar 2\\r\\x1b[2Kkept \\xff hunter2\\n")
    os.write(2, b"last words")
    os.kill(os.getpid(), 9)
"""


def test_a_terminal_stays_one_and_a_crash_loses_nothing(tmp_path):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (30, 123))
    command = [sys.executable, "-c", CRASHES, tmp_path]
    subprocess.run(command, cwd=harness.ROOT, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # Once the copier has ended.
        while chunk := os.read(screen, 1024):
            shown += chunk
    os.close(screen)
    assert shown.endswith(b"bar 2\r\x1b[2Kkept \xff hunter2\r\nlast words")
    assert log_of(tmp_path) == ["before the folder True 123", r"kept \xff ***", "last words"]


REDIRECTED = """
import pathlib, sys
from nemo_like.runtime import train_log

with train_log.recording("hunter2"):
    print("one", flush=True)
    train_log.write_to(pathlib.Path(sys.argv[1]))
    print("two")
"""


def test_a_console_that_is_the_log_is_not_garbled(tmp_path):
    with (tmp_path / "train.log").open("w") as console:
        command = [sys.executable, "-c", REDIRECTED, tmp_path]
        subprocess.run(command, cwd=harness.ROOT, stdout=console, check=True)
    assert (tmp_path / "train.log").read_text() == "one\ntwo\n"


def _fail_on_rank_1():
    from nemo_like.algorithms.sft import Sft

    collect = Sft.collect

    def failing(self, rows, step, models):
        if torch.distributed.get_rank() == 1:
            raise ValueError("only here")
        return collect(self, rows, step, models)

    Sft.collect = failing


def test_the_ranks_of_a_launcher_share_the_log(start, tmp_path):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [start(prepare=_fail_on_rank_1, env=env | {"RANK": str(rank)}) for rank in (0, 1)]
    for rank in reversed(ranks):
        rank.finish(1)
    log = log_of(Path(tmp_path, "run"))
    assert log[0].startswith("Command: ") and "[rank 1] ValueError: only here" in log
    assert sum(line.startswith("Command: ") for line in log) == 1
