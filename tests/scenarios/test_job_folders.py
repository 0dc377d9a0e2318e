"""Each job has a folder of its own, and finds it again."""

import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests import harness
from tests.command_line import configs_of, refusal_of
from tests.format_1.make_runs import COMMON, RUNS
from tests.harness import ROOT, read_jsonl

IN_JOB_7 = {"SLURM_JOB_ID": "7"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runs_in(folder):
    return {path.parent: read_jsonl(path) for path in folder.rglob("metrics.jsonl")}


def test_two_runs_in_one_allocation_both_train_and_each_resumes(train, tmp_path):
    first = ["run_dir=null", "logger.name='${now:%f}'"]
    train(*first, "trainer.stop_after=1", "trainer.stop_marker=attempt-0", env=IN_JOB_7)
    train("run_dir=null", "optim.lr=0.01", env=IN_JOB_7)
    requeued = train(*first, "trainer.stop_marker=attempt-1", env=IN_JOB_7)
    assert "Resuming from step 1" in requeued.output
    runs = runs_in(tmp_path / "outputs")
    rates = sorted([row["train/lr"] for row in rows] for rows in runs.values())
    assert rates == [[1e-3] * 3, [0.01] * 3]
    assert all(folder.name.startswith("slurm-7") for folder in runs)


def test_a_requeued_sweep_resumes(train, tmp_path):
    sweep = ["run_dir=null", "seed=1,2"]
    train(*sweep, "trainer.stop_after=1", "-m", env=IN_JOB_7)
    assert train(*sweep, "-m", env=IN_JOB_7).output.count("Resuming from step 1") == 2
    assert [len(rows) for rows in runs_in(tmp_path / "outputs").values()] == [3, 3]


def test_a_widened_sweep_keeps_each_job_in_its_folder():
    def folders(*axes):
        configs = configs_of("-m", "run_dir=sweep", "export.dir=models", *axes)
        for config in configs:
            Path(config.run_dir).mkdir(exist_ok=True)
        return {(job.seed, job.optim.eps): (job.run_dir, job.export.dir) for job in configs}

    narrow, wide = folders("seed=1,2"), folders("optim.eps=0.5,1e-8", "seed=3,2,1")
    assert narrow.items() <= wide.items()
    assert len({path for paths in wide.values() for path in paths}) == 12


def test_a_job_that_a_signal_stopped_finds_its_folder_again():
    [stopped] = configs_of("-m", "run_dir=sweep")
    Path(stopped.run_dir).mkdir()
    Path(stopped.trainer.stop_marker).touch()
    assert configs_of("-m", "run_dir=sweep")[0].run_dir == stopped.run_dir


def test_an_export_dir_that_names_the_job_is_taken_as_it_is():
    configs = configs_of("-m", "seed=1,2", "export.dir='models/${seed}'")
    assert [config.export.dir for config in configs] == ["models/1", "models/2"]


def test_each_job_of_a_sweep_has_its_own_export_and_wandb_run(train, tmp_path):
    options = ["trainer.max_steps=1", "logger=wandb", "export.dir=models", "optim.lr=0.1,0.2"]
    train(*options, "-m", env={"WANDB_RUN_ID": "mine"})
    weights = {path.read_bytes() for path in tmp_path.glob("models/*/*.safetensors")}
    names = {path.name for path in tmp_path.glob("run/*/wandb/offline-*/run-mine*.wandb")}
    assert len(weights) == len(names) == 2


def test_a_sweep_over_checkpoints_reads_the_run(train, tmp_path):
    data = f"data.validation={tmp_path / 'rows.jsonl'}"
    harness.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    options = [data, "trainer.max_steps=2", "checkpoint.every=1", "trainer.validate_every=1"]
    logged = train(*options).steps
    train(data, "task=eval", "checkpoint.load=1,2", "-m")
    scores = [read_jsonl(path)[0] for path in sorted(tmp_path.glob("run/eval-*/metrics.jsonl"))]
    assert [row["val/loss"] for row in scores] == pytest.approx([row["val/loss"] for row in logged])
    train("task=export", "checkpoint.load=1,2", "export.dir=models", "-m")
    assert len({path.read_bytes() for path in tmp_path.glob("models/*/*.safetensors")}) == 2


def test_a_sweep_is_exported_with_its_own_overrides(capsys):
    trained = [config.run_dir for config in configs_of("-m", "run_dir=sweep", "seed=1,2")]
    for folder in trained:
        Path(folder, "checkpoints").mkdir(parents=True)
    export = ["-m", "run_dir=sweep", "task=export", "export.dtype=fp32"]
    assert [config.run_dir for config in configs_of(*export, "seed=2,1")] == trained[::-1]
    assert "none of its jobs" in refusal_of(capsys, *export, "seed=3,4")


@pytest.mark.parametrize(
    ("run", "folder", "arguments"),
    [("lora", "outputs/slurm-7", []), ("grpo", "sweep/1", ["-m", "run_dir=sweep"])],
)
def test_a_folder_of_format_1_is_found_by_its_own_job_alone(monkeypatch, run, folder, arguments):
    with tarfile.open(ROOT / "tests/format_1/runs.tar.xz") as archive:
        state = json.load(archive.extractfile(f"./{run}/checkpoints/step-000001/state.json"))
    Path(folder, "checkpoints/step-000001").mkdir(parents=True)
    Path(folder, "checkpoints/step-000001/state.json").write_text(json.dumps(state))
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def found(*others):
        [config] = configs_of(*arguments, *COMMON, *RUNS[run], *others)
        return Path(config.run_dir).resolve() == Path(folder).resolve()

    assert not found("seed=1") and found()
    Path(folder, "checkpoints/step-000001/state.json").unlink()  # As pruning does.
    assert found() and not found("optim.lr=1e-4")


def test_a_sweep_under_torchrun_gives_each_job_its_own_layout(base, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    sweep = [*base, "device=cpu", "run_dir=null", "trainer.max_steps=1", "parallel.pp=1,2", "-m"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *meeting, ROOT / "train.py", *sweep], check=True, env=env)
    [sweep_dir] = (tmp_path / "outputs").iterdir()
    [in_parallel], [in_stages] = (rows for _, rows in sorted(runs_in(sweep_dir).items()))
    assert "tokens/dp_rank_1" in in_parallel and "tokens/dp_rank_1" not in in_stages
    assert in_parallel["train/loss"] == pytest.approx(in_stages["train/loss"])


def test_a_signal_to_one_of_the_ranks_that_are_there_ends_the_sweep_on_all(start):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    world |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    sweep = ["trainer.max_steps=1,100000,2", "-m"]
    ranks = [start(*sweep, env=world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    ranks[0].wait_for("step 2/100000")
    os.kill(ranks[1].process.pid, signal.SIGTERM)
    ranks[1].finish()
    output = ranks[0].finish().output
    assert "Finished 1 steps" in output and "Saved step" in output and "step 1/2 " not in output


def test_a_command_typed_in_a_shell_of_srun_starts_its_own_ranks(train):
    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_PTY_PORT": "1"}
    task = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    shell = {"SLURM_TASK_PID": str(os.getpid())}
    assert len(train("parallel.dp=1", env=step | task | shell).steps) == 3


def test_pyxis_gets_the_home_folder_and_the_caches(tmp_path):
    """What srun is asked for, as pyxis itself cannot run here."""
    for name in ("bin", "home", "hf", "scratch"):
        Path(name).mkdir()
    Path("home/.cache").symlink_to(tmp_path / "scratch")
    Path("bin/srun").write_text('#!/bin/bash\nprintf "%s\\n" "$@" >options\n')
    Path("bin/srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "NEMO_LIKE_PYXIS": "image.sqsh"}
    env |= {"HOME": f"{tmp_path}/home", "HF_HOME": f"{tmp_path}/hf", **IN_JOB_7}
    env |= {"SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_CPUS_PER_NODE": "1"}
    subprocess.run(["bash", ROOT / "slurm/train.sbatch"], env=env, check=True)
    options = Path("options").read_text().splitlines()
    [mounts] = (option.partition("=")[2] for option in options if "container-mounts" in option)
    folders = [tmp_path / name for name in ("home", "hf", "scratch", "")]
    assert mounts.split(",") == [f"{folder}:{folder}" for folder in folders]
    assert "--container-env=HOME" in options
