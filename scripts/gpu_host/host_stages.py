"""The stages that run on a GPU host, and how one of them is run."""

import json
import os
import re
import shlex
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from host_environment import ROOT
from host_report import HostReport, StageResult
from limited_process import run_limited

# Setting up takes some seconds too, and a host may end a command after 10 minutes.
STAGE_LIMIT_S = 560
# The benchmark's clock starts after its imports, and it must have time to write its figures.
_BENCHMARK_MARGIN_S = 20
_BENCHMARKS = ["verify-sft", "verify-grpo", "sft", "lora", "grpo", "decode", "profile"]
STAGE_NAMES = ["tests", *_BENCHMARKS]
_LOG = "stage.log"


def _written_summary(out: Path) -> str:
    summary = out / "summary.md"
    return summary.read_text() if summary.exists() else _end_of_log(out)


@dataclass(frozen=True)
class HostStage:
    name: str
    command: Callable[[Path, float], list[str]]  # From its output folder and its time limit.
    summarise: Callable[[Path], str] = _written_summary
    proof: str = ""  # What its log must hold. pytest also exits with 0 when every test skips.


def make_stage(name: str, rehearsal: bool, extra_options: list[str]) -> HostStage:
    def benchmark(out: Path, limit_s: float) -> list[str]:
        options = [f"--out={out}", f"--seconds={limit_s - _BENCHMARK_MARGIN_S:.0f}"]
        if rehearsal:
            options.append("--rehearse")
        return [sys.executable, "benchmarks/gpu.py", name, *options, *extra_options]

    def tests(out: Path, limit_s: float) -> list[str]:
        # A test starts up to nine processes, each with its own CUDA context.
        workers = min(6, max(1, (os.cpu_count() or 1) // 2))
        options = ["-m", "gpu", f"--numprocesses={workers}", "--verbose", "--durations=10"]
        if rehearsal:
            options += ["-p", "tests.simulated_gpu.plugin", "-k", "test_kernels"]
        else:
            options += ["-p", "tests.shared_gpu"]
        return [sys.executable, "-m", "pytest", *options, *extra_options]

    if name == "tests":
        return HostStage(name, tests, summarise_tests, proof="] PASSED ")
    return HostStage(name, benchmark)


def summarise_tests(out: Path) -> str:
    """Counts pytest's lines as they came, because a run that is killed prints no total."""
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) (.+?) *$", _read(out / _LOG), re.M)
    if not outcomes:
        return _end_of_log(out)
    counts = Counter(outcome.lower() for outcome, _ in outcomes)
    lines = [", ".join(f"{count} {outcome}" for outcome, count in counts.items()) + ".", ""]
    for outcome, test in outcomes:
        if outcome in ("FAILED", "ERROR"):
            lines.append(f"- {outcome} `{test}`")
    return "\n".join(lines)


def run_stages(
    stages: list[HostStage],
    report: HostReport,
    env: dict[str, str],
    stage_limit_s: float,
    deadline: float,
) -> bool:
    """Runs each whatever became of the one before, and returns whether all of them passed."""
    passed = 0
    for stage in stages:
        limit_s = min(stage_limit_s, deadline - time.monotonic())
        if limit_s <= 0:
            print(f"{stage.name}: not started, because no time is left", flush=True)
            continue
        # This stays in the report only if the call is killed outright.
        report.record(stage.name, StageResult("started, but never finished"))
        # Short, because the tests put Unix sockets under it, whose paths have a limit.
        with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
            result = _run_stage(stage, Path(scratch), env, limit_s)
            report.record(stage.name, result, Path(scratch, "out"))
        print(f"{stage.name}: {result.status}, in {result.seconds:.0f} s", flush=True)
        if result.status == "interrupted":
            break
        passed += result.status == "passed"
    return passed == len(stages)


def _run_stage(stage: HostStage, scratch: Path, env: dict[str, str], limit_s: float) -> StageResult:
    out = scratch / "out"
    out.mkdir()
    command, started = stage.command(out, limit_s), time.monotonic()
    (out / _LOG).write_text(f"$ {shlex.join(command)}\n")
    print(f"{stage.name}: running, with its logs in {out}", flush=True)
    # Whatever a killed stage leaves, such as 16 GB of weights, is then deleted with the scratch.
    env = env | {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch / "cache")}
    try:
        status = _status(run_limited(command, limit_s, out / _LOG, ROOT, env))
    except KeyboardInterrupt:
        status = "interrupted"
    if status == "passed" and stage.proof not in _read(out / _LOG):
        status = "checked nothing"
    seconds = time.monotonic() - started
    return StageResult(status, seconds, stage.summarise(out), _kernel_warnings(out), _figures(out))


def _status(exit_status: int | None) -> str:
    if exit_status is None:
        return "timed out"
    return "passed" if exit_status == 0 else f"failed with status {exit_status}"


def _kernel_warnings(out: Path) -> list[str]:
    """A job whose fast kernel fails its check still trains, only more slowly."""
    lines = []
    for log in sorted(out.glob("*.log")):
        lines += re.findall(r"^Warning:.*start-up check.*", _read(log), re.M)
    return list(dict.fromkeys(lines))


def _figures(out: Path) -> dict:
    try:
        return json.loads(_read(out / "figures.json"))
    except (FileNotFoundError, json.JSONDecodeError):  # A stage can be killed while it writes.
        return {}


def _end_of_log(out: Path) -> str:
    return "\n".join(["```", *_read(out / _LOG).splitlines()[-20:], "```"])


def _read(path: Path) -> str:
    return path.read_text(errors="replace")
