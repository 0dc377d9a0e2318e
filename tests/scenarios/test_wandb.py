"""The real offline wandb file, read back."""

import json
import signal
import socket
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.conftest import LENGTHS
from tests.harness import is_gone, layout, wait_until


def read_records(path):
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def history(records):
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    return [{key: value for key, value in row.items() if key[0] != "_"} for row in rows]


def test_one_run_holds_the_config_and_each_dp_ranks_longest_sample(train):
    run = train("logger=wandb", "partition=round_robin", *layout("pp=2 dp=2"))
    [path] = run.run_dir.glob("wandb/offline-run-*/*.wandb")
    records = read_records(path)
    logged = history(records)
    assert logged == run.metrics and all(row["train/loss"] > 4 for row in logged)
    for row, start in zip(logged, (0, 6, 12), strict=True):
        for rank in (0, 1):
            lengths = LENGTHS[start : start + 6][rank::2]
            assert row[f"max_seq_in_batch/dp_rank_{rank}"] == max(lengths)
            assert row[f"tokens/dp_rank_{rank}"] == sum(lengths)
            assert row[f"compute_s/dp_rank_{rank}"] > 0
    described = next(record["run"] for record in records if record["type"] == "run")
    config = described["config"]["update"]
    assert (config["device"], config["parallel"]["pp"]) == ("cpu", 2)


def test_a_resume_continues_the_same_wandb_run(train):
    train("logger=wandb", "trainer.stop_after=1")
    run = train("logger=wandb")
    paths = sorted(run.run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in paths}) == 1
    assert [row for path in paths for row in history(read_records(path))] == run.metrics


def test_an_unreachable_server_means_offline(train):
    with socket.socket() as silent:  # Bound, but not listening.
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": url}
        run = train("logger=wandb", "logger.timeout_s=2", env=env)
    assert "wandb cannot be reached" in run.output
    [path] = run.run_dir.glob("wandb/offline-run-*/*.wandb")
    assert history(read_records(path)) == run.metrics


def _signal_wandb_before_step_2(number):
    from nemo_like.runtime.report import Reporter

    log = Reporter.log

    def log_without_service(self, row, **options):
        if row["step"] == 2:
            (service,) = (p for p in psutil.Process().children() if "wandb" in p.name())
            service.send_signal(number)
            wait_until(lambda: is_gone(service))
        log(self, row, **options)

    Reporter.log = log_without_service


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_outlives_wandbs_service(train, number):
    run = train("logger=wandb", prepare=partial(_signal_wandb_before_step_2, number))
    assert run.output.count("wandb has stopped") == 1 and "Traceback" not in run.output
    assert [row["step"] for row in run.steps] == [1, 2, 3]
    assert (run.run_dir / "hf" / "config.json").exists()
