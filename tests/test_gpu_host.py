"""The logic of the GPU host's runner and benchmarks. tests/cluster builds the bundle itself."""

import importlib
import json
import math
import os
import sys
import time
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
STAGE_NAMES = ["first", "second", "third"]

# Starts a child in a process group of its own, as the tests' harness does, and then hangs.
_HANGS = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], process_group=0)
print(child.pid, flush=True)
time.sleep(60)
"""
_WRITES_FIGURES = """
import pathlib, sys
out = pathlib.Path(sys.argv[1])
(out / "summary.md").write_text("The summary.")
(out / "figures.json").write_text('{"tokens": 7}')
(out / "job.log").write_text("Warning: SwiGLU failed its start-up check.\\nWarning: other.\\n")
"""


@pytest.fixture
def script(monkeypatch):
    """Imports a script, which finds its own imports beside it."""
    monkeypatch.syspath_prepend(ROOT / "scripts/gpu_host")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def call(script, tmp_path):
    """One call of the runner, whose stages are the given Python programs."""
    host_stages, host_report = script("host_stages"), script("host_report")

    def stage(name, program):
        return host_stages.HostStage(name, lambda out, _: [sys.executable, "-c", program, str(out)])

    def call(limit_s=60, deadline=math.inf, gpu="H100", rehearsal=False, **programs):
        report = host_report.HostReport(tmp_path, STAGE_NAMES, {"GPUs": gpu}, rehearsal)
        stages = [stage(name, program) for name, program in programs.items()]
        return host_stages.run_stages(stages, report, dict(os.environ), limit_s, deadline)

    return call


def recorded(folder):
    return json.loads((folder / "report.json").read_text())["stages"]


def statuses(folder):
    return {name: stage["status"] for name, stage in recorded(folder).items()}


def stage_log(folder, name):
    with zipfile.ZipFile(folder / "logs.zip") as archive:
        return archive.read(f"{name}/stage.log").decode().splitlines()


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_stage_that_fails_or_hangs_does_not_stop_the_next(call, tmp_path):
    assert not call(first="raise SystemExit('no ' + 'luck')", second=_HANGS, third="", limit_s=3)
    assert statuses(tmp_path) == {
        "first": "failed with status 1",
        "second": "timed out",
        "third": "passed",
    }
    assert "no luck" in (tmp_path / "report.md").read_text()
    child, deadline = int(stage_log(tmp_path, "second")[-1]), time.monotonic() + 10
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(child)


def test_the_report_accumulates_and_a_repeated_stage_replaces_its_part(call, tmp_path):
    assert not call(first=_WRITES_FIGURES, second="raise SystemExit(3)")
    assert call(second="print('again')", gpu="H200")
    assert statuses(tmp_path) == {"first": "passed", "second": "passed"}
    assert recorded(tmp_path)["first"]["figures"] == {"tokens": 7}
    assert stage_log(tmp_path, "second")[-1] == "again"
    with zipfile.ZipFile(tmp_path / "logs.zip") as archive:
        assert "first/job.log" in archive.namelist()
        assert archive.namelist().count("second/stage.log") == 1
    text = (tmp_path / "report.md").read_text()
    assert "| third | not run |" in text
    assert "This stage ran with GPUs: H100." in text
    assert "The summary." in text
    assert "SwiGLU failed its start-up check" in text
    assert "Warning: other" not in text


def test_the_limit_of_a_call_cuts_one_stage_short_and_leaves_the_rest(call, tmp_path):
    assert not call(first="import time; time.sleep(60)", second="", deadline=time.monotonic() + 1)
    assert statuses(tmp_path) == {"first": "timed out"}


def test_the_temporary_files_of_a_stage_are_deleted(call, tmp_path):
    assert call(first="import tempfile; print(tempfile.mkdtemp())")
    left = Path(stage_log(tmp_path, "first")[-1])
    assert left.is_absolute()
    assert not left.exists()


def test_a_rehearsal_says_so_and_never_mixes_with_a_real_run(call, tmp_path):
    call(first="", rehearsal=True)
    assert "none of its figures is a measurement" in (tmp_path / "report.md").read_text()
    with pytest.raises(SystemExit, match="cannot share"):
        call(second="")


def test_tests_that_all_skip_do_not_pass(script, tmp_path):
    host_stages = script("host_stages")
    report = script("host_report").HostReport(tmp_path, ["tests"], {}, rehearsal=False)
    all_skip = [sys.executable, "-c", "print('[gw0] [100%] SKIPPED tests/test_a.py::test_one')"]
    stage = replace(host_stages.make_stage("tests", False, []), command=lambda *_: all_skip)
    assert not host_stages.run_stages([stage], report, dict(os.environ), 60, math.inf)
    assert statuses(tmp_path) == {"tests": "checked nothing"}


def test_the_tests_of_a_killed_stage_are_counted(script, tmp_path):
    (tmp_path / "stage.log").write_text(
        "[gw0] [ 10%] PASSED tests/test_a.py::test_one[cuda] \n"
        "tests/test_a.py::test_hangs[cuda] \n"
        "[gw1] [ 20%] FAILED tests/test_a.py::test_two[cuda-tp=1 pp=1] \n"
        "[gw1] [ 30%] PASSED tests/test_a.py::test_three[cuda] \n"
    )
    assert script("host_stages").summarise_tests(tmp_path) == (
        "2 passed, 1 failed.\n\n- FAILED `tests/test_a.py::test_two[cuda-tp=1 pp=1]`"
    )


def test_a_bundle_over_the_limit_is_refused(script, tmp_path):
    folder, archive = tmp_path / "bundle", tmp_path / "bundle.tar.gz"
    folder.mkdir()
    (folder / "large.whl").write_bytes(os.urandom(2**20))
    with pytest.raises(SystemExit, match=r"large\.whl"):
        script("make_bundle").pack(folder, archive, size_limit=2**20)
    assert not archive.exists()


@pytest.mark.parametrize(
    "program, seconds, problem",
    [
        ("raise SystemExit('CUDA out of ' + 'memory.')", 60, "out of memory"),
        ("raise SystemExit(2)", 60, "failed with status 2"),
        ("import time; time.sleep(60)", 0.5, "stopped after"),
        ("", -1, "not tried"),
    ],
)
def test_a_benchmark_outlives_a_run_of_trl(
    script, tmp_path, monkeypatch, program, seconds, problem
):
    runs, workload = script("gpu_runs"), script("gpu_workloads").SFT
    monkeypatch.setattr(runs, "trl_command", lambda *_: [sys.executable, "-c", program])
    monkeypatch.setattr(runs, "_SHORTEST_USEFUL_S", 0)
    deadline = time.monotonic() + seconds
    bench = runs.Bench(workload, tmp_path, tmp_path, tmp_path, deadline, rehearsal=False)
    assert bench.measure_trl(1, runs.TrlCandidate("any", [], {})).problem.startswith(problem)


def step(seconds, mfu, loss=1.0):
    figures = {"time/step_s": seconds, "train/mfu": mfu, "train/loss": loss}
    return figures | {"train/tokens": 600, "memory/peak_gb": 10.0}


def test_rates_leave_out_the_warm_up_compiling_and_runs_that_diverge(script):
    from_steps = script("gpu_results").from_steps
    steps = [step(60, 0.01), step(1, 0.6), step(30, 0.02) | {"compiled": True}, step(2, 0.3)]
    measured = from_steps("ours", steps, warmup_steps=1)
    assert measured.tokens_per_s == 400
    assert measured.share_of_peak == pytest.approx(0.4)
    assert from_steps("ours", [step(1, 0.5), step(1, 0.5, loss=None)], warmup_steps=1).problem


def test_targets_are_judged_against_the_fastest_run_of_trl(script):
    results = script("gpu_results")
    ours = results.Measurement("ours", tokens_per_s=300, peak_gb=20, share_of_peak=0.45)
    failed = results.Measurement("failed", problem="out of memory")
    slow = results.Measurement("slow", tokens_per_s=100, peak_gb=10)
    fast = results.Measurement("fast", tokens_per_s=250, peak_gb=30)

    def verdicts(*theirs):
        return list(results.sft_verdicts(ours, list(theirs)).values())

    assert verdicts(failed, slow, fast) == ["met", "missed", "met"]
    assert verdicts(failed, slow) == ["met", "met", "missed"]
    assert verdicts(failed) == ["met", "not measured", "not measured"]
    assert results.with_share_of_peak(slow, ours).share_of_peak == pytest.approx(0.15)
    assert list(results.grpo_verdicts(ours, [failed, slow]).values()) == ["missed"]
    assert list(results.grpo_verdicts(ours, [replace(slow, tokens_per_s=75)]).values()) == ["met"]
    assert list(results.lora_verdicts(ours).values()) == ["missed"]
    assert list(results.lora_verdicts(failed).values()) == ["not measured"]


@pytest.mark.parametrize("name, billions", [("QWEN3_0_6B", 0.596), ("LLAMA3_8B", 8.030)])
def test_random_models_have_the_sizes_of_the_released_ones(script, name, billions):
    models = script("random_models")
    config = models.AutoConfig.for_model(**getattr(models, name))
    weights = sum(map(math.prod, models.read_architecture(config).tensor_shapes().values()))
    assert round(weights / 1e9, 3) == billions
