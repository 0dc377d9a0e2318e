"""Starting and stopping the job's own servers.

The first rank of each node starts that node's servers, on the last of its GPUs. They get a new key
that is written to no log, and they end with that rank, however it ends.
"""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config.sampler import SamplerConfig
from nemo_like.runtime import rank
from nemo_like.runtime.network import own_address
from nemo_like.runtime.world import find_world
from nemo_like.servers.kinds import ServerSetup, server_kind
from nemo_like.user_code.program import KeptProgram

# These are meant for the trainer's ranks, its Python and its torch. A server has its own.
_TRAINER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
    *("MASTER_", "TORCHELASTIC_", "CUDA_DEVICE_MAX_CONNECTIONS", "PYTHONPATH"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TORCH_DISABLE_NATIVE_JIT"),
)
_LOG_LINES_SHOWN = 8

# From a host, a port and a private folder.
MakeSetup = Callable[[str, int, Path], ServerSetup]


class OwnServers:
    """The servers that this rank has started. Most ranks have none."""

    def __init__(self) -> None:
        self._programs: dict[str, KeptProgram] = {}  # By URL.
        self._resources = ExitStack()

    def start(self, config: SamplerConfig, make_setup: MakeSetup, log_dir: Path) -> list[str]:
        """All ranks call this. Returns the URLs of all nodes' servers, which are still loading."""
        world = find_world()
        is_first = from_all_ranks((world.local_rank if world else own_rank()) == 0)
        cores = _cores_of_node()
        if is_first[own_rank()]:
            rank.on_abort(self.close)
            log_dir.mkdir(parents=True, exist_ok=True)
            host = own_address() if sum(is_first) > 1 else "127.0.0.1"
            first_number = sum(is_first[: own_rank()]) * config.servers
            for index in range(config.servers):
                folder = self._resources.enter_context(tempfile.TemporaryDirectory())
                setup = make_setup(host, self._reserve_port(host), Path(folder))
                log = log_dir / f"{first_number + index}.log"
                with _running_on(cores):
                    self._start_one(config, setup, index, log)
        urls = []
        for of_rank in from_all_ranks(list(self._programs)):
            urls += of_rank
        return urls

    def runs(self, url: str) -> bool:
        return url in self._programs

    def has_ended(self, url: str) -> bool:
        return self._programs[url].has_ended()

    def stop(self, url: str) -> str:
        """If the server is this rank's, end it. Returns what its log has to add to a message."""
        if (program := self._programs.get(url)) is None:
            return ""
        program.kill()
        lines = program.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return f" Its log, {program.log}, ends:" + "".join(f"\n    {line:.300}" for line in lines)

    def close(self) -> None:
        for program in self._programs.values():
            program.kill()
        self._resources.close()

    def _reserve_port(self, host: str) -> int:
        """The socket never listens, so the server can share its port. No one else is given it."""
        holder = self._resources.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return holder.getsockname()[1]

    def _start_one(self, config: SamplerConfig, setup: ServerSetup, index: int, log: Path) -> None:
        arguments, added = server_kind(config.name).command(setup)
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_TRAINER_VARIABLES)
        }
        if setup.device == "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = gpus_of_server(config, index)
        program = find_program(config)
        assert program
        # A server compiles kernels with programs from its own virtual environment.
        environment["PATH"] = os.pathsep.join([str(program.parent), *os.get_exec_path()])
        url = f"http://{setup.host}:{setup.port}"
        self._programs[url] = KeptProgram([str(program), *arguments], environment | added, log)


def _cores_of_node() -> set[int]:
    """All ranks call this. SLURM binds each to a few cores, and the servers share all of those."""
    host = socket.gethostname()
    own = os.sched_getaffinity(0) if sys.platform == "linux" else set()
    cores: set[int] = set()
    for its_host, its_cores in from_all_ranks((host, own)):
        if its_host == host:
            cores |= its_cores
    return cores


@contextmanager
def _running_on(cores: set[int]) -> Iterator[None]:
    """A process that this thread starts in the block gets these cores."""
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def find_program(config: SamplerConfig) -> Path | None:
    found = shutil.which(os.path.expanduser(config.program))
    return Path(found).absolute() if found else None


def gpus_of_server(config: SamplerConfig, index: int) -> str:
    """CUDA_VISIBLE_DEVICES for one of this node's servers. The ranks take the first GPUs."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    first = count - config.gpus_per_node + index * config.tp
    return ",".join(names[first : first + config.tp])
