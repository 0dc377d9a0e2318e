"""`pytest -p tests.shared_gpu -m gpu` runs the tests of several ranks on one real GPU.

NCCL refuses two ranks of one host on one GPU, so each rank claims a host of its own, and they talk
over loopback sockets. Kernels, streams and NCCL's ordering are real. Speed is not, because the
ranks take turns on the GPU, so `--most-ranks` leaves out the larger layouts.
"""

import ctypes
import multiprocessing
import os
from functools import partial
from types import SimpleNamespace

import torch

from nemo_like.runtime import launch, rank
from tests import harness

_NOT_INITIALIZED = 3  # The driver's answer in a process that has not started it.
_REAL = {
    name: getattr(torch.cuda, name) for name in ("init", "device_count", "get_device_properties")
}
_local_rank = launch._local_rank


def pytest_addoption(parser):
    parser.addoption("--most-ranks", type=int, default=8, help="that may share the GPU")


def pytest_configure(config):
    if torch.cuda.device_count() == 1:  # Several GPUs are the better test.
        SharedLaunch.most_gpu_ranks = config.getoption("--most-ranks")
        harness.Launch = SharedLaunch


class SharedLaunch(harness.Launch):
    def __init__(self, target, overrides, cwd, env=None):
        if "device=cuda" in overrides:
            gpu = torch.cuda.get_device_properties(0)
            facts = {
                name: getattr(gpu, name) for name in ("name", "major", "minor", "total_memory")
            }
            target = partial(
                _launch, target, SimpleNamespace(**facts), harness.world_size(overrides)
            )
        super().__init__(target, overrides, cwd, env)


def _launch(target, gpu, ranks):
    """The launcher is only told of the GPU, so that it can usually fork its ranks."""
    vars(torch.cuda).update(
        init=lambda: None, device_count=lambda: ranks, get_device_properties=lambda *_: gpu
    )
    launch._local_rank = _rank_on_its_own_host
    launch._process_context = _process_context
    target()


def _process_context():
    """A backward pass starts the driver, even on the CPU. A new fork server then imports again."""
    if (
        ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        == _NOT_INITIALIZED
    ):
        return multiprocessing.get_context("fork")
    return harness.context


def _rank_on_its_own_host(work, device_type, world, *others):
    vars(torch.cuda).update(_REAL)
    os.environ.update(NCCL_HOSTID=f"host-{world.rank}", NCCL_NET="Socket")
    rank.check_own_gpus = lambda: None
    harness.cut_finely()
    _local_rank(work, device_type, world, *others)
