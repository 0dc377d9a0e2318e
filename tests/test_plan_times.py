"""The seconds and GPU-hours of `task=plan`. Nothing here is timed."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from nemo_like.config.dotted import with_settings
from nemo_like.config.model import ModelConfig
from nemo_like.config.parallel import ParallelConfig
from nemo_like.estimate import updates
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import target_machine
from nemo_like.estimate.layer_work import weights_read
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.resolve import resolve
from nemo_like.estimate.step_time import time_step
from nemo_like.estimate.steps import draw_steps, with_expected_completions
from nemo_like.estimate.updates import first_minibatch, plan_batch
from nemo_like.training.inputs import load_source
from tests import reference
from tests.harness import compose, layout
from tests.test_sizing import LLAMA3_8B, QWEN3_SMALL, data_facts

NO_OVERHEAD = "plan.layer_us=0 plan.launch_us=0 plan.latency_us=0"
# On this device a second is a million FLOPs of matmuls, and all else is free.
ONLY_MATMULS = f"{NO_OVERHEAD} plan.matmul_tflops=1e-6 plan.attention_tflops=1e9"
ONLY_MATMULS += " plan.memory_gb_per_s=1e12 plan.link_gb_per_s=1e12"
ONLY_MEMORY = f"{NO_OVERHEAD} plan.matmul_tflops=1e12 plan.memory_gb_per_s=1"
GRPO = "algorithm=grpo algorithm.group_size=8"
ON_POLICY = "algorithm=distill algorithm.teacher=other algorithm.on_policy=true"


def configured(text, rows):
    return compose(f"trainer.batch_size={rows}", "data.shuffle=false", *layout(text))


def drawn(config, lengths):
    lengths = np.array(lengths)
    return with_expected_completions(config, draw_steps(config, lengths, lengths))


def planned(model, text, lengths, teacher=None):
    """The time of a step of these rows. Every token of a row that is not a prompt is a target."""
    config = configured(text, len(lengths))
    step = drawn(config, lengths).typical
    facts = Facts(target_machine(config), model, data_facts(config, lengths), teacher)
    config = resolve(config, facts)
    samples = first_minibatch(config.algorithm.needs, step)
    return time_step(config, facts, step, plan_batch(config, make_planner(config, model), samples))


def both_forms(folder):
    architecture = load_source(ModelConfig(str(folder)), None, weights=False).architecture
    model = reference.load(folder)
    model.set_attn_implementation("eager")
    return architecture, model


def counted(function):
    """torch's count in millions of FLOPs: of the linear layers, and of the batched products."""
    with FlopCounterMode(display=False) as counter:
        function()
    flops = counter.get_flop_counts()["Global"]
    aten = torch.ops.aten
    return flops[aten.mm] / 1e6, flops[aten.bmm] / 1e6


def ids(length):
    return torch.ones(1, length, dtype=torch.int64)


def test_training_has_the_flops_that_torch_counts(model_dir):
    architecture, model = both_forms(model_dir)
    lengths = [200, 50, 7]

    def step():
        for length in lengths:
            model(ids(length)).logits.sum().backward()

    linear, attention = counted(step)
    assert planned(architecture, ONLY_MATMULS, lengths).step_s == pytest.approx(linear, rel=1e-6)
    only_attention = f"{ONLY_MATMULS} plan.matmul_tflops=1e9 plan.attention_tflops=1e-6"
    # Eager attention also computes the masked half, and keeps the scores that we compute again.
    expected = attention / 2 * 3.5 / 3
    assert planned(architecture, only_attention, lengths).step_s == pytest.approx(expected, 0.01)

    model.activation_checkpointing_enable({"use_reentrant": True})
    model.train()
    recomputing = planned(architecture, f"{ONLY_MATMULS} trainer.recompute=true", lengths)
    assert recomputing.step_s == pytest.approx(counted(step)[0], rel=1e-6)

    model.activation_checkpointing_disable()
    model.requires_grad_(False).enable_input_require_grads()
    frozen = planned(architecture, f"{ONLY_MATMULS} lora.rank=1", lengths)
    assert frozen.step_s == pytest.approx(counted(step)[0], rel=1e-6)


