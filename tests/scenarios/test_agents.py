"""Whole jobs with tools: their faults, their resumes, their outputs, and a real OpenEnv server."""

import json
import random
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests import calling_model, harness, tools
from tests.harness import ROOT, layout, read_jsonl, wait_until, write_jsonl
from tests.scenarios.test_reward_workers import assert_all_end
from tests.test_episodes import ENVIRONMENT, TOOLS

ACT = f"algorithm.tools=[{tools.__file__}:act]"


def acting(folder, *ways):
    calls = [{"name": "act", "arguments": {"how": how}} for how in ways]
    return [*calling_model.overrides(calling_model.make(folder / "model", calls), folder), ACT]


def started_by_tools(folder):
    processes = []
    for pid in (folder / "pids.txt").read_text().split():
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    return processes


def test_tools_that_hang_exit_or_flood_leave_the_run_going(train, tmp_path):
    options = acting(tmp_path, "hang", "exit", "flood", "flood")
    limits = ["algorithm.tool_timeout_s=1", "algorithm.max_turns=2", "trainer.max_steps=2"]
    run = train(*options, *limits, *layout("pp=2"))
    failures, timeouts, cut = (
        sum(row[f"tools/{name}"] for row in run.steps)
        for name in ("failures", "timeouts", "cut_replies")
    )
    assert failures > timeouts > 0 and cut > failures
    assert run.output.count("Warning: the tool act has failed") == 1
    assert all(row["train/grad_norm"] > 0 for row in run.steps) and (run.run_dir / "hf").exists()
    assert_all_end(started_by_tools(tmp_path))


