"""Runs the GPU tests, task=verify, the benchmarks and a profile, and writes a report.

It needs no network. docs/gpu-host.md explains the stages.
"""

import argparse
import math
import shlex
import signal
import sys
import time
from pathlib import Path

from host_environment import ROOT, describe_host, install_wheels, stage_environment
from host_report import HostReport
from host_stages import STAGE_LIMIT_S, STAGE_NAMES, make_stage, run_stages


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGE_NAMES)}; default: all")
    parser.add_argument("--report", type=Path, help="a folder; default: one under outputs/")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    parser.add_argument("--minutes", type=float, default=math.inf, help="for the whole call")
    parser.add_argument(
        "--options",
        type=shlex.split,
        default=[],
        help="more options for the stage's command, such as --options='-k resume' for tests",
    )
    args = parser.parse_args()
    args.stages = args.stages or STAGE_NAMES
    for name in args.stages:
        if name not in STAGE_NAMES:
            parser.error(f"there is no stage {name}. Choose from {', '.join(STAGE_NAMES)}.")
    if args.options and "tests" in args.stages and len(args.stages) > 1:
        parser.error("--options is for either the tests or other stages. Name the stages.")
    if args.report is None:
        args.report = ROOT / "outputs" / ("gpu-rehearsal" if args.rehearse else "gpu-report")
    return args


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + 60 * args.minutes
    # Like Ctrl-C, these then end the running stage and leave its logs in the report.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    install_wheels()
    env = stage_environment()
    host = describe_host(env)
    if host["GPUs"] == "none" and not args.rehearse:
        sys.exit(
            f"Error: torch {host['torch']} sees no GPU (driver: {host['Driver']}). "
            "To try the stages on the CPU, add --rehearse."
        )
    report = HostReport(args.report, STAGE_NAMES, host, args.rehearse)
    stages = [make_stage(name, args.rehearse, args.options) for name in args.stages]
    all_passed = run_stages(stages, report, env, STAGE_LIMIT_S, deadline)
    print(f"The report is {report.folder / 'report.md'}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
