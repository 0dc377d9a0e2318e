"""Jobs on servers that are already running: their updates, their overlap and their faults."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

from tests import harness, reference, rewards
from tests.harness import ROOT, layout, read_jsonl, wait_until, write_jsonl
from tests.servers.running import (
    GATE,
    KEY,
    WITH_KEY,
    RunningServer,
    asks_for_completions,
    free_port,
    proxy,
    sampling_on,
)
from tests.test_grpo import PROMPTS, TEMPERATURE, PlainGrpo, as_row, recorded_steps

ALL_ROWS = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
# A server draws other completions in each run, so now and then a weight's gradient cancels down to
# rounding noise. With the default eps, Adam would make a full step of that noise.
EPS = 1e-5


@pytest.fixture(scope="module")
def servers(model_dir, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    first = RunningServer(model_dir, logs / "0.log", "--skip-tokenizer-init")
    second = RunningServer(model_dir, logs / "1.log", "--skip-tokenizer-init")
    with first, second:
        yield first, second


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def start(start, grpo):
    def start_with_key(*overrides, env=WITH_KEY, **options):
        return start(*grpo, f"optim.eps={EPS}", *overrides, env=env, **options)

    return start_with_key


@pytest.fixture
def validation(tmp_path):
    rows = [{"input_ids": prompt, "row": row} for row, prompt in enumerate(PROMPTS[:3])]
    return f"data.validation={write_jsonl(tmp_path / 'validation.jsonl', rows)}"


def assert_history(run, model_dir, steps, loss):
    history = reference.train(reference.load(model_dir), steps, 1e-3, loss, eps=EPS)
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, history, rtol=1e-4, atol=1e-6)


def scored_rows(folder):
    return [list(step) for step in recorded_steps(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        "tp=2 pp=2",
        "tp=2 pp=2 lora.rank=4 lora.tokens=[5,70] optim.lr=1e-2",
        "cp=2 dp=2 model.implementation=transformers",
    ],
)
def test_the_server_gets_the_trained_weights(train, server, model_dir, validation, settings):
    """The last validation makes the job send its last weights."""
    options = [validation, "rollout.bucket_gb=2e-5", "algorithm.rewards=[tests.rewards:dense]"]
    run = train(*sampling_on(server), *options, *layout(settings))
    for row in run.steps:
        assert row["train/logprob_gap"] < 1e-5 and row["rollout/probe_gap"] < 1e-5
        assert row["rollout/staleness"] == 0 and row["rollout/servers"] == 1
    [text] = reference.make_rows([40], seed=9)
    text["labels"] = text["input_ids"]
    served = torch.tensor(server.logprobs(text["input_ids"]))
    trained = reference.logprobs(reference.load(run.run_dir / "hf"), text)
    assert (served - trained).abs().max() < 1e-4
    assert (served - reference.logprobs(reference.load(model_dir), text)).abs().max() > 0.1


def test_updates_equal_plain_torch_and_groups_stay_whole(train, servers, model_dir, tmp_path):
    sizes = [], []

    def counting(number):
        def note(route, request):
            if asks_for_completions(route, request):
                sizes[number].append(request["sampling_params"]["n"])

        return proxy(servers[number], note)

    with counting(0) as first, counting(1) as second:
        run = train(*sampling_on(first, second), "algorithm.kl_coef=0.3", *layout("pp=2 dp=2"))
    assert sizes == ([4] * 6, [4] * 3)
    loss = PlainGrpo(model_dir, 0.3)
    assert_history(run, model_dir, recorded_steps(tmp_path), loss)


@pytest.mark.parametrize("staleness", [0, 1])
def test_on_policy_distillation_equals_plain_torch(
    base, server, distill, model_dir, teacher_dir, tmp_path, validation, staleness
):
    """Without a tokenizer, the records of a step's two groups hold their completions' ids."""
    options = ["algorithm.on_policy=true", "algorithm.group_size=3", "algorithm.max_new_tokens=8"]
    options += [f"data.train={tmp_path / 'validation.jsonl'}", validation, *layout("tp=2 dp=2")]
    options += ["trainer.batch_size=2", "trainer.max_steps=3", "logger.rollouts_every=1"]
    options += [f"rollout.max_staleness={staleness}", f"optim.eps={EPS}"]
    run = harness.start(tmp_path, *base, *distill, *sampling_on(server), *options, env=WITH_KEY)
    steps = []
    for path in sorted(run.finish().run_dir.glob("completions/train-*.jsonl")):
        steps.append([as_row(x["row"], json.loads(x["completion"])) for x in read_jsonl(path)])
    assert [len(step) for step in steps] == [6, 3, 6]
    loss = partial(reference.distill_loss, reference.load(teacher_dir))
    assert_history(run, model_dir, steps, loss)
    assert [row["rollout/staleness"] for row in run.steps] == [0, staleness, staleness]


class StaleGrpo:
    """Each token is weighted by its probability now over that under the weights that drew it."""

    def __init__(self, staleness_by_step):
        self.staleness_by_step, self.models = staleness_by_step, []

    def __call__(self, model, groups):
        self.models.append(copy.deepcopy(model))
        sampler = self.models[-1 - self.staleness_by_step[len(self.models) - 1]]
        losses = []
        for row, group in groups.items():
            scores = torch.tensor([rewards.mean_id(ids) for ids in group])
            advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
            for ids, advantage in zip(group, advantages, strict=True):
                new = reference.logprobs(model, as_row(row, ids), TEMPERATURE)
                then = reference.logprobs(sampler, as_row(row, ids), TEMPERATURE)
                weight = (new - then).detach().exp().clamp(max=2)
                losses.append(-weight * (new - new.detach()).exp() * advantage)
        return torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("most", "staleness", "settings"),
    [(1, [0, 1, 1, 1, 1], "tp=2 dp=2"), (2, [0, 1, 2, 1, 2], "dp=1")],
)
def test_stale_rollouts_are_corrected(
    train, server, model_dir, tmp_path, most, staleness, settings
):
    options = [f"rollout.max_staleness={most}", "trainer.max_steps=5", *layout(settings)]
    run = train(*sampling_on(server), *options)
    assert [row["rollout/staleness"] for row in run.steps] == staleness
    assert all(row["train/logprob_gap"] > 0.01 for row in run.steps[1:])
    # The trainer waits for step 1's rollout, and the server for all of the last update.
    first, last = run.steps[0], run.steps[-1]
    assert first["time/trainer_idle_s"] > 0.5 * first["time/generate_s"] > 0
    assert last["time/sampler_idle_s"] >= last["time/train_s"]
    assert_history(run, model_dir, recorded_steps(tmp_path), StaleGrpo(staleness))


def test_validation_scores_the_present_weights_as_the_built_in_sampler_does(
    train, start, server, validation
):
    options = [validation, "algorithm.rewards=[tests.rewards:dense]"]
    run = train(
        *sampling_on(server),
        *options,
        "rollout.max_staleness=1",
        "trainer.validate_every=1",
        "checkpoint.every=1",
        "checkpoint.keep=3",
    )
    assert [row["rollout/staleness"] for row in run.steps] == [0, 1, 1]
    for sampler in ([], sampling_on(server)):
        scored = train(*options, *sampler, "task=eval", "checkpoint.load=2")
        assert f"val/reward  {run.steps[1]['val/reward']:.4f}" in scored.output


def test_a_resume_samples_again_what_was_in_flight(start, server, tmp_path):
    """The request for step 3 is held until the job has been told to stop, and has done so."""
    held, released = threading.Event(), threading.Event()

    def hold(route, request):
        if asks_for_completions(route, request) and request["input_ids"] == PROMPTS[7]:
            held.set()
            released.wait()

    options = ["rollout.max_staleness=1", *layout("pp=2 dp=2")]
    with proxy(server, hold) as front:
        run = start(*sampling_on(front), *options)
        wait_until(held.is_set)
        run.wait_for("step 2/3").process.terminate()
        assert "Saved step 2" in run.finish().output
        released.set()
    assert scored_rows(tmp_path) == ALL_ROWS[:2]
    run = start(*sampling_on(server), *options).finish()
    assert scored_rows(tmp_path) == ALL_ROWS
    assert [(row["step"], row["rollout/staleness"]) for row in run.steps] == [
        (1, 0),
        (2, 1),
        (3, 0),
    ]
    assert run.steps[2]["train/logprob_gap"] < 1e-5


def stop_once_the_next_step_is_scored():
    from nemo_like import heartbeat
    from nemo_like.training.collector import Collector

    take = Collector.take

    def taking(self, *args):
        experience = take(self, *args)
        self.update_sampler()  # It waits for the rollout in flight.
        heartbeat.request_stop()
        return experience

    Collector.take = taking


def test_a_rollout_that_was_scored_and_not_trained_is_sampled_again(train, server, tmp_path):
    options = [*sampling_on(server), "rollout.max_staleness=1"]
    run = train(*options, prepare=stop_once_the_next_step_is_scored)
    assert "Saved step 1" in run.output and scored_rows(tmp_path) == ALL_ROWS[:2]
    for path in tmp_path.glob("rollouts-*"):
        path.unlink()
    run = train(*options)
    assert scored_rows(tmp_path) == ALL_ROWS[1:] and len(run.steps) == 3
    for row, step in zip(run.steps[1:], recorded_steps(tmp_path), strict=True):
        lengths = [len(PROMPTS[number] + ids) for number, group in step.items() for ids in group]
        assert row["train/tokens"] == sum(lengths)


def signal_late():
    """As when the main thread is in a long call, while the signal has already ended the server."""
    from nemo_like import heartbeat
    from nemo_like.training.collector import Collector

    update_sampler = Collector.update_sampler

    def late(self):
        if any(step.collected.exception() for step in self._ahead):
            heartbeat.request_stop()
        update_sampler(self)

    Collector.update_sampler = late


def test_servers_that_the_stop_signal_has_ended_are_no_failure(train, server, validation):
    def fail(route, request):
        if asks_for_completions(route, request) and request["input_ids"] in PROMPTS[3:]:
            return 500

    options = [validation, "trainer.validate_every=1", "rollout.max_staleness=1", "parallel.dp=2"]
    with proxy(server, fail) as front:
        run = train(*sampling_on(front), *options, prepare=signal_late)
    assert "Saved step 1 and stopped for a signal" in run.output


def test_the_next_step_is_sampled_while_this_one_is_scored(train, server, tmp_path):
    """The reward holds step 2 until the server has been asked for step 3."""

    def release(route, request):
        if asks_for_completions(route, request) and request["input_ids"] == PROMPTS[6]:
            wait_until((tmp_path / "held-0").exists)
            (tmp_path / "gate-used").touch()

    options = [f"algorithm.rewards=[{GATE}:score]", "rollout.max_staleness=1", "parallel.dp=2"]
    with proxy(server, release) as front:
        run = train(*sampling_on(front), *options)
    got = [(row["rollout/staleness"], row["reward/failures"]) for row in run.steps]
    assert got == [(0, 0), (1, 0), (1, 0)]


def test_resampled_groups_overlap_too(train, server):
    options = ["algorithm.rewards=[tests.rewards:flat_for_early_rows]", "rollout.max_staleness=2"]
    run = train(*sampling_on(server), *options, "algorithm.resample_rounds=2", "parallel.dp=2")
    first, second, third = (row["rollout/resampled_groups"] for row in run.steps)
    assert first >= 3 and second == third == 0 and run.steps[2]["rollout/staleness"] == 2


def test_a_simulated_gpu_turns_to_gloo_where_nccl_fails(base, grpo, server, tmp_path):
    """The proxy says that the server has a GPU. Neither side can then create an NCCL group."""

    def on_a_gpu(content):
        return content.replace(b'"device":"cpu"', b'"device":"cuda"')

    with proxy(server, lambda route, request: None, on_a_gpu) as front:
        options = [*base, *grpo, *sampling_on(front), *layout("tp=2 rollout.max_staleness=1")]
        command = [sys.executable, "-m", "tests.simulated_gpu", *options, "device=cuda"]
        env = os.environ | WITH_KEY | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0 and output.count("slower way through the hosts") == 1, output
    steps = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert len(steps) == 3 and all(row["rollout/probe_gap"] < 1e-5 for row in steps)


@pytest.mark.parametrize(
    ("tolerance", "complaint"),
    [("null", "over rollout.logprob_tolerance=0.001"), (9, "not at all")],
)
def test_a_server_that_keeps_old_weights_stops_the_run(train, server, tolerance, complaint):
    updates = count()

    def spoil(route, request):
        if route == "/update_weights_from_distributed" and next(updates):
            # SGLang skips tensors of this name, and reports success.
            request["names"] = [f"{name}.rotary_emb.inv_freq" for name in request["names"]]

    with proxy(server, spoil) as front:
        run = train(*sampling_on(front), f"rollout.logprob_tolerance={tolerance}", status=1)
    assert f"{front.url} does not have the trainer's weights" in run.output
    assert complaint in run.output and len(run.steps) == 1


def test_a_wrong_key_or_address_is_named_and_the_key_is_not(train, server):
    run = train(*sampling_on(server), env={"SGLANG_ADMIN_API_KEY": f"not-{KEY}"}, status=1)
    assert "give this job that key in SGLANG_ADMIN_API_KEY" in run.output and KEY not in run.output
    url = f"http://127.0.0.1:{free_port()}"
    run = train("rollout=sglang", f"rollout.urls=[{url}]", "parallel.dp=2", status=1)
    assert run.output.count(f"{url} does not answer") == 1 and "Traceback" not in run.output


def from_the_second_step(action):
    def meddle(route, request):
        if asks_for_completions(route, request) and request["input_ids"] not in PROMPTS[:3]:
            return action()

    return meddle


def assert_went_on_without(run, front, cause, folder):
    assert run.output.count(f"goes on with 1 rollout server(s), because {front.url} {cause}") == 1
    assert run.steps[0]["rollout/servers"] in (1, 2) and run.steps[2]["rollout/servers"] == 1
    assert scored_rows(folder) == ALL_ROWS
    assert all(len(group) == 4 for step in recorded_steps(folder) for group in step.values())


def test_the_last_server_s_error_saves_the_run(train, server):
    options = ["rollout.max_staleness=1", *layout("tp=2 dp=2")]
    with proxy(server, from_the_second_step(lambda: 500)) as front:
        run = train(*sampling_on(front), *options, status=1)
    assert f"No rollout server is left.\n  {front.url} answered /generate with 500" in run.output
    assert "Traceback" not in run.output
    run = train(*sampling_on(server), *options)
    assert "Resuming from step 1" in run.output and len(run.steps) == 3


def test_a_server_that_fails_in_an_update_is_left_out(train, servers, tmp_path):
    buckets = count()

    def fail(route, request):
        if route == "/update_weights_from_distributed" and request["weight_version"].endswith("-1"):
            return 500 if next(buckets) else None

    with proxy(servers[1], fail) as front:
        run = train(*sampling_on(front, servers[0]), "rollout.bucket_gb=2e-5", "parallel.dp=2")
    assert_went_on_without(run, front, "answered /update_weights_from_distributed", tmp_path)


def test_a_stalled_server_s_requests_go_to_another(train, servers, tmp_path):
    scheduler = servers[1].scheduler()
    with proxy(servers[1], from_the_second_step(scheduler.suspend)) as front:
        try:
            run = train(*sampling_on(servers[0], front), "rollout.timeout_s=8")
        finally:
            scheduler.send_signal(signal.SIGCONT)
    assert_went_on_without(run, front, "made no progress for rollout.timeout_s=8", tmp_path)


def test_a_killed_server_s_requests_go_to_another(train, servers, model_dir, tmp_path):
    """It comes last, since it uses up the second server."""
    with proxy(servers[1], from_the_second_step(servers[1].kill)) as front:
        run = train(*sampling_on(servers[0], front), *layout("tp=2 pp=2"))
    assert_went_on_without(run, front, "does not answer", tmp_path)
    loss = PlainGrpo(model_dir, 0)
    assert_history(run, model_dir, recorded_steps(tmp_path), loss)
