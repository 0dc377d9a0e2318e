"""Starting ranks, and ending all of them when one fails."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nemo_like.algorithms.sft import Sft
from nemo_like.runtime.world import World, find_world, set_meeting_point
from tests import reference
from tests.harness import ROOT, is_gone, layout, read_jsonl, wait_until
from tests.runs import assert_identical

ENDLESS = ["trainer.max_steps=100000", "logger=offline", *layout("pp=2 dp=2")]


def test_a_plain_start_says_only_what_matters(tmp_path):
    command = [sys.executable, ROOT / "train.py", "model=tiny", "parallel.tp=2", "parallel.pp=4"]
    options = {"cwd": tmp_path, "env": {**os.environ, "CUDA_VISIBLE_DEVICES": ""}, "text": True}
    done = subprocess.run([*command, "trainer.max_steps=2"], capture_output=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"step 1/2  loss \S+  \S+ tokens/s  \S+ left", done.stdout)
    assert "Running on CPU" in done.stdout and "Finished 2 steps" in done.stdout
    [run_dir] = (tmp_path / "outputs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]
    assert reference.load(run_dir / "hf").config.num_hidden_layers == 8


def test_under_torchrun_dp_is_derived(base, model_dir, rows, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *meeting, ROOT / "train.py", *base, "device=cpu", "run_dir=null"]
    subprocess.run(
        command, cwd=tmp_path, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    [run_dir] = (tmp_path / "outputs").iterdir()
    steps = read_jsonl(run_dir / "metrics.jsonl")
    history = reference.train(reference.load(model_dir), reference.in_batches(rows, 6), lr=1e-3)
    reference.assert_same_history(steps, history)
    assert np.all([row["tokens/dp_rank_1"] > 0 for row in steps])


def _fail_on_rank_2():
    collect = Sft.collect

    def failing(self, rows, step, models):
        if dist.get_rank() == 2 and os.path.exists("fail"):
            raise ValueError("planted")
        return collect(self, rows, step, models)

    Sft.collect = failing


def test_an_error_on_one_rank_ends_all_and_is_shown_once(start, tmp_path):
    run = start(*ENDLESS, prepare=_fail_on_rank_2).wait_for("step 1/")
    family = run.family()
    (tmp_path / "fail").touch()
    run.finish(status=1)
    assert run.output.count("Traceback") == 1
    assert "rank 2 failed" in run.output and "ValueError: planted" in run.output
    wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        (lambda run: os.killpg(run.process.pid, signal.SIGINT), 130, "Interrupted."),
        (lambda run: run.family()[1].kill(), 1, "rank 1 was killed by SIGKILL"),
        (lambda run: run.process.kill(), -9, None),
    ],
    ids=["ctrl-c", "rank killed", "launcher killed"],
)
def test_no_process_is_left(start, event, status, message):
    run = start(*ENDLESS).wait_for("step 1/")
    family = run.family()
    addresses = {link.laddr.ip for process in family for link in process.net_connections()}
    assert len(family) >= 4 and addresses and addresses <= {"127.0.0.1", "::1"}
    event(run)
    run.finish(status)
    wait_until(lambda: all(map(is_gone, family)))
    assert "Traceback" not in run.output
    if message:
        assert message in run.output
    else:  # The ranks went in silence, with no launcher to tell.
        assert "Error" not in run.output and "Finished" not in run.output


def test_the_world_under_srun(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "41", "SLURM_PROCID": "0"})
    assert find_world() is None  # The batch script itself.
    os.environ.update(
        SLURM_PROCID="9",
        SLURM_LOCALID="1",
        SLURM_NODEID="2",
        SLURM_STEP_ID="0",
        SLURM_STEP_NUM_TASKS="11",
        SLURM_STEP_TASKS_PER_NODE="4(x2),3",
        SLURM_STEP_NODELIST="rack2-gpu[07-08,12],spare",
    )
    assert find_world() == World(rank=9, size=11, local_rank=1, local_size=3)
    set_meeting_point()
    assert os.environ["MASTER_ADDR"] == "rack2-gpu07"


def _spawn_as_on_a_gpu_machine():
    torch.cuda.device_count = lambda: 1


def test_spawned_ranks_give_the_same_result(train):
    spawned = train("device=cpu", "parallel.pp=2", prepare=_spawn_as_on_a_gpu_machine)
    assert_identical(spawned, train("parallel.pp=2", "run_dir=forked"))
    assert "Warning" not in spawned.output


def test_a_spawned_rank_with_a_progress_bar_leaks_no_semaphore():
    program = (
        "import multiprocessing, os, tqdm; from nemo_like.runtime import console;"
        "multiprocessing.set_start_method('spawn'); console.configure();"
        "tqdm.tqdm(disable=True); os._exit(0)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def _pretend_terminal():
    os.environ["TERM"] = "xterm"
    sys.stdout.isatty = lambda: True


def test_a_terminal_gets_a_progress_bar(train):
    output = train(prepare=_pretend_terminal).output
    assert "━" in output and "tokens/s" in output and "left" in output
    assert "step 1/3" not in output
