"""Which device a job gets, and what it says when its GPUs cannot be used."""

import os
import resource
from dataclasses import replace
from functools import partial

import pytest
import torch

from nemo_like.config.dotted import with_settings
from nemo_like.config.parallel import ParallelConfig
from nemo_like.config.sampler import SamplerConfig
from nemo_like.errors import UserError
from nemo_like.runtime import devices
from nemo_like.runtime.world import find_world
from nemo_like.servers.launch import gpus_of_server
from nemo_like.training import run as training_run
from tests import harness
from tests.harness import compose, layout
from tests.simulated_gpu.state import GPU_COUNT

SRUN = {
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_TASKS_PER_NODE": "4",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "3",
}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, env=None):
        monkeypatch.setattr(os, "environ", dict(env or {}))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "init", lambda: None)

    return set_up


@pytest.mark.parametrize(
    ("gpus", "env", "tp", "expected"),
    [
        (1, SRUN | {"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "3"}, 1, ("cuda", 4)),
        (8, {}, 2, ("cuda", 4)),
        (1, {}, 8, ("cpu", 1)),  # Trying a large layout on a laptop.
        (
            0,
            SRUN | {"SLURM_GPUS_ON_NODE": "0", "CUDA_VISIBLE_DEVICES": "NoDevFiles"},
            1,
            ("cpu", 4),
        ),
    ],
)
def test_the_automatic_device(machine, gpus, env, tp, expected):
    machine(gpus, env)
    assert devices.choose_device("auto", ParallelConfig(tp=tp), find_world()) == expected


@pytest.mark.parametrize(
    ("gpus", "env"),
    [
        (0, SRUN | {"SLURM_STEP_GPUS": "0"}),
        (0, {"SLURM_GPUS_ON_NODE": "8"}),
        (2, {"SLURM_JOB_GPUS": "0,1"}),
        (2, TORCHRUN | SRUN | {"SLURM_JOB_GPUS": "0,1"}),
        (1, {"CUDA_VISIBLE_DEVICES": "0"}),
    ],
)
def test_a_job_that_was_given_gpus_never_falls_back_to_the_cpu(machine, gpus, env):
    machine(gpus, env)
    with pytest.raises(UserError, match=r"was given GPUs .*device=cpu"):
        devices.choose_device("auto", ParallelConfig(tp=4), find_world())
    assert devices.choose_device("cpu", ParallelConfig(tp=4), find_world()) == ("cpu", 1)


def test_a_container_was_given_gpus_if_it_has_their_device_file(machine, monkeypatch):
    machine(1, {"NVIDIA_VISIBLE_DEVICES": "all"})
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    assert devices.choose_device("auto", ParallelConfig(pp=2), None) == ("cpu", 1)
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl")
    with pytest.raises(UserError, match="by its container"):
        devices.choose_device("auto", ParallelConfig(pp=2), None)
    monkeypatch.undo()


def test_servers_take_the_last_gpus_and_the_ranks_fill_the_others(machine):
    rollout = SamplerConfig(name="sglang", servers=2, tp=2)
    machine(8, {"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"})
    parallel = ParallelConfig(tp=2)
    assert devices.choose_device("auto", parallel, None, rollout.gpus_per_node) == ("cuda", 2)
    assert [gpus_of_server(rollout, index) for index in range(2)] == ["3,2", "1,0"]
    machine(5)
    assert [gpus_of_server(rollout, index) for index in range(2)] == ["1,2", "3,4"]


@pytest.mark.parametrize(
    ("gpus", "env", "cure"),
    [
        (1, {}, "rollout=native"),
        (4, TORCHRUN, "Start 3 rank"),
        (1, SRUN, "Let each task see all"),
    ],
)
def test_a_server_never_shares_a_gpu_with_a_rank(machine, gpus, env, cure):
    machine(gpus, env)
    with pytest.raises(UserError, match=cure):
        devices.choose_device("auto", ParallelConfig(), find_world(), server_gpus=1)


@pytest.mark.parametrize(("tp", "queues"), [(1, None), (2, "1")])
def test_only_tp_limits_cuda_to_one_queue(machine, tp, queues):
    machine(2)
    devices.choose_device("cuda", ParallelConfig(tp=tp), None)
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


@pytest.mark.parametrize(
    ("gpus", "env", "overrides", "dp"),
    [
        (0, {}, [], 2),
        (1, {}, [], 1),
        (8, {}, [], 2),
        (1, {}, ["device=cpu"], 2),
        (1, {"RANK": "0", "WORLD_SIZE": "2"}, [], 2),
    ],
)
def test_the_demo_uses_a_lone_gpu(machine, gpus, env, overrides, dp):
    machine(gpus, env)
    assert compose("experiment=demo", *overrides).parallel.dp == dp


def _old_driver():
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Pl")

    torch.cuda.device_count, torch.cuda.init, torch.version.cuda = lambda: 1, refuse, "13.0"


def test_a_driver_that_is_too_old_is_named(train):
    output = train(prepare=_old_driver, status=2).output
    assert "too old" in output and "driver 580 or newer" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_peaks_by_name(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert devices.peak_tflops(torch.device("cuda")) == peak


def _print_a_ranks_settings(soft_limit):
    def report(*_):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        print(limits[0] == limits[1], os.environ.get("PYTORCH_CUDA_ALLOC_CONF"), flush=True)

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (soft_limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    training_run.enter_run_dir = lambda _: report() or os._exit(0)


def test_a_rank_gets_all_its_sockets_and_expandable_segments_unless_the_user_chose(train):
    prepare = partial(_print_a_ranks_settings, 256)
    assert "True expandable_segments:True" in train(prepare=prepare).output
    own = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}
    assert "True None" in train(prepare=prepare, env=own).output


def _differ_on_rank_1():
    from nemo_like.training import ranks

    check = ranks._check_agreement

    def on_a_smaller_gpu(job):
        chosen = {"trainer.recompute": torch.distributed.get_rank() == 1}
        check(replace(job, config=with_settings(job.config, chosen)))

    ranks._check_agreement = on_a_smaller_gpu


def test_nodes_that_choose_different_sizes_are_refused(train):
    output = train(*layout("dp=2"), prepare=_differ_on_rank_1, status=2).output
    assert "rank 1 chose True. Set trainer.recompute" in output


@pytest.mark.gpu
def test_the_demo_trains_on_the_gpu_of_a_one_gpu_machine(simulated, tmp_path):
    options = "experiment=demo", "model=tiny", "trainer.max_steps=2", "logger=none", "run_dir=run"
    run = harness.start(tmp_path, *options, env={GPU_COUNT: "1", "CUDA_VISIBLE_DEVICES": None})
    run.finish()
    assert "Running on CPU" not in run.output and "train/mfu" in run.steps[1]
    assert "tokens/dp_rank_1" not in run.steps[1]


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_are_refused(simulated, train):
    run = train("device=cuda", *layout("dp=2"), env={"CUDA_VISIBLE_DEVICES": "5,5"}, status=2)
    assert "Ranks 0 and 1 have the same GPU" in run.output
