"""nemo_like.run(), from real scripts, threads and a real notebook kernel."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

import nemo_like
from tests.harness import ROOT, TIMEOUT_S, is_gone, read_jsonl, wait_until
from tests.scenarios.test_choosing_an_algorithm import ALGORITHM

# It has no __main__ guard, and has used torch's threads, after which it could not fork.
TWO_LAYOUTS = """
import logging, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
import psutil, torch
import nemo_like

torch.set_num_threads(2)
torch.ones(999, 999) @ torch.ones(999, 999)
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

def state():
    process = psutil.Process()
    return (
        {number: signal.getsignal(number) for number in signal.valid_signals()},
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        threading.enumerate(), process.num_fds(), process.children(),
        os.getcwd(), dict(os.environ), list(sys.argv), list(sys.path), sys.excepthook,
        list(logging.root.handlers), sorted(logging.root.manager.loggerDict),
        "hydra" in sys.modules, "megatron" in sys.modules,
    )

before = state()
first = nemo_like.run(*sys.argv[1:], "parallel.dp=2", "run_dir=null")
assert state() == before
with ThreadPoolExecutor() as pool:
    second = pool.submit(nemo_like.run, *sys.argv[1:], "parallel.pp=2", "parallel.dp=1").result()
assert state() == before

assert "tokens/dp_rank_1" in first.metrics[0] and "tokens/dp_rank_1" not in second.metrics[0]
assert [row["step"] for row in first.metrics] == [1, 2, 3]
for ours, theirs in zip(first.metrics, second.metrics, strict=True):
    assert abs(ours["train/loss"] - theirs["train/loss"]) < 1e-4
assert first.run_dir.parent.name == "outputs" and str(second.run_dir) == os.path.abspath("run")
for result in (first, second):
    assert result.model_dir == result.run_dir / "hf" and (result.model_dir / "config.json").exists()
"""
ENDLESS = ["trainer.max_steps=100000", "parallel.dp=2"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def has_a_step(tmp_path):
    path = tmp_path / "run/metrics.jsonl"
    return path.exists() and path.stat().st_size


def test_two_layouts_in_turn_leave_the_caller_as_it_was(base, tmp_path):
    (tmp_path / "script.py").write_text(TWO_LAYOUTS)
    script = subprocess.run([sys.executable, "script.py", *base], capture_output=True, text=True)
    assert script.returncode == 0, script.stderr
    assert script.stdout.count("Finished 3 steps") == 2


def test_importing_the_package_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-S", "-c", "import nemo_like; nemo_like.run"], check=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=1", "lr is not a setting. Did you mean optim.lr?"),
        ("--nonsense", "unrecognized arguments: --nonsense"),
        ("--multirun", "takes no --multirun"),
        ("hydra.mode=MULTIRUN", "takes no --multirun"),
    ],
)
def test_bad_config_raises_a_user_error(override, message):
    with pytest.raises(nemo_like.UserError) as caught:
        nemo_like.run(override)
    assert message in str(caught.value)


@pytest.mark.parametrize("override", [["model=tiny"], {"optim.lr": 1e-5}, None])
def test_an_override_that_is_no_string_is_refused_with_the_cure(override):
    with pytest.raises(TypeError, match=r"nemo_like\.run\(\*overrides\)"):
        nemo_like.run(override)


def test_asking_for_the_version_is_no_failure(capsys):
    assert nemo_like.run("--version") == nemo_like.RunResult(None, None, [])
    assert "Hydra" in capsys.readouterr().out


def test_a_rank_of_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(nemo_like.UserError, match="starts its own ranks"):
        nemo_like.run()


def test_a_failure_on_a_rank_raises_a_run_error(base):
    with pytest.raises(nemo_like.RunError, match="The gradient was not finite") as caught:
        nemo_like.run(*base, "optim.lr=1e30")
    assert not isinstance(caught.value, nemo_like.UserError)


def test_each_task_names_what_it_wrote(base, tmp_path, capsys):
    run_dir = tmp_path / "run"
    stopped = nemo_like.run(*base, "trainer.stop_after=1")
    assert (stopped.run_dir, stopped.model_dir) == (run_dir, None)
    assert stopped.metrics == read_jsonl(run_dir / "metrics.jsonl")
    assert "Saved step 1" in capsys.readouterr().out
    assert nemo_like.run("task=export", "run_dir=run").model_dir == run_dir / "hf"
    scored = nemo_like.run("task=eval", "run_dir=run")
    assert scored.run_dir == run_dir / "eval-step-000001" and scored.metrics[0]["val/loss"] > 0
    preview = nemo_like.run(*base, "task=preview", "run_dir=null")
    assert (preview.run_dir / "preview.jsonl").exists() and preview.metrics == []
    assert nemo_like.run("--help") == nemo_like.RunResult(None, None, [])


def test_a_users_algorithm_is_found_on_the_callers_path(base, tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/mine.py").write_text(ALGORITHM)
    monkeypatch.syspath_prepend(tmp_path / "library")
    result = nemo_like.run(*base, "algorithm=mine:Mine", "algorithm.smoothing=0.2")
    assert len(result.metrics) == 3


def test_a_killed_caller_leaves_no_process(base, tmp_path):
    program = "import sys, nemo_like; nemo_like.run(*sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", program, *base, *ENDLESS]) as caller:
        try:
            wait_until(lambda: has_a_step(tmp_path) or caller.poll() is not None)
            family = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(family) >= 3
    wait_until(lambda: all(map(is_gone, family)))


@contextlib.contextmanager
def notebook_kernel(tmp_path):
    from jupyter_client.manager import KernelManager  # A GPU host, which collects this, lacks it.

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT_S)
        yield psutil.Process(manager.provisioner.pid), client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_shows_the_output_and_can_interrupt_the_run(base, tmp_path):
    shown, family = [], []
    with notebook_kernel(tmp_path) as (kernel, client):

        def interrupt_after_a_step(message):
            shown.append(message["content"].get("text", ""))
            if "step 1/100000" in "".join(shown) and not family:
                family.extend(kernel.children(recursive=True))
                kernel.send_signal(signal.SIGINT)  # To the caller alone.

        cell = f"import nemo_like; nemo_like.run(*{[*base, *ENDLESS]})"
        reply = client.execute_interactive(
            cell, output_hook=interrupt_after_a_step, timeout=TIMEOUT_S
        )
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert len(family) >= 3
        wait_until(lambda: all(map(is_gone, family)))