def test_generation_and_the_teacher_have_the_flops_that_torch_counts(model_dir, tmp_path):
    architecture, model = both_forms(model_dir)
    teacher, of_teacher = both_forms(reference.make_model(tmp_path, hidden_size=64))
    time = planned(
        architecture, f"{ONLY_MATMULS} {ON_POLICY} algorithm.max_new_tokens=30", [70], teacher
    )
    decoding, _ = counted(lambda: model.generate(ids(70), min_new_tokens=30, max_new_tokens=30))
    assert time.generation_s == pytest.approx(decoding, rel=0.02)
    # The head runs on the 30 targets, once in each direction.
    teaching, _ = counted(lambda: of_teacher(ids(100), logits_to_keep=60))
    assert time.teacher_s == pytest.approx(teaching, rel=1e-6)


def test_the_extra_passes_are_those_that_the_algorithm_declares():
    def passes(text):
        """Of scoring, training and the optimizer, relative to plain GRPO's."""
        time = planned(QWEN3_SMALL, f"{ONLY_MATMULS} {text}", [64] * 4)
        return np.array([time.logprobs_s, time.training_s, time.optimizer_s])

    unit = passes(f"{GRPO} algorithm.kl_coef=0.1")
    assert passes(GRPO) / unit == pytest.approx([0, 1, 1])
    assert passes(f"{GRPO} algorithm.minibatches=4") / unit == pytest.approx([0.75, 1, 4], 0.02)
    twice = f"{GRPO} algorithm.minibatches=2 algorithm.epochs=2 algorithm.kl_coef=0.1"
    assert passes(twice) / unit == pytest.approx([2, 2, 4], 0.02)
    own = "algorithm=examples/online_dpo.py:OnlineDpo"
    assert passes(own) / unit == pytest.approx([1, 1, 1], 0.02)


def test_the_reference_scores_each_pair_once_however_many_epochs():
    time = planned(QWEN3_SMALL, f"{ONLY_MATMULS} algorithm=dpo", [512] * 4)
    assert 1 / 4 < time.reference_s / time.training_s < 1 / 3
    steps = drawn(configured("algorithm=dpo trainer.epochs=3", 4), [512] * 8)
    assert 3600 * time.hours(steps) == pytest.approx(6 * time.step_s + 2 * time.reference_s)
    assert planned(QWEN3_SMALL, "algorithm=dpo algorithm.loss=simpo", [512] * 4).reference_s == 0


def test_decoding_reads_the_weights_in_every_pass_and_the_cache_for_every_token():
    text = f"{ONLY_MEMORY} {GRPO} algorithm.max_new_tokens=8000 lora.rank=1"
    weights = 2 * (8.03e9 - LLAMA3_8B.vocab * LLAMA3_8B.hidden)
    cache = 8 * 8000 * 4000 * 2**17  # A token's keys and values take 128 kB.
    together = planned(LLAMA3_8B, text, [1])
    assert together.decoding_at_once == 8
    assert together.generation_s == pytest.approx((8000 * weights + cache) / 1e9, rel=0.02)
    alone = planned(LLAMA3_8B, f"{text} algorithm.kv_cache_gb=1", [1])
    assert alone.decoding_at_once == 1
    assert alone.generation_s == pytest.approx((8 * 8000 * weights + cache) / 1e9, rel=0.02)


def test_a_pass_reads_only_the_experts_that_its_tokens_choose():
    model = replace(QWEN3_SMALL, experts=64, experts_per_token=4)
    random = np.random.default_rng(0)
    chosen = []
    for _ in range(300):
        choices = [random.choice(64, 4, replace=False) for _ in range(16)]
        chosen.append(len(np.unique(choices)))
    one, sixteen = weights_read(model, ParallelConfig(), [1, 16], 0)
    assert one == pytest.approx(model.weights_per_token(0), rel=1e-3)
    expert = 3 * model.hidden * model.ffn
    assert 4 + (sixteen - one) / expert == pytest.approx(np.mean(chosen), rel=0.02)


