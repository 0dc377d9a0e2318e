"""The ranks that torchrun or srun has already started, as the environment describes them.

The same command works plainly and under either launcher. This tells which it is, without torch.
"""

import os
import re
from dataclasses import dataclass

# In the environment: the number of this job, if it is one of a sweep.
SWEEP_JOB = "NEMO_LIKE_SWEEP_JOB"


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int


def find_world() -> World | None:
    """None if this process was started plainly, and should start its own ranks."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return World(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
        )
    # A batch script is not one of srun's steps, and lacks this variable.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or _typed_in_a_shell_of_srun():
        return None
    local_size = _tasks_per_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
    return World(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), local_size)


def is_first_rank() -> bool:
    """Whether this process speaks for the job: it is rank 0, or it was started plainly."""
    world = find_world()
    return world is None or world.rank == 0


def _typed_in_a_shell_of_srun() -> bool:
    """Of the tasks of `srun -n8 --pty bash` only the first has the terminal, and runs commands.

    An interactive shell gives each command a process group of its own. A script does not.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    try:
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ProcessLookupError):
        return True


def started_by_srun() -> bool:
    """Whether this rank is a task of its own, and not one of torchrun's."""
    return "RANK" not in os.environ and find_world() is not None


def set_meeting_point() -> None:
    """torchrun names the address where the ranks meet; srun leaves that to us."""
    env = os.environ
    if "SLURM_STEP_NODELIST" in env:
        env.setdefault("MASTER_ADDR", _first_node(env["SLURM_STEP_NODELIST"]))
        number = int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])
        env.setdefault("MASTER_PORT", str(20000 + number % 10000))


def _tasks_per_node(text: str) -> list[int]:
    """'4(x2),3' is 4, 4 and 3."""
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(tasks)] * int(nodes or 1)
    return counts


def _first_node(nodes: str) -> str:
    """'gpu[07-09,12],cpu1' starts with gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
