"""Decoding on a GPU: how often the host waits, the Triton kernel, graphs, and the cache's size."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_like.engine.decoding import graphs
from nemo_like.engine.decoding.paged.kernel_choice import LayerKind, kernel_error
from nemo_like.interfaces import Sampling
from tests.harness import each_on_ranks, layout, on_ranks
from tests.test_families import make
from tests.test_generation import REQUESTS
from tests.test_gpu_step import BF16, watching_syncs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

SAMPLING = Sampling(max_new_tokens=40, temperature=0.7, stop_ids=frozenset([0, 50]), top_p=0.95)
ENDLESS = replace(SAMPLING, stop_ids=frozenset())


@pytest.mark.in_process
@pytest.mark.parametrize(
    "kind",
    [
        LayerKind(4, 128, 128),
        LayerKind(1, 192, 128),
        LayerKind(8, 64, 64, has_window=True, has_sinks=True),
        LayerKind(7, 80, 80, has_window=True, has_soft_cap=True),
        LayerKind(32, 512, 512),
    ],
    ids=str,
)
def test_the_triton_kernel_equals_the_portable_one(kind):
    assert kernel_error(kind, torch.device("cuda")) < 0.01


def _waits_in_a_rollout(engine):
    sampler = engine.sampler(None)
    sampler.sample(REQUESTS, 2, replace(ENDLESS, max_new_tokens=2))  # It checks the kernel.
    with watching_syncs() as syncs:
        sampler.sample(REQUESTS[2:5], 2, replace(ENDLESS, max_new_tokens=33))
    return len(syncs) / engine.topology.pp.size()  # Each stage brings a batch.


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 pp=2 precision=fp32"])
def test_the_host_waits_at_most_once_in_8_tokens(base, settings):
    assert 0 < max(on_ranks(_waits_in_a_rollout, *base, *BF16, *layout(settings))) <= 33 / 8


def _tokens_and_logprobs(groups):
    samples = [one.sample for group in groups for one in group]
    return [(one.input_ids.tolist(), one.sampler_logprobs.tolist()) for one in samples]


def with_and_without_graphs(engine, changes_weights=False):
    """Both rollouts, the number of replays, and the mean gap to the trainer's logprobs."""
    sampler, replay = engine.sampler(None), torch.cuda.CUDAGraph.replay
    if changes_weights:  # Between rollouts, of which the earlier leaves its graphs' memory behind.
        sampler.sample(REQUESTS, 1, replace(SAMPLING, max_new_tokens=4))
        for weight in engine.stages[-1].parameters():
            weight.data.mul_(1.25)
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        groups = sampler.sample(REQUESTS[2:], 7 if changes_weights else 2, SAMPLING)
    with mock.patch.object(graphs.Graphs, "run", lambda _, key, function, x: function(*x)):
        plain = sampler.sample(REQUESTS[2:], len(groups[0]), SAMPLING)
    samples = [one.sample for group in groups for one in group]
    trained = torch.tensor(0.0)
    if engine.topology.pp.size() == 1:
        held = engine.model.logprobs(samples, SAMPLING.temperature).held
        gaps = [held[number] - one.sampler_logprobs for number, one in enumerate(samples)]
        trained = np.abs(np.concatenate(gaps)).mean()
    return _tokens_and_logprobs(groups), _tokens_and_logprobs(plain), spy.call_count, float(trained)


def _after_a_change(engine):
    return with_and_without_graphs(engine, changes_weights=True)


@pytest.mark.parametrize(
    ("names", "settings"), [(["qwen3", "moe"], "lora.rank=2"), (["qwen3"], "pp=2 vpp=2")]
)
def test_graphs_change_no_bit(base, tmp_path, names, settings):
    jobs = {}
    for name in names:
        changes = {"moe_intermediate_size": 16, "num_experts_per_tok": 4} if name == "moe" else {}
        model = f"model.name={make(name, tmp_path, **changes)}"
        jobs[name] = [*base, *BF16, model, "packing.max_tokens=128", *layout(settings)]
    for name, ranks in each_on_ranks(_after_a_change, jobs).items():
        for replayed, plain, replays, gap in ranks:
            assert replayed == plain and gap < 0.05
            # Without the grouped kernel, a layer of experts waits for the GPU.
            assert replays > 30 or (name == "moe" and torch.cuda.get_device_capability()[0] != 9)


@pytest.mark.in_process
def test_a_pass_that_waits_for_the_gpu_gets_no_graph(monkeypatch):
    monkeypatch.setattr(graphs, "_say_once", said := mock.Mock())
    run, values = graphs.Graphs().run, torch.arange(4, device="cuda")
    for start in range(3):
        assert run("waits", lambda x: x * x[0].item(), [values + start])[1] == start * (start + 1)
    assert "waits for the GPU" in said.call_args.args[0]


def _shares_of_memory(engine):
    """That the cache may take, before and after a quarter of it is taken."""
    sampler, total = engine.sampler(None), torch.cuda.mem_get_info()[1]
    before = sampler._cache_bytes(ENDLESS)
    taken = torch.empty(total // 4, dtype=torch.uint8, device="cuda")
    return before / total, sampler._cache_bytes(ENDLESS) / total, len(taken)


def test_the_cache_is_sized_from_free_memory(base, simulated):
    [(before, after, _)] = on_ranks(_shares_of_memory, *base, *BF16, *layout("dp=1"))
    assert 0.6 < before < 0.75 and before - after == pytest.approx(0.75 / 4, abs=0.01)
