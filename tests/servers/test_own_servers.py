"""Jobs that start their own servers: on one machine, and on the two nodes of a real SLURM."""

import json
import os
from pathlib import Path

import httpx2
import psutil

from nemo_like.runtime.checkpoints import Checkpoints
from tests import reference, rewards
from tests.cluster.slurm import two_nodes
from tests.harness import is_gone, layout, read_jsonl, wait_until, write_jsonl
from tests.servers.running import GATE, PROGRAM

OWN_SERVERS = ["rollout=sglang", f"rollout.program={PROGRAM}"]


def option_of(server, name):
    arguments = server.cmdline()
    return arguments[arguments.index(name) + 1]


def test_a_mixture_of_experts_on_a_server_that_is_then_killed(start, grpo, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    folder = reference.make_model(
        tmp_path / "moe", "qwen3_moe", tie_word_embeddings=False, **experts
    )
    # With a learning rate of 0, only a wrong replay could set the trainer apart from the server.
    options = [f"model.name={folder}", f"algorithm.rewards=[{GATE}:score]", "optim.lr=0"]
    options += ["logger=offline", *layout("tp=2 pp=2 ep=2")]
    run = start(*grpo, *OWN_SERVERS, *options, prepare=announce_replays)
    wait_until(lambda: (tmp_path / "held-0").exists() or not run.process.is_alive())
    assert run.process.is_alive(), run.output
    family = run.family()
    [keeper] = [process for process in family if "keep_program" in " ".join(process.cmdline())]
    key = json.loads(Path(option_of(keeper, "--config")).read_text())["admin-api-key"]
    url = f"http://127.0.0.1:{option_of(keeper, '--port')}"
    for route in ("/generate", "/begin_weight_update"):
        assert httpx2.post(url + route, json={}).status_code == 401
    assert not any(key in " ".join(process.cmdline()) for process in family)
    for process in keeper.children(recursive=True):
        listening = [one for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
        assert {one.laddr.ip for one in listening} <= {"127.0.0.1"}

    keeper.children()[0].kill()
    (tmp_path / "gate-used").touch()
    run.finish(status=1)
    assert f"No rollout server is left.\n  {url} does not answer" in run.output
    assert Checkpoints(run.run_dir).steps() == [2]
    wait_until(lambda: all(map(is_gone, family)))
    assert all(row["train/logprob_gap"] < 1e-5 for row in run.steps) and len(run.steps) == 2
    assert "Replayed" in run.output
    files = [path for path in run.run_dir.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files) and key not in run.output
    assert not any(key.encode() in path.read_bytes() for path in files)


def announce_replays():
    from nemo_like.engine.layers.routing import ReplayedRouting

    choose = ReplayedRouting.choose

    def noting(self, layer, experts):
        if layer == 0:
            os.write(1, b"Replayed\n")
        return choose(self, layer, experts)

    ReplayedRouting.choose = noting


def test_each_node_of_a_slurm_job_starts_and_stops_a_server(tmp_path):
    """The model has a tokenizer, so the servers also find the stop strings."""
    rows = [{"question": f"{number}+1?", "answer": str(number + 1)} for number in range(8)]
    overrides = [
        *("model=tiny", "precision=fp32", "algorithm=grpo", "logger=none", "trainer.batch_size=4"),
        f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}",
        *("algorithm.max_new_tokens=200", "algorithm.stop=[e,a]"),
        "algorithm.group_size=8",  # Servers are unseeded, and a third of completions meet no stop.
        f"algorithm.rewards=[{rewards.__file__}:dense]",
        *OWN_SERVERS,
        "rollout.max_staleness=1",
    ]
    with two_nodes() as cluster:
        job = cluster.submit(tmp_path, "--nodes=2", *overrides).finish("COMPLETED")
        assert "sglang" not in cluster.run("ps", "-eo", "args")
    steps = read_jsonl(job.run_dir / "metrics.jsonl")
    assert [(row["rollout/servers"], row["rollout/staleness"]) for row in steps] == [(2, 0), (2, 1)]
    for number in range(2):
        assert "POST /generate" in (job.run_dir / "servers" / f"{number}.log").read_text()
    [path] = job.run_dir.glob("completions/train*")
    stopped = [row["completion"] for row in read_jsonl(path) if {"e", "a"} & {*row["completion"]}]
    assert stopped and not any({"e", "a"} & {*text[:-1]} for text in stopped)
