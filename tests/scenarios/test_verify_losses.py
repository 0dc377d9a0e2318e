"""task=verify has a loss of its own, and limits in bf16 that are as tight as rounding allows."""

from dataclasses import replace
from functools import partial

import pytest

from nemo_like.algorithms.grpo import algorithm as grpo_module
from nemo_like.engine import delivery
from nemo_like.engine.layers import norm as layers
from nemo_like.engine.state.optimizer import ShardedOptimizer
from tests.harness import layout
from tests.test_families import make
from tests.test_grpo import grpo  # noqa: F401

ONE_STEP = ["task=verify", "verify.steps=1", "parallel.dp=1"]
EVERY_TERM = (
    "algorithm.kl_coef=0.1 algorithm.entropy_coef=0.01 algorithm.dual_clip=1.02 "
    "algorithm.importance_cap=1 algorithm.clip_low=0.03 algorithm.clip_high=0.05 "
    "algorithm.overlong_fraction=0.5 algorithm.minibatches=2 algorithm.epochs=2 "
    "algorithm.baseline=leave_one_out algorithm.kl_correction=true"
)
DR_GRPO = "algorithm.average=constant algorithm.scale_advantages=false"
OPEN_LENGTH = "algorithm.max_new_tokens=null data.max_length=31 algorithm.overlong_fraction=0.9"
GSPO = (
    "algorithm.ratio=sequence algorithm.average=sequence algorithm.clip_low=3e-4 "
    "algorithm.clip_high=4e-4 algorithm.minibatches=3"
)


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        (EVERY_TERM, 4),
        (f"{GSPO} precision=bf16", 3),
        (f"{DR_GRPO} algorithm.mask_truncated=true {OPEN_LENGTH}", 1),
    ],
)
def test_each_objective_equals_its_formula(train, grpo, tmp_path, settings, updates):  # noqa: F811
    model = make("llama3", tmp_path, eos_token_id=list(range(8)))  # Completions of many lengths.
    output = train(*grpo, *ONE_STEP, f"model.name={model}", *settings.split()).output
    assert output.count(" in model.") == updates and "Verified" in output


def _change_the_jobs_loss(changes):
    """The job trains with other settings than it was given."""
    make_updates = grpo_module.make_updates

    def faulty(config, *args):
        return make_updates(replace(config, **changes), *args)

    grpo_module.make_updates = faulty


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_advantages": False},
        {"average": "sequence"},
        {"clip_high": 0.5},
        {"kl_coef": 0.2},
        {"ratio": "sequence"},
        {"epochs": 1},
    ],
    ids=str,
)
def test_a_planted_fault_in_the_loss_fails(train, grpo, tmp_path, changes):  # noqa: F811
    model = make("llama3", tmp_path, eos_token_id=list(range(8)))
    options = [*grpo, *ONE_STEP, f"model.name={model}", *EVERY_TERM.split()]
    output = train(*options, prepare=partial(_change_the_jobs_loss, changes), status=1).output
    assert "MISMATCH" in output and "Verified" not in output


def _enlarge_the_norms_gradients():
    normalise = layers.rms_norm
    layers.rms_norm = lambda x, weight, eps: normalise(
        x, weight + 0.2 * (weight - weight.detach()), eps
    )


def test_in_bf16_a_gradient_that_is_a_fifth_too_large_fails(train):
    run = train(*ONE_STEP, "precision=bf16", prepare=_enlarge_the_norms_gradients, status=1)
    [line] = [line for line in run.output.splitlines() if "MISMATCH" in line]
    _, _, _, norm, plain_norm, *_ = line.split()
    assert "norm.weight" in line and float(norm) == pytest.approx(float(plain_norm), rel=0.05)


def test_in_bf16_a_router_may_round_to_another_expert(train, tmp_path):
    options = ["task=verify", "verify.steps=12", "precision=bf16", *layout("dp=1")]
    assert "Verified" in train(*options, f"model.name={make('moe', tmp_path)}").output


def _make_no_update():
    ShardedOptimizer._update = lambda *_: None


def test_an_optimizer_that_does_nothing_is_caught_at_a_small_rate(train, grpo):  # noqa: F811
    run = train(*grpo, *ONE_STEP, "optim.lr=1e-6", prepare=_make_no_update, status=1)
    assert "the updated weights" in run.output
    assert "Verified" in train(*grpo, *ONE_STEP, "optim.lr=1e-6").output


def test_completions_that_all_tie_verify_nothing(train, grpo):  # noqa: F811
    assert "nothing was compared" in train(*grpo, *ONE_STEP, "algorithm.top_k=1", status=1).output


def test_a_shrunk_model_has_token_rows_of_its_own(train):
    options = ["verify.shrink=true", "lora.rank=2", "lora.tokens=[4900]", "parallel.tp=2"]
    assert "Verified" in train(*ONE_STEP, *options).output


def _request_a_stop():
    from nemo_like import heartbeat

    heartbeat.request_stop()


@pytest.mark.parametrize("task", ["verify", "eval"])
def test_a_signal_ends_a_task_that_has_nothing_to_save(train, grpo, task):  # noqa: F811
    run = train(*grpo, f"task={task}", prepare=_request_a_stop, status=1)
    assert f"A signal stopped task={task}" in run.output and "Traceback" not in run.output


def _garble_delivered_tokens():
    encode = delivery._encode

    def faulty(samples):
        buffer = encode(samples)
        buffer[2 * len(samples[0]) - 1] ^= 1  # The last label of the first sample.
        return buffer

    delivery._encode = faulty


def test_tokens_that_change_on_their_way_to_another_rank_fail(train, grpo):  # noqa: F811
    options = [*grpo, *ONE_STEP[:2], "parallel.dp=2", "partition=round_robin"]
    output = train(*options, prepare=_garble_delivered_tokens, status=1).output
    assert "began with: the new logprobs" in output
