"""What this machine offers: cores, memory and number formats.

The ranks of one machine share it, so each takes its own GPU and only its part of the cores.
"""

import ctypes
import logging
import os
import resource
import shutil
import sys

import torch

logger = logging.getLogger(__name__)

# Options of mallopt, as glibc's malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def cpu_has_bf16() -> bool:
    # Older releases of torch cannot tell.
    if not hasattr(torch.cpu, "get_capabilities") or not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8  # From Ampere on.
    return cpu_has_bf16()


def check_shared_memory(path: str = "/dev/shm") -> None:
    if os.path.isdir(path) and (size := shutil.disk_usage(path).total) <= 2**26:
        logger.warning(
            "%s has only %d MB, too little for NCCL. Give `docker run` --shm-size=8g.",
            path,
            size // 2**20,
        )


def peak_memory_gb(device_type: str) -> float:
    """This rank's highest so far: tensors on a GPU, the whole process on CPU."""
    if device_type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux kB.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def claim_share(device_type: str, local_rank: int, local_size: int) -> torch.device:
    """Take this rank's GPU, and its share of the cores."""
    threads = torch.get_num_threads()  # By default, the physical cores that this process may use.
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, threads // local_size)
    # Even an unchanged count is set, because that rebuilds torch's thread pool after a fork. If
    # several new threads did so at once, as those of transformers' loader would, one could fail.
    torch.set_num_threads(threads)
    if device_type == "cuda":
        index = local_rank % torch.cuda.device_count()  # srun may show a task only its own.
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    _keep_freed_memory()
    return torch.device("cpu")


def _keep_freed_memory() -> None:
    """By default glibc maps each large tensor afresh, and pays a page fault for every 4 kB."""
    if sys.platform != "linux":
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)  # Take every block from the heap.
        mallopt(_M_TRIM_THRESHOLD, -1)  # Never give the heap back.
