"""Rollouts and validations that take long: the watchdog lets them run, and a signal ends them."""

import os
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist

from nemo_like.engine.decoding.sampler import NativeSampler
from nemo_like.engine.layers.megatron_stage import MegatronStage
from nemo_like.interfaces import Request, Sampling
from tests import reference
from tests.harness import layout, on_ranks, write_jsonl
from tests.test_families import make
from tests.test_packing_and_loss import as_samples


def _slow_down_rank_0():
    forward = MegatronStage.forward

    def slow(self, *args, **options):
        time.sleep(0.5 if dist.get_rank() == 0 else 0)
        return forward(self, *args, **options)

    MegatronStage.forward = slow


@pytest.fixture
def one_prompt(tmp_path):
    """GRPO at DP=2, where rank 0 decodes the only prompt to its limit and rank 1 waits."""
    model = reference.make_model(tmp_path / "model", eos_token_id=None)
    data = write_jsonl(tmp_path / "one.jsonl", [{"input_ids": [5, 6, 7]}])
    (tmp_path / "reward.py").write_text("def first(completion_ids, **_): return [1.0, 0.0]")
    options = ["algorithm=grpo", "algorithm.group_size=2", "algorithm.max_new_tokens=40"]
    options += ["algorithm.rewards=['reward.py:first']", *layout("dp=2")]
    return [*options, f"model.name={model}", f"data.train={data}"]


def test_a_rollout_may_outlast_the_timeout_while_another_rank_waits(train, one_prompt):
    run = train(*one_prompt, "trainer.timeout_s=12", prepare=_slow_down_rank_0)
    assert run.steps[0]["rollout/length_max"] == 40


def _signal_rank_1_in_the_second_rollout():
    sample, rollouts = NativeSampler.sample, []

    def signalled(self, *args, **options):
        rollouts.append(1)
        if len(rollouts) == 2:
            _slow_down_rank_0()
            if dist.get_rank() == 1:
                signal.raise_signal(signal.SIGTERM)
        return sample(self, *args, **options)

    NativeSampler.sample = signalled


def test_a_signal_to_a_waiting_rank_ends_the_rollout_and_the_last_step_is_saved(train, one_prompt):
    run = train(*one_prompt, "trainer.max_steps=5", prepare=_signal_rank_1_in_the_second_rollout)
    assert [row["step"] for row in run.steps] == [1]
    assert (run.run_dir / "checkpoints" / "step-000001").is_dir()


def test_a_step_of_many_microbatches_may_outlast_the_timeout(train, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", reference.make_rows([60] * 40))
    options = [f"data.train={data}", "trainer.batch_size=40", "trainer.timeout_s=12"]
    run = train(*options, *layout("dp=1"), prepare=_slow_down_rank_0)
    assert run.steps[0]["plan/microbatches"] == 40


def test_a_frozen_rank_ends_the_job(start):
    run = start("trainer.max_steps=100000", "trainer.timeout_s=10", *layout("dp=2"))
    os.kill(run.wait_for("step 2/").family()[1].pid, signal.SIGSTOP)
    output = run.finish(1).output
    assert "No progress" in output and "Stack of rank 0" in output
    assert "Stack of rank 1" not in output


def _interrupted_work(work, rows, engine):
    """The last rank alone is asked to stop, in its third forward pass. Returns what ran."""
    from nemo_like import heartbeat

    passes, forward = [], MegatronStage.forward

    def counted(self, *args, **options):
        passes.append(1)
        if len(passes) == 3 and dist.get_rank() == dist.get_world_size() - 1:
            heartbeat.request_stop()
        time.sleep(0.05)
        return forward(self, *args, **options)

    MegatronStage.forward = counted
    with pytest.raises(heartbeat.Interrupted), heartbeat.interruptible():
        if work == "decode":
            requests = [Request(np.int32([5, 6, row]), (row,)) for row in range(3)]
            engine.sampler(10**8).sample(requests, 2, Sampling(900, 1.0, frozenset()))
        else:
            engine.logprobs(as_samples(reference.make_rows([60] * 600)))
    MegatronStage.forward, samples = forward, as_samples(rows)
    with heartbeat.interruptible():
        loss = engine.sft_step(samples, lr=0.0)["train/loss"]
    return len(passes), loss, -engine.logprobs(samples).mean().item()


@pytest.mark.parametrize(
    ("work", "settings"),
    [
        ("decode", "tp=2 dp=2"),
        ("decode", "pp=2 vpp=2 dp=2 ep=2"),
        ("validate", "tp=2 cp=2"),
        ("validate", "pp=2 vpp=2 dp=2 ep=2"),
    ],
)
def test_a_stop_on_one_rank_cuts_work_short_on_all_and_leaves_them_usable(
    base, rows, tmp_path, device, work, settings
):
    folder = make("moe" if "ep" in settings else "llama3", tmp_path)
    overrides = [*base, f"model.name={folder}", f"device={device}", *layout(settings)]
    expected = reference.sft_loss(reference.load(folder), rows[:4]).item()
    for passes, *losses in on_ranks(partial(_interrupted_work, work, rows[:4]), *overrides):
        assert passes < 100  # Of 600 or more.
        assert losses == pytest.approx([expected] * 2, rel=1e-4)
