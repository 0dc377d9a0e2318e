"""The command line. It is the only package that sees Hydra: below it, the config is dataclasses.

A command passes through these files in turn:

- arguments.py quotes the values that Hydra's grammar would refuse.
- loader.py composes the config from the user's files and ours (yaml_files.py, escapes.py), the
  schemas (schemas.py) and the interpolations (resolvers.py). It records who set what (origins.py).
  run_config.py prepares the config.yaml of a run for it.
- jobs.py turns the result into a `Config`, names the job's folder (folders.py) and runs the task.
- sweep.py does the same for a job of --multirun, and sweep_metric.py finds its value for a sweeper.
- messages.py words Hydra's complaints for users.

api_process.py is the same command, as `nemo_like.run` starts it.
"""

import os
import signal
import sys
from collections.abc import Callable

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from nemo_like.cli import jobs, loader, resolvers, sweep, sweep_metric
from nemo_like.cli.arguments import with_quotes
from nemo_like.cli.messages import explain
from nemo_like.cli.yaml_files import CONF
from nemo_like.errors import RunError, UserError
from nemo_like.runtime import console

loader.install()
resolvers.register()


def main() -> None:
    try:
        run_command(run_job)
    except RunError as error:
        console.show_failure(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def run_command(job_function: Callable[[DictConfig], object]) -> None:
    """Have Hydra read `sys.argv`, and call `job_function` with the config of each job."""
    jobs.configure_console()
    _set_environment()
    sys.argv[1:] = map(with_quotes, sys.argv[1:])
    entry_point = hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    try:
        entry_point(job_function)()
    except jobs.EndOfCommand as ending:
        raise ending.error from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain(error)) from None


def run_job(composed: DictConfig) -> float | None:
    """Hydra's task function. It returns the job's final validation metric, if it has one.

    A launcher such as submitit calls it in a new process, in which `main` has never run.
    """
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        return sweep.run_job(composed)
    config, folders = jobs.run_single_job(composed)
    return sweep_metric.final_value(config, folders)


def _set_environment() -> None:
    # NCCL then takes its buffers when a communicator is made, and not at its first large message.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # Its Triton kernels need a compiler.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # No pool of processes a rank.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Every microbatch has another length, which would fragment segments of a fixed size.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the exit status to us.