def test_without_graphs_a_pass_waits_for_its_launches():
    text = f"{GRPO} algorithm.max_new_tokens=100 plan.launch_us=1000"
    launches_s = 100 * QWEN3_SMALL.layers * 1e-3
    assert planned(QWEN3_SMALL, text, [8]).generation_s < launches_s / 5
    for reason in ("trainer.cuda_graphs=false", "tp=2", "precision=fp32"):
        time = planned(QWEN3_SMALL, f"{text} {reason}", [8])
        assert time.generation_s == pytest.approx(launches_s, rel=0.01)


@pytest.mark.parametrize(
    "slower",
    [
        "plan.gpu=a100",
        "plan.matmul_tflops=300",
        "plan.attention_tflops=100",
        "plan.memory_gb_per_s=1000",
        "plan.link_gb_per_s=100",
        "plan.network_gb_per_s=10",
        "plan.node_gpus=1",
        "plan.latency_us=100",
        "plan.layer_us=500",
        "plan.launch_us=20000",
        "optim.offload=true",
    ],
)
def test_each_rate_counts(slower):
    text, rows = "tp=2 dp=8", [4096] * 64
    slow, usual = (planned(LLAMA3_8B, f"{text} {more}", rows) for more in (slower, ""))
    assert slow.step_s > 1.001 * usual.step_s


@pytest.mark.parametrize(
    ("tp", "dp", "gb_per_s"), [(1, 8, 100), (1, 16, 80), (1, 12, 40), (4, 4, 20), (8, 2, 10)]
)
def test_gradients_cross_nodes_through_the_ports_of_all_their_ranks(tp, dp, gb_per_s):
    text = f"tp={tp} dp={dp} plan.memory_gb_per_s=1e12"
    time = planned(LLAMA3_8B, f"{text} plan.link_gb_per_s=100 plan.network_gb_per_s=10", [64] * 16)
    sent_gb = (4 + 2) * 8.03 / tp * (dp - 1) / dp
    assert time.optimizer_s == pytest.approx(sent_gb / gb_per_s, rel=0.001)


def test_servers_take_turns_with_the_trainer_or_overlap_with_it():
    def time(more):
        return planned(QWEN3_SMALL, f"{GRPO} rollout=sglang dp=2 {more}", [200] * 256)

    one, four = time("rollout.servers=1"), time("rollout.servers=4")
    assert (one.gpus, four.gpus) == (3, 6)
    assert four.generation_s < one.generation_s / 3 and four.weight_update_s > one.weight_update_s
    assert one.step_s == pytest.approx(one.weight_update_s + one.generation_s + one.trainer_s)
    stale = time("rollout.max_staleness=2")
    assert stale.step_s == one.weight_update_s / 2 + max(one.generation_s, one.trainer_s)
    smaller = time("rollout.options={mem_fraction_static:0.1}")
    assert smaller.decoding_at_once < one.decoding_at_once / 2
    assert time("rollout.options={mem-fraction-static:0.1}") == smaller
    assert time("rollout.urls=[http://127.0.0.1:1,http://127.0.0.1:2]").gpus == 4


@pytest.mark.parametrize(("new_tokens", "server_gpus"), [(30_000, 1), (36_000, 2)])
def test_a_running_server_has_the_gpus_to_hold_the_longest_sample(new_tokens, server_gpus):
    # Beside the weights, one L4 has 4.17 GB for its cache, which holds 34,000 tokens.
    text = f"{GRPO} plan.gpu=l4 rollout=sglang rollout.urls=[http://127.0.0.1:1]"
    time = planned(LLAMA3_8B, f"{text} algorithm.max_new_tokens={new_tokens}", [200])
    assert time.gpus == 1 + server_gpus


@pytest.mark.parametrize(
    ("job", "crosses_nodes"),
    [
        ("tp=4 dp=1 rollout.tp=2", False),  # One node has it all.
        ("tp=4 dp=2 rollout.tp=4", False),
        ("tp=4 dp=3 rollout.tp=2", True),  # Of six ranks a node, the second group has two on each.
        ("tp=8 dp=1 rollout.tp=4", True),
    ],
)
def test_tp_uses_the_network_where_servers_leave_a_node_too_few_gpus(job, crosses_nodes):
    job = f"{GRPO} rollout=sglang {job}"
    slow, usual = (
        planned(LLAMA3_8B, f"{job} plan.network_gb_per_s={rate}", [200] * 24) for rate in (10, 40)
    )
    assert (slow.training_s > usual.training_s) == crosses_nodes
    assert slow.generation_s == usual.generation_s


