"""logger.also, read back with each logger's own reader."""

import os
import shutil
import socket
import sys
from urllib.parse import quote

import pytest

from tests import harness

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_DISABLE_AGENT_HINT="true")


def by_name(rows):
    series = {}
    for row in rows:
        for name in row.keys() - {"step"}:
            series.setdefault(name, []).append((row["step"], row[name]))
    return series


def assert_loggers_agree(run):
    """Returns the MLflow run."""
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = by_name(run.metrics)
    events = EventAccumulator(str(run.run_dir / "tensorboard"), purge_orphaned_data=False).Reload()
    client = MlflowClient(f"sqlite:///{run.run_dir}/mlflow.db")
    [tracked] = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert set(events.Tags()["scalars"]) == set(tracked.data.metrics) == set(expected)
    for name, points in expected.items():
        history = client.get_metric_history(tracked.info.run_id, name)
        assert sorted((one.step, one.value) for one in history) == points
        rounded = [(step, pytest.approx(value, rel=1e-6)) for step, value in points]
        assert [(one.step, one.value) for one in events.Scalars(name)] == rounded
    return tracked


def _forbid_the_network():
    def refuse(event, arguments):
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            print(f"Warning: looked up {arguments[0]}", flush=True)
            raise OSError("This test allows no network.")

    sys.addaudithook(refuse)


def test_both_hold_each_line_of_metrics_jsonl_once(train, rows, tmp_path):
    from tests.scenarios.test_wandb import read_records

    validation = harness.write_jsonl(tmp_path / "validation.jsonl", rows[:4])
    options = ["logger.also=[tensorboard,mlflow]", f"data.validation={validation}"]
    options += ["checkpoint.every=1", "checkpoint.keep=5", "checkpoint.best=val/loss"]
    env = {"MLFLOW_EXPERIMENT_NAME": "mine", "MLFLOW_TRACKING_URI": None}
    # Any of these would turn MLflow's telemetry off.
    env |= dict.fromkeys(["MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "PYTEST_CURRENT_TEST", "CI"])
    run = train(*options, "trainer.stop_after=2", env=env, prepare=_forbid_the_network)
    assert "Warning" not in run.output and "INFO" not in run.output
    first = assert_loggers_agree(run)
    assert (first.info.status, first.data.params["optim.lr"]) == ("FINISHED", "0.001")

    # As after a crash, step 2 is trained again, and with another result.
    shutil.rmtree(run.run_dir / "checkpoints/step-000002")
    second = assert_loggers_agree(train(*options, "optim.lr=0.01", "trainer.stop_after=2", env=env))

    run = train(*options, "optim.lr=0.02", "logger=offline", env=env)
    third = assert_loggers_agree(run)
    assert third.info.run_id == second.info.run_id and third.data.tags["changed.optim.lr"] == "0.02"
    assert {path.name for path in tmp_path.iterdir()} == {"run", "validation.jsonl"}
    [path] = run.run_dir.glob("wandb/offline-run-*/*.wandb")
    summaries = [record["summary"] for record in read_records(path) if record["type"] == "summary"]
    best = min(run.metrics, key=lambda row: row.get("val/loss", 99))
    expected = {"best/step": best["step"], "best/val/loss": best["val/loss"]}
    assert any(expected.items() <= summary["update"].items() for summary in summaries)


def test_mlflow_catches_up_and_drops_steps_that_were_retrained_without_it(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    from nemo_like.config import Config
    from nemo_like.runtime.mlflow_run import MlflowRun
    from nemo_like.runtime.other_loggers import StepValues

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run_dir = tmp_path / "a run? 100%"
    run_dir.mkdir()

    def job(*rows):
        MlflowRun(Config(), run_dir, [StepValues(n, row, 1.0 + n) for n, row in enumerate(rows)])
        client = MlflowClient(f"sqlite:///{quote(str(run_dir))}/mlflow.db")
        [run] = client.search_runs([client.get_experiment_by_name("nemo-like").experiment_id])
        values = [one.value for one in client.get_metric_history(run.info.run_id, "loss")]
        assert values == [row["loss"] for row in rows] and run.data.metrics == rows[-1]
        return run.info.run_id

    first = job({"loss": 3})
    assert job({"loss": 3, "val": 1}, {"loss": 2, "val": 4}) == first
    assert job({"loss": 3, "val": 1}, {"loss": 5, "val": 4}, {"loss": 1, "val": 0}) != first
    assert (run_dir / "mlflow.db").exists() and list(tmp_path.iterdir()) == [run_dir]


def test_mlflows_variables_choose_the_store_and_the_run(train, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = (tmp_path / "store").as_uri()
    client = MlflowClient(uri)
    mine = client.create_run(client.create_experiment("mine")).info.run_id
    env = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_RUN_ID": mine, "MLFLOW_ALLOW_FILE_STORE": None}
    run = train("logger.also=[mlflow]", env=env)
    history = client.get_metric_history(mine, "train/loss")
    assert [(one.step, one.value) for one in history] == by_name(run.metrics)["train/loss"]
    assert not (run.run_dir / "mlflow.db").exists()


def test_a_silent_server_and_a_broken_folder_cost_only_warnings(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:  # It never answers.
        env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{server.getsockname()[1]}"}
        run = train("logger.also=[mlflow,tensorboard]", "logger.timeout_s=1", env=env)
    assert "mlflow has not finished after 3 s" in run.output
    assert "tensorboard has stopped" in run.output and "Finished 3 steps" in run.output
    assert not (run.run_dir / "mlflow.db").exists()


def _without_mlflow():
    sys.modules["mlflow"] = None


def test_a_missing_package_is_refused_with_the_cure(train):
    run = train("logger.also=[mlflow]", prepare=_without_mlflow, status=2)
    assert "pip install 'nemo-like[mlflow]'" in run.output and not run.run_dir.exists()


def test_mlflow_accepts_any_name_of_a_metric():
    from mlflow.utils.validation import _validate_metric_name

    from nemo_like.runtime.mlflow_run import _valid_name

    assert _valid_name("val/pass@8") == "val/pass_at_8"
    for name in ("a (b)", "../x", "..x", "a//b/", "/a/./b", "é+", "x" * 300):
        _validate_metric_name(_valid_name(name))