HOLDING = """
import os
from tests import tools
from tests.tools import Counter

class Holding(Counter):
    def reset(self, row):
        return super().reset(row)

    def chatter(self) -> str:
        "Say something."
        return tools.act("hang") if self.row > 1 and os.path.exists("hold") else "Hello."
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_ends_during_a_call_leaves_nothing_and_resumes(
    start, train, caller, tmp_path, how
):
    (tmp_path / "holding.py").write_text(HOLDING)
    options = [
        *calling_model.overrides(caller, tmp_path),
        "algorithm.environment=holding.py:Holding",
    ]
    options += ["checkpoint.every=1", "trainer.max_steps=2", *layout("pp=2")]
    (tmp_path / "hold").touch()
    run = start(*options)
    saved = run.run_dir / "checkpoints/step-000001"
    wait_until(lambda: (tmp_path / "pids.txt").exists() and saved.exists())
    processes = run.family() + started_by_tools(tmp_path)
    # A scheduler signals every process. After a kill the others have to end by themselves.
    for process in [psutil.Process(run.process.pid), *processes * (how == signal.SIGTERM)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(how)
    assert_all_end(processes)
    run.process.join()
    assert [row["step"] for row in run.steps] == [1]

    (tmp_path / "hold").unlink()
    resumed, whole = train(*options), train(*options, "run_dir=whole", "parallel.pp=1")
    for name in ("reward/mean", "tools/calls", "tools/failures", "train/grad_norm"):
        expected = [row[name] for row in whole.steps]
        assert [row[name] for row in resumed.steps] == pytest.approx(expected, rel=1e-4)


def test_a_reset_that_fails_on_one_rank_saves_and_stops_them_all(train, caller, tmp_path):
    (tmp_path / "holding.py").write_text(
        HOLDING.replace("return super()", "1 / (row - 3); super()")
    )
    options = [
        *calling_model.overrides(caller, tmp_path),
        "algorithm.environment=holding.py:Holding",
    ]
    run = train(*options, *layout("dp=2"), status=1)
    assert "could not be made and reset" in run.output and "Traceback" not in run.output
    assert (run.run_dir / "checkpoints/step-000001").exists()


def test_a_resume_with_another_docstring_is_told_the_cause(train, caller, tmp_path):
    options = [*calling_model.overrides(caller, tmp_path), "data.template=chatml_tools"]
    options += ["algorithm.environment=holding.py:Holding", "packing.max_tokens=1024"]
    (tmp_path / "holding.py").write_text(HOLDING)
    train(*options, "trainer.stop_after=1")
    (tmp_path / "holding.py").write_text(HOLDING.replace("Say something", "Speak"))
    assert "a tool's name, hints or docstring have changed" in train(*options, status=2).output


def test_validation_eval_and_wandb_show_whole_episodes(train, caller, tmp_path):
    options = [*calling_model.overrides(caller, tmp_path), *ENVIRONMENT, "trainer.max_steps=1"]
    validation = [f"data.validation={tmp_path / 'prompts.jsonl'}", "algorithm.pass_at=3"]
    run = train(*options, *validation, "algorithm=gspo", "logger=wandb")
    shown = read_jsonl(run.run_dir / "completions/train-step-000001.jsonl")
    [path] = run.run_dir.glob("wandb/offline-run-*/files/media/table/rollouts*.json")
    table = json.loads(path.read_text())
    column = table["columns"].index("transcript")
    assert [row[column] for row in table["data"]] == [str(one["transcript"]) for one in shown]

    validated = read_jsonl(run.run_dir / "completions/validation-step-000001.jsonl")
    assert len(validated) == 6 * 4 and max(one["turns"] for one in validated) > 1
    last = run.steps[-1]
    assert last["val/turns"] == pytest.approx(sum(one["turns"] for one in validated[:6]) / 6)
    harness.start(tmp_path, "task=eval", "run_dir=run").finish()
    [path] = run.run_dir.glob("eval*/**/completions.jsonl")
    assert [one["transcript"] for one in read_jsonl(path)] == [x["transcript"] for x in validated]


@pytest.mark.parametrize("preset", ["dapo", "dr_grpo"])
def test_the_other_presets_train_on_episodes(train, caller, tmp_path, preset):
    options = [x for x in calling_model.overrides(caller, tmp_path) if "average" not in x]
    run = train(*options, *TOOLS, f"algorithm={preset}", "trainer.max_steps=1")
    [row] = run.steps
    assert row["tools/calls"] > 0 and row["train/grad_norm"] > 0 and row["train/logprob_gap"] < 1e-4


@pytest.fixture
def guessing_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        sys.executable,
        ROOT / "examples/guessing_server.py",
        f"--port={port}",
        "--sessions=8",
    ]

    def is_ready():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as server:
        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_each_episode_plays_its_own_game_on_an_openenv_server(train, tmp_path, guessing_url):
    calls = [{"name": "guess", "arguments": {"number": number}} for number in range(1, 9)]
    options = calling_model.overrides(calling_model.make(tmp_path / "model", calls), tmp_path)
    rows = [{"question": "Guess.", "game": game} for game in range(6)]
    run = train(
        *(option for option in options if "rewards" not in option),
        f"data.train={write_jsonl(tmp_path / 'games.jsonl', rows)}",
        f"algorithm.environment={ROOT / 'examples/guessing_game.py'}:GuessingGame",
        "algorithm.max_new_tokens=200",
        env={"GUESSING_URL": guessing_url},
    )
    records = [one for path in run.run_dir.glob("completions/*") for one in read_jsonl(path)]
    for record in records:
        assert record["prompt"][0]["content"] == "Guess. I am thinking of a number from 1 to 8."
        secret = random.Random(record["row"]).randint(1, 8)
        guesses = []
        for message in record["transcript"]:
            guesses += [x["function"]["arguments"]["number"] for x in message.get("tool_calls", [])]
        replies = [one["content"] for one in record["transcript"] if one["role"] == "tool"]
        made = guesses[: record["tool_calls"]]
        played = made[: made.index(secret) + 1] if secret in made else made
        hints = [["Right.", "Lower.", "Higher."][np.sign(guess - secret)] for guess in played]
        assert replies[: len(hints)] == hints[: len(replies)]
        assert record["rewards/GuessingGame"] == (1 / len(played) if secret in made else 0)
    assert len(records) == 24 and any(record["reward"] for record in records)
