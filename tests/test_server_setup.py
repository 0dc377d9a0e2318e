"""What can be checked of `rollout=sglang` without a server. tests/servers has the real ones."""

import asyncio
import signal
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from nemo_like.config.checks import check
from nemo_like.errors import UserError
from nemo_like.servers.completions import really_reports_routing
from nemo_like.servers.kinds import Completion
from nemo_like.servers.probe import ProbeHistory
from nemo_like.training.job import prepare_job
from tests import reference
from tests.harness import compose, is_gone, wait_until
from tests.test_grpo import grpo  # noqa: F401

SERVERS = "algorithm=grpo rollout=sglang"
RUNNING = f"{SERVERS} rollout.urls=[http://node7:30000]"


def prepared(base, overrides):
    config = compose(*base, "device=cpu", *overrides.split())
    check(config)
    return prepare_job(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.max_staleness=1", "built-in sampler has none. Add rollout=sglang"),
        ("rollout=sglang", "algorithm=sft does not sample"),
        (f"{RUNNING} rollout.servers=2", "rollout.servers is for servers that the job starts"),
        (f"{SERVERS} rollout.urls=[node7:30000]", "such as http://node7:30000"),
        (f"{SERVERS} rollout.urls=[http://node7:port]", "such as http://node7:30000"),
        (f"{SERVERS} rollout.urls=['http://me:secret@node7']", "holds a password, which"),
        (f"{SERVERS} rollout.urls=[http://a:1,http://a:1/]", "names a server twice"),
        (f"{SERVERS} rollout.program=nowhere", "rollout.program=nowhere is not found"),
        (f"{SERVERS} rollout.options=fast", "must be a mapping"),
        (f"{SERVERS} rollout.options={{api_key:x}}", "cannot set api_key"),
        (f"{RUNNING} algorithm.kv_cache_gb=1", "a server sizes its own cache"),
        ("algorithm=grpo algorithm.replay_routing=true", "needs a mixture of experts"),
    ],
)
def test_refusals(base, overrides, message):
    with pytest.raises(UserError, match=message):
        prepared(base, overrides)


def test_a_quantised_model_is_refused(base, tmp_path):
    folder = reference.make_model(tmp_path)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    reference.edit_config(folder, quantization_config=fp8)
    with pytest.raises(UserError, match="could not take the trained ones"):
        prepared(base, f"{RUNNING} model.name={folder}")


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        ("", None),
        ("rollout.max_staleness=1", 2),
        ("rollout.max_staleness=1 algorithm.importance_cap=5", 5),
        ("rollout.max_staleness=1 algorithm.importance_cap=null", None),
    ],
)
def test_stale_rollouts_are_corrected_by_default(base, grpo, monkeypatch, overrides, cap):  # noqa: F811
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")
    job = prepared([*base, *grpo], f"{RUNNING} {overrides}")
    assert job.config.algorithm.importance_cap == cap


def test_an_algorithm_that_does_not_correct_stale_rollouts_gets_none(base, tmp_path):
    (tmp_path / "own.py").write_text(
        "from nemo_like.algorithms.api import RolloutAlgorithm\n"
        "class Own(RolloutAlgorithm):\n"
        "    def update(self, groups, models, trainer): pass\n"
    )
    overrides = f"{RUNNING} rollout.max_staleness=1 algorithm={tmp_path}/own.py:Own"
    with pytest.raises(UserError, match="define `for_stale_rollouts`"):
        prepared(base, overrides.removeprefix("algorithm=grpo"))


def test_in_bf16_a_server_that_repeats_itself_is_stale_once_the_trainer_has_moved():
    rng = np.random.default_rng(0)
    trainer = rng.normal(-3, 1, 64).astype(np.float32)
    noise = rng.normal(0, 0.03, (3, 64)).astype(np.float32)
    history = ProbeHistory(tolerance=0.25)
    server = trainer + noise[0]
    assert history.objection(server, trainer) is None
    assert history.objection(server, trainer + noise[1]) is None  # That may be only rounding.
    assert "its own not at all" in history.objection(server, trainer + 4 * noise[1])
    assert history.objection(trainer + 4 * noise[1] + noise[2], trainer + 4 * noise[1]) is None
    assert "logprob_tolerance=0.25" in history.objection(server * np.nan, trainer)


class Reporting:
    """A server whose completions have three tokens, and whose routing is `routing(tokens)`."""

    def __init__(self, routing):
        self.routing = routing

    async def complete(self, prompt, count, sampling):
        routing = np.int16(self.routing(len(prompt) + 2)).ravel()
        return [Completion(np.int32([4, 5, 6]), np.float32([-1] * 3), False, "", routing)]


@pytest.mark.parametrize(
    ("top_k", "routing", "is_real"),
    [
        (2, lambda tokens: [[[0, 0], [3, 1]]] * tokens, True),  # The first layer has no router.
        (2, lambda tokens: [[[0, 0], [3, 1]]] * (tokens - 1) + [[[0, 0], [0, 0]]], False),
        (2, lambda tokens: [[[0, 0], [4, 1]]] * tokens, False),
        (2, lambda tokens: [[[0, 0], [3, 1]]] * (tokens - 1), False),
        (1, lambda tokens: [[[0], [token % 2]] for token in range(tokens)], True),
        (1, lambda tokens: [[[0], [0]]] * tokens, False),
        (1, lambda tokens: [[[0], [1]]] * (tokens - 2) + [[[0], [0]]] * 2, False),
    ],
)
def test_a_routing_that_the_server_did_not_see_is_not_replayed(top_k, routing, is_real):
    model = SimpleNamespace(layers=2, routed_layers=[1], experts=4, experts_per_token=top_k)
    assert asyncio.run(really_reports_routing(model, Reporting(routing))) == is_real


@pytest.fixture
def never_ready(tmp_path):
    """Overrides for a server that starts a daemon and then waits, unless it is to fail."""
    program = tmp_path / "server"
    program.write_text(
        f"#!{sys.executable}\n"
        "import os, subprocess, sys, time\n"
        "if '--fail' in sys.argv: sys.exit('There is no room for the model.')\n"
        "daemon = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        "print(os.getpid(), daemon.pid, flush=True)\n"
        "time.sleep(300)\n"
    )
    program.chmod(0o755)
    return "rollout=sglang", f"rollout.program={program}"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0)])
def test_no_server_outlives_its_job(start, grpo, never_ready, number, status):  # noqa: F811
    run = start(*grpo, *never_ready, "parallel.dp=2")
    log = run.run_dir / "servers" / "0.log"
    wait_until(lambda: log.exists() and log.read_text())
    processes = [psutil.Process(int(pid)) for pid in log.read_text().split()]
    psutil.Process(run.process.pid).send_signal(number)
    run.finish(status)
    wait_until(lambda: all(map(is_gone, processes)))
    assert len(processes) == 2 and ("Stopped before step 1" in run.output) == (status == 0)


def test_a_server_that_cannot_start_is_named_with_its_log(train, grpo, never_ready):  # noqa: F811
    run = train(*grpo, *never_ready, "rollout.options={fail:true}", "parallel.dp=2", status=1)
    assert "ended before it was ready. Its log" in run.output and "Traceback" not in run.output
    assert run.output.count("There is no room for the model.") == 1
