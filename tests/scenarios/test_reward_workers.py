"""Whole jobs, whose reward code must neither hang, end nor outlive them."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests import rewards
from tests.harness import is_gone, wait_until
from tests.test_grpo import grpo  # noqa: F401
from tests.test_rewards import make_scorer, rewards_of, score


def using(*functions):
    specs = [f"{rewards.__file__}:{function.__name__}" for function in functions]
    return f"algorithm.rewards=[{','.join(specs)}]"


def noted_processes(folder):
    path = folder / "pids"
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    processes = []
    for pid in set(path.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    return processes


def assert_all_end(processes):
    deadline = time.monotonic() + 20
    wait_until(lambda: all(map(is_gone, processes)) or time.monotonic() > deadline)
    left = [process for process in processes if not is_gone(process)]
    for process in left:
        process.kill()
    assert not left


def test_a_kept_executor_ends_with_a_gspo_job(start, grpo, tmp_path):  # noqa: F811
    run = start(*grpo, "algorithm=gspo", using(rewards.kept_executor), "parallel.dp=2")
    run.wait_for("Finished")
    assert_all_end(noted_processes(tmp_path))
    run.finish()
    assert all(row["reward/failures"] == 0 for row in run.steps)
    assert all(row["train/clip_fraction"] > 0 for row in run.steps)  # The preset's clip acts.


@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_nothing_outlives_a_killed_job(start, grpo, tmp_path, victim):  # noqa: F811
    run = start(*grpo, using(rewards.leaves_a_daemon_and_hangs))
    processes = noted_processes(tmp_path) + run.family()
    (run.process if victim == "launcher" else run.family()[0]).kill()
    assert_all_end(processes)


def test_a_signal_to_every_process_is_no_reward_failure(start, train, grpo, tmp_path):  # noqa: F811
    options = [*grpo, using(rewards.waits_in_the_second_step, rewards.noise), "parallel.tp=2"]
    run = start(*options)
    noted_processes(tmp_path)
    for process in [psutil.Process(run.process.pid), *run.family()]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    assert "failed" not in run.finish().output
    assert [row["reward/failures"] for row in run.steps] == [0]
    resumed, whole = train(*options), train(*options, "run_dir=whole")
    for name in ("reward/mean", "train/grad_norm"):
        assert [row[name] for row in resumed.steps] == [row[name] for row in whole.steps]


def test_a_reward_that_exits_fails_the_job_by_name(train, grpo, tmp_path):  # noqa: F811
    (tmp_path / "judge.py").write_text("import os\ndef quits(**_): os._exit(0)")
    run = train(*grpo, "algorithm.rewards=[judge.py:quits]", status=1)
    assert "Reward quits failed" in run.output and "Traceback" not in run.output
    assert not (run.run_dir / "hf").exists()


def test_rewards_that_import_large_libraries_run_unchanged(tmp_path):
    (tmp_path / "heavy.py").write_text(
        "def draws(completions, trainer_state):\n"
        "    import torch\n"
        "    drawn = torch.rand(len(completions))\n"
        "    from transformers import TrainerState\n"
        "    assert isinstance(trainer_state, TrainerState)\n"
        "    return drawn\n"
    )
    scorer = make_scorer([f"{tmp_path}/heavy.py:draws"])
    [[first]], [[again]] = (rewards_of(score(scorer, ["a"])) for _ in range(2))
    assert 0 < first == again < 1
    scorer = make_scorer(["trl.rewards:think_format_reward", "trl.rewards:accuracy_reward"])
    assert rewards_of(score(scorer, ["\\boxed{4}", "\\boxed{5}"])) == [[1, 0]]
