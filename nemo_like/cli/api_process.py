"""The process in which `nemo_like.run` does its work.

It runs the command line as `main` does. But where `main` prints an error and exits, this writes a
JSON report, which api.py turns into a result or an exception.
"""

import json
import signal
import sys
import traceback
from typing import Any, NoReturn

from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from nemo_like import cli
from nemo_like.cli.jobs import EndOfCommand, run_single_job
from nemo_like.errors import RunError, UserError
from nemo_like.lifeline import exit_with_parent
from nemo_like.runtime.console import printable
from nemo_like.runtime.world import find_world

_NO_SWEEPS = (
    "nemo_like.run() makes one run, so it takes no --multirun. Call it once for each job, or "
    "start the sweep with the nemo-like command."
)


def main() -> None:
    report_fd, lifeline_fd, *overrides = sys.argv[1:]
    exit_with_parent(int(lifeline_fd))
    # These are inherited from the caller, and would keep the run from hearing of signals and ranks.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    sys.argv = ["nemo-like", *overrides]
    try:
        report = _run()
    except RunError as error:
        report = {"status": error.exit_status, "error": printable(str(error))}
    except Exception:
        report = {"status": 1, "error": printable(traceback.format_exc().rstrip())}
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    with open(int(report_fd), "w") as report_file:
        json.dump(report, report_file)


def _run() -> dict[str, Any]:
    if find_world():
        raise UserError(
            "nemo_like.run() starts its own ranks, but this process is already one of the ranks "
            "of torchrun or srun. Start the script once, or launch the nemo-like command instead."
        )
    report: dict[str, Any] = {"status": 0, "run_dir": None, "model_dir": None, "metrics": []}

    def run_and_report(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:  # A recipe can ask for it too.
            raise EndOfCommand(UserError(_NO_SWEEPS))
        _, folders = run_single_job(composed)
        if folders and folders.run_dir:
            report["run_dir"] = str(folders.run_dir)
            report["metrics"] = folders.metrics()
        if folders and folders.model_dir:
            report["model_dir"] = str(folders.model_dir)

    try:
        _check_options()
        cli.run_command(run_and_report)
    except SystemExit as ending:
        if ending.code:  # --help and --version exit with 0.
            raise
    return report


def _check_options() -> None:
    """argparse would print its complaint and exit, and the caller needs the message."""

    def refuse(message: str) -> NoReturn:
        raise UserError(f"{message}. Give each override, such as optim.lr=1e-5, as one argument.")

    parser = get_args_parser()
    parser.error = refuse  # type: ignore[method-assign]
    if parser.parse_args().multirun:
        raise UserError(_NO_SWEEPS)


if __name__ == "__main__":
    main()
