"""Whether a job runs on GPUs, and what those GPUs are.

A job that falls back to the CPU unnoticed wastes its allocation. So `device=auto` does that only if
nothing says that the job was given GPUs.
"""

import logging
import os
import socket

import torch

from nemo_like.collectives import from_all_ranks
from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import UserError
from nemo_like.planning.gpus import find_gpu
from nemo_like.runtime.world import World, started_by_srun

logger = logging.getLogger(__name__)

# A scheduler or the user sets one of these to give a job GPUs.
_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_PER_TASK", "CUDA_VISIBLE_DEVICES")
_OLDEST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version.


def choose_device(
    requested: str, parallel: ParallelConfig, world: World | None, server_gpus: int = 0
) -> tuple[str, int]:
    """The device type and the DP size. `server_gpus` of each node are not for the ranks."""
    if parallel.tp > 1:
        # Megatron overlaps TP's collectives by launch order, which takes one queue for all streams.
        # Other overlap is better without that. CUDA reads this once, as it starts.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    gpus = torch.cuda.device_count()
    if world is not None:
        _check_world(parallel, world.size)
    local_ranks = world.local_size if world else parallel.replica_size * (parallel.dp or 1)
    device = _device_type(requested, gpus, local_ranks)
    if device == "cuda" and server_gpus:
        _check_room_for_servers(gpus, local_ranks, server_gpus, world)
    if world is not None:
        return device, world.size // parallel.replica_size
    if device == "cuda" and parallel.dp is None:
        return device, (gpus - server_gpus) // parallel.replica_size
    return device, parallel.dp or 1


def _check_room_for_servers(
    gpus: int, local_ranks: int, server_gpus: int, world: World | None
) -> None:
    spare = gpus - server_gpus
    if local_ranks <= spare:
        return
    if gpus < local_ranks:
        cure = "Let each task see all of the node's GPUs, as slurm/train.sbatch does"
    elif spare < 1:
        cure = "Lower those, name other machines' servers in rollout.urls, or use rollout=native"
    elif world is None:
        cure = f"Use a layout of at most {spare} rank(s)"
    else:
        cure = f"Start {spare} rank(s) on each node, with --ntasks-per-node or --nproc-per-node"
    raise UserError(
        f"The rollout servers need {server_gpus} GPU(s) of their own (rollout.servers x "
        f"rollout.tp) beside {local_ranks} local rank(s), and torch sees {gpus}. {cure}."
    )


def _device_type(requested: str, gpus: int, local_ranks: int) -> str:
    if requested == "cpu":
        return "cpu"
    # srun may show each task only its own GPU. `check_own_gpus` finds out whether it did.
    if gpus >= local_ranks or (gpus and started_by_srun()):
        _start_cuda()
        return "cuda"
    shortage = f"{local_ranks} local rank(s) need a GPU each, and torch sees {gpus}"
    if gpus:
        cure = "Use fewer ranks"
    elif torch.version.cuda is None:
        cure = "This torch is a CPU build: install a CUDA build"
    else:
        cure = "Check nvidia-smi and the driver"
    if requested == "cuda":
        raise UserError(f"device=cuda: {shortage}. {cure}, or use device=cpu.")
    if grant := _gpu_grant():
        raise UserError(
            f"device=auto: the job was given GPUs ({grant}), but {shortage}. {cure}, or use "
            "device=cpu to leave the GPUs idle."
        )
    logger.info("Running on CPU: %s.", shortage)
    return "cpu"


def _gpu_grant() -> str | None:
    """The evidence that this job was given GPUs, in words for a message."""
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        return f"SLURM_GPUS_ON_NODE={os.environ['SLURM_GPUS_ON_NODE']}"
    for name in _GRANTS:
        if os.environ.get(name, "") not in ("", "-1", "NoDevFiles"):  # These mean none.
            return f"{name}={os.environ[name]}"
    # An image sets this variable in any case, but only a container with GPUs has the device file.
    in_container = "NVIDIA_VISIBLE_DEVICES" in os.environ and os.path.exists("/dev/nvidiactl")
    if in_container and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return "by its container"
    return None


def _start_cuda() -> None:
    """Counting GPUs asks only the driver, so a driver too old for this torch first shows here."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        version = torch.version.cuda or ""
        driver = _OLDEST_DRIVER.get(version.partition(".")[0])
        needed = f"NVIDIA driver {driver} or newer" if driver else "a driver for that version"
        raise UserError(
            f"CUDA cannot start: {str(error).partition('. ')[0]}. torch {torch.__version__} is "
            f"built for CUDA {version}, which needs {needed}. Update the driver, install a torch "
            "that is built for an older CUDA, or use device=cpu."
        ) from None


def _check_world(parallel: ParallelConfig, size: int) -> None:
    replica = parallel.replica_size
    if size % replica:
        fitting = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
        raise UserError(
            f"parallel.tp x parallel.pp x parallel.cp = {replica} does not divide the job's {size} "
            f"rank(s). Start a multiple of {replica}, or make the product one of: {fitting}."
        )
    if parallel.dp is not None and parallel.dp != size // replica:
        raise UserError(
            f"parallel.dp={parallel.dp} needs {replica * parallel.dp} ranks, and the job has "
            f"{size}. Use parallel.dp={size // replica}, or parallel.dp=null to have it derived."
        )


def check_own_gpus() -> None:
    """All ranks call this. NCCL cannot have two of them on one GPU."""
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    owners: dict[tuple[str, str], int] = {}
    for rank, gpu in enumerate(from_all_ranks((socket.gethostname(), str(uuid)))):
        if (owner := owners.setdefault(gpu, rank)) != rank:
            raise UserError(
                f"Ranks {owner} and {rank} have the same GPU on {gpu[0]}. Start one task for each "
                "GPU, as `srun --gpus-per-task=1` does, or use device=cpu."
            )


def gpu_memory_gb(local_ranks: int) -> float:
    """Of the smallest GPU that this machine's ranks will use, in GiB."""
    used = range(min(local_ranks, torch.cuda.device_count()))
    return min(torch.cuda.get_device_properties(index).total_memory for index in used) / 2**30


def peak_tflops(device: torch.device) -> float | None:
    """None for a CPU, and for a GPU that is not listed here."""
    if device.type != "cuda":
        return None
    gpu = find_gpu(torch.cuda.get_device_name(device))
    return gpu.bf16_tflops if gpu else None
