"""Decoding on a GPU: how often the host waits, the Triton kernel, graphs, and the cache's size."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_like.engine.decoding import graphs, sampler
from nemo_like.engine.decoding.batching import DecodingBatch
from nemo_like.engine.decoding.paged.kernel_choice import kernel_error
from nemo_like.engine.layers.attention.kernel_choice import KernelNeeds
from nemo_like.errors import RunError
from nemo_like.interfaces import Sampling
from tests.harness import each_on_ranks, layout, on_ranks
from tests.simulated_gpu import state
from tests.test_families import make
from tests.test_generation import REQUESTS
from tests.test_gpu_step import BF16, watching_syncs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

SAMPLING = Sampling(40, 0.7, stop_ids=frozenset([0, 50]), top_p=0.95, reports_routing=True)
TIGHT_CACHE_BYTES = 2**17
ENDLESS = replace(SAMPLING, stop_ids=frozenset())


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("needs", "group"),
    [
        (KernelNeeds(128, 128), 4),
        (KernelNeeds(192, 128), 1),
        (KernelNeeds(64, 64, has_window=True, has_sinks=True), 8),
        (KernelNeeds(80, 80, has_window=True, has_soft_cap=True), 7),
        (KernelNeeds(512, 512), 32),
    ],
    ids=str,
)
def test_the_triton_kernel_equals_the_portable_one(needs, group):
    assert kernel_error(needs, group, torch.device("cuda")) < 0.01


@pytest.mark.in_process
def test_the_triton_kernel_lengthens_its_parts_when_the_gpu_is_full(monkeypatch):
    if state.device.installed:
        pytest.skip("the simulated device has no Triton")
    monkeypatch.setattr("nemo_like.engine.decoding.paged.triton_kernel._MOST_PROGRAMS", 12)
    assert kernel_error(KernelNeeds(128, 128), 4, torch.device("cuda")) < 0.01


def _waits_in_a_rollout(engine):
    native = engine.sampler(None)
    native.sample(REQUESTS, 2, replace(ENDLESS, max_new_tokens=2))  # It checks the kernel.
    with watching_syncs() as syncs:
        native.sample(REQUESTS[2:5], 2, replace(ENDLESS, max_new_tokens=33))
    return len(syncs) / engine.topology.pp.size()  # Each stage brings a batch.


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 pp=2 precision=fp32"])
def test_the_host_waits_at_most_once_in_8_tokens(base, settings):
    assert 0 < max(on_ranks(_waits_in_a_rollout, *base, *BF16, *layout(settings))) <= 33 / 8


def test_recording_the_routing_adds_one_wait_to_a_burst(base, tmp_path):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("without the grouped kernel, every layer of experts waits")
    model = f"model.name={make('moe', tmp_path, moe_intermediate_size=16)}"
    [waits] = on_ranks(_waits_in_a_rollout, *base, *BF16, model, *layout("dp=1"))
    assert waits == 2 * 3  # The prefill, and two bursts of 16 tokens.


def _as_lists(groups):
    samples = [one.sample for group in groups for one in group]
    arrays = [(one.input_ids, one.sampler_logprobs, one.routing) for one in samples]
    return [[np.asarray(array).tolist() for array in of_sample] for of_sample in arrays]


def with_and_without_graphs(engine, changes_weights=False):
    """Both rollouts, the number of replays, and the mean gap to the trainer's logprobs."""
    # The small cache makes completions wait, give up their pages and start again.
    native = engine.sampler(TIGHT_CACHE_BYTES if changes_weights else None)
    if changes_weights:  # Between rollouts, of which the earlier leaves its graphs' memory behind.
        native.sample(REQUESTS[:2], 1, replace(SAMPLING, max_new_tokens=4))
        for weight in engine.stages[-1].parameters():
            weight.data.mul_(1.25)
    graph, restart = torch.cuda.CUDAGraph, DecodingBatch._restart
    with (
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replays,
        mock.patch.object(
            DecodingBatch, "_restart", autospec=True, side_effect=restart
        ) as restarts,
    ):
        groups = native.sample(REQUESTS[2:6], 2, SAMPLING)
    assert restarts.called or not changes_weights
    with mock.patch.object(graphs.Graphs, "run", lambda _, key, function, x: function(*x)):
        plain = native.sample(REQUESTS[2:6], 2, SAMPLING)
    samples = [one.sample for group in groups for one in group]
    trained = engine.logprobs(samples, temperature=SAMPLING.temperature)
    gap = np.abs(trained.numpy() - np.concatenate([one.sampler_logprobs for one in samples])).mean()
    return _as_lists(groups), _as_lists(plain), replays.call_count, gap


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
def test_a_pass_that_waits_for_the_gpu_runs_without_a_graph(monkeypatch):
    monkeypatch.setattr(graphs, "logger", logger := mock.Mock())
    run, values = graphs.Graphs().run, torch.arange(4, device="cuda")
    for start in range(3):
        assert run("key", lambda x: [x * x[0].item()], [values + start])[0][1] == start * (
            start + 1
        )
    [call] = logger.info.call_args_list
    assert "waits for the GPU" in call.args[0]


def _decode_with_a_layer_that_cannot_be_recorded(engine):
    def wait(*_):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()

    engine.stages[0].decoder.register_forward_hook(wait)
    try:
        [[one]] = engine.models.sampler.sample(REQUESTS[:1], 1, replace(ENDLESS, max_new_tokens=4))
    except RunError as error:
        return str(error)
    return one.completion_length


def test_a_failed_recording_names_the_key_that_cures_it(base):
    jobs = {on: [*base, *BF16, *layout(f"trainer.cuda_graphs={on}")] for on in (False, True)}
    results = each_on_ranks(_decode_with_a_layer_that_cannot_be_recorded, jobs)
    assert results[False] == [4] and "Use trainer.cuda_graphs=false." in results[True][0]


@pytest.mark.parametrize(("free_gb", "budget_gb"), [(40, 29.85), (2, 1.35), (0.05, 0)])
def test_the_cache_is_sized_from_free_memory(monkeypatch, free_gb, budget_gb):
    """Logits for 32 rows of this vocabulary take 0.2 GB. Half of what is free is torch's cache."""
    half = int(free_gb * 2**29)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (half, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: half + 2**30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2**30)
    monkeypatch.setattr(sampler, "from_all_ranks", lambda own: [2**40, own])
    model = mock.Mock(stages=[mock.Mock(**{"architecture.vocab": 151936})])
    model.topology.device = torch.device("cuda")
    budget = sampler.NativeSampler(model, None)._cache_bytes(32, ENDLESS)
    assert budget / 2**30 == pytest.approx(budget_gb, abs=0.05)
