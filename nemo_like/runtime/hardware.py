"""What this machine offers: cores, memory and number formats."""

import ctypes
import logging
import os
import resource
import shutil
import sys
from typing import Any

import torch

logger = logging.getLogger(__name__)


def cpu_has_bf16() -> bool:
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # Not in older releases.
    return torch.backends.mkldnn.is_available() and any(
        found.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16")
    )


def choose_precision(requested: str, device: str) -> str:
    if requested != "auto":
        return requested
    native = torch.cuda.get_device_capability()[0] >= 8 if device == "cuda" else cpu_has_bf16()
    return "bf16" if native else "fp32"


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
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def claim_share(device_type: str, local_rank: int, local_size: int) -> torch.device:
    """Take this rank's GPU, and its share of the cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        # torch's default is the physical cores that this process may use.
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    if device_type == "cuda":
        index = local_rank % torch.cuda.device_count()  # srun may show a task only its own.
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    _keep_freed_memory()
    return torch.device("cpu")


def _keep_freed_memory() -> None:
    """By default glibc maps each large tensor afresh, and pays a page fault for every 4 kB."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        trim_threshold, mmap_max = -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