@pytest.fixture(scope="module")
def sampling_config():
    return configured(f"{GRPO} algorithm.max_new_tokens=4000", 32)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(mean=st.integers(1, 4000), spread=st.floats(0, 3))
def test_expected_completions_have_their_mean_and_keep_to_their_room(sampling_config, mean, spread):
    values = {"plan.completion_tokens": mean, "plan.completion_spread": spread}
    step = drawn(with_settings(sampling_config, values), range(1, 33)).typical
    assert min(step.targets) >= 1 and max(step.targets) <= 4000
    assert np.mean(step.targets) == pytest.approx(mean, abs=0.5)
    assert list(np.subtract(step.lengths, step.targets)) == list(np.arange(1, 33).repeat(8))


def test_a_part_of_a_large_step_stands_for_the_whole(monkeypatch):
    text = f"{GRPO} dp=4 pp=2 algorithm.max_new_tokens=8000 plan.completion_tokens=5000"
    part = planned(QWEN3_SMALL, text, range(100, 356))
    monkeypatch.setattr(updates, "_MANY_SAMPLES", 2048)
    whole = planned(QWEN3_SMALL, text, range(100, 356))
    assert part.training_s != whole.training_s == pytest.approx(part.training_s, rel=0.05)


def test_the_longest_completion_sets_the_number_of_passes():
    text = f"{GRPO} algorithm.max_new_tokens=4000 plan.completion_tokens=500"
    text += " plan.matmul_tflops=1e9 plan.memory_gb_per_s=1e12 plan.layer_us=1000"
    for spread in (0, 0.7):
        options = f"{text} plan.completion_spread={spread}"
        longest = max(drawn(configured(options, 4), [8] * 4).typical.targets)
        assert longest == pytest.approx(500 * math.exp(2.15 * spread - spread**2 / 2), rel=0.03)
        time = planned(QWEN3_SMALL, options, [8] * 4)
        assert time.generation_s == pytest.approx(longest * QWEN3_SMALL.layers * 1e-3, rel=1e-3)


def log_normal_rows():
    """Like those of the H100's `sft` benchmark: one from each quantile."""
    deviations = torch.special.ndtri((torch.arange(32) + 0.5) / 32)
    return (2048 * (0.8 * deviations).exp()).clamp(max=8192).round().long().tolist()


@pytest.mark.parametrize(
    ("model", "text", "rows", "tokens_per_s"),
    [
        (QWEN3_SMALL, "", log_normal_rows(), 63_500),
        (LLAMA3_8B, "lora.rank=16", [4096] * 8, 13_200),
        (QWEN3_SMALL, f"{GRPO} algorithm.max_new_tokens=256", [220] * 8, 26_200),
    ],
)
def test_steps_are_near_those_of_the_h100_in_the_manual(model, text, rows, tokens_per_s):
    tokens = sum(drawn(configured(text, len(rows)), rows).typical.lengths)
    time = planned(model, f"plan.gpu=h100 {text}", rows)
    assert time.step_s == pytest.approx(tokens / tokens_per_s, rel=0.15)


@pytest.mark.parametrize(
    ("prompts", "group", "new_tokens", "seconds"),
    [
        ([200], 1, 256, 2.01),
        ([200] * 8, 8, 256, 2.37),
        ([200] * 64, 8, 256, 6.87),
        ([30] * 63, 1, 64, 0.75),
        ([4000], 1, 64, 0.66),
        ([30] * 63 + [4000], 1, 64, 0.89),
    ],
)
def test_decoding_is_near_that_of_the_h100_in_the_manual(prompts, group, new_tokens, seconds):
    text = f"plan.gpu=h100 {ON_POLICY} lora.rank=1 algorithm.group_size={group}"
    time = planned(LLAMA3_8B, f"{text} algorithm.max_new_tokens={new_tokens}", prompts)
    assert time.generation_s == pytest.approx(seconds, rel=0.3)
