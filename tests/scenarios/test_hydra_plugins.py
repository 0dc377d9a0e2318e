"""Sweeps with Hydra's real Optuna sweeper and submitit launcher."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.command_line import refusal_of
from tests.harness import ROOT, read_jsonl, wait_until, write_jsonl
from tests.scenarios.test_choosing_an_algorithm import ALGORITHM, SPEC

OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=0"]
SUBMITIT = "hydra/launcher=submitit_local"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def assert_best_trial(sweep_dir, metric, best):
    values = [read_jsonl(path)[-1][metric] for path in sweep_dir.glob("*/metrics.jsonl")]
    results = yaml.safe_load((sweep_dir / "optimization_results.yaml").read_text())
    assert len(set(values)) == 2 and results["best_value"] == best(values)


def test_optuna_finds_the_lowest_validation_loss(train, rows, tmp_path):
    write_jsonl(tmp_path / "held_out.jsonl", rows[:4])
    search = ["data.validation=held_out.jsonl", "optim.eps=tag(log,interval(1e-5,1e-2))"]
    assert "Best parameters" in train(*OPTUNA, *search, "-m").output
    assert_best_trial(tmp_path / "run", "val/loss", min)


def test_optuna_finds_the_highest_reward_through_submitit(train, tmp_path):
    write_jsonl(tmp_path / "prompts.jsonl", [{"question": "1+1?", "answer": "2"}] * 2)
    write_jsonl(tmp_path / "held_out.jsonl", [{"question": "1+2?", "answer": "3"}])
    (tmp_path / "mine.py").write_text("def one(completions, **_): return [1] * len(completions)")
    job = ["model.name=tiny", "data.train=prompts.jsonl", "data.validation=held_out.jsonl"]
    job += ["algorithm=grpo", "algorithm.rewards=[mine.py:one]", "algorithm.max_new_tokens=2"]
    # The reward is then the value that Optuna has chosen.
    job += ["algorithm.reward_weights=['${algorithm.temperature}']", "packing.max_tokens=null"]
    train(*OPTUNA, SUBMITIT, *job, "algorithm.temperature=interval(1,2)", "run_dir=null", "-m")
    [sweep_dir] = (tmp_path / "outputs").iterdir()
    assert_best_trial(sweep_dir, "val/reward", max)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "by val/loss, but there is nothing to validate on. Set data.validation"),
        ("task=preview", "which task=preview does not measure"),
        ("data=demo algorithm=choice(grpo,dapo)", "add hydra.sweeper.direction=maximize"),
        (SUBMITIT, "nothing to validate on"),
    ],
)
def test_a_search_without_a_usable_value_is_refused(capsys, arguments, message):
    assert message in refusal_of(capsys, "-m", *OPTUNA, "seed=choice(1,2)", *arguments.split())


def test_a_search_is_refused_on_the_ranks_of_torchrun(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "a search of its own" in refusal_of(capsys, "-m", *OPTUNA, "seed=choice(1,2)")


def test_a_users_algorithm_gets_to_the_jobs_of_submitit(train, tmp_path):
    (tmp_path / "algos").mkdir()
    (tmp_path / "algos/mine.py").write_text(ALGORITHM)
    job = [f"algorithm={SPEC}", "algorithm.decay.rate=2", "trainer.max_steps=1"]
    train(SUBMITIT, *job, "-m")
    [state] = tmp_path.glob("run/*/checkpoints/*/state.json")
    settings = json.loads(state.read_text())["settings"]
    assert (settings["algorithm.name"], settings["algorithm.decay.rate"]) == (SPEC, 2)


def test_submitit_requeues_a_job_once_it_has_saved(base, tmp_path):
    command = [sys.executable, ROOT / "train.py", *base, SUBMITIT, "trainer.max_steps=40", "-m"]
    with subprocess.Popen(command) as sweep:
        wait_until(lambda: any(tmp_path.glob("run/*/metrics.jsonl")) or sweep.poll() is not None)
        [controller] = psutil.Process(sweep.pid).children()
        [job] = controller.children()
        wait_until(lambda: next(tmp_path.glob("run/*/metrics.jsonl")).stat().st_size)
        job.send_signal(signal.SIGUSR2)  # submitit's warning of the time limit.
    assert sweep.returncode == 0
    [log] = tmp_path.glob("run/.submitit/*/*.out")
    assert "Resuming from step" in log.read_text()
    [metrics] = tmp_path.glob("run/*/metrics.jsonl")
    assert [row["step"] for row in read_jsonl(metrics)] == list(range(1, 41))
