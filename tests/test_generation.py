"""Decoding from the policy's own sharded weights."""

import platform
from dataclasses import asdict, replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nemo_like.collectives import from_all_ranks
from nemo_like.engine.cpu import matmul as cpu_matmul
from nemo_like.engine.decoding.sampling import sample_tokens
from nemo_like.interfaces import Request, Sampling
from tests import reference
from tests.harness import layout, on_ranks

PROMPTS = [row["input_ids"] for row in reference.make_rows([5, 40, 1, 17, 33, 9, 2], seed=3)]
REQUESTS = [Request(np.int32(prompt), (0, row)) for row, prompt in enumerate(PROMPTS)]
STOP_IDS = frozenset(range(0, 101, 9))  # Many, so that completions end at different times.
SAMPLING = Sampling(max_new_tokens=20, temperature=0.7, stop_ids=STOP_IDS)
GREEDY = replace(SAMPLING, temperature=0.0)
CACHE_BYTES = 10**8
LAYOUTS = ["dp=1", "tp=2", "tp=2 sp=false", "pp=3", "cp=2", "dp=2", "tp=2 pp=2 dp=2"]


def generate_each(cases, engine):
    """The groups of each case, with the tokens that their owners have."""
    sampler = engine.sampler(CACHE_BYTES)
    return [from_owners(from_all_ranks(sampler.sample(REQUESTS, *case))) for case in cases]


def from_owners(groups_by_rank):
    owners = [group[0].owner for group in groups_by_rank[0]]
    return [groups_by_rank[owner][index] for index, owner in enumerate(owners)]


def as_row(prompt, trajectory):
    return reference.as_row(prompt, trajectory.completion_ids)


def tokens_of(groups):
    return [[trajectory.completion_ids for trajectory in group] for group in groups]


def greedy_reference(model):
    options = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": sorted(STOP_IDS)}
    outputs = []
    for prompt in PROMPTS:
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        outputs.append([output[0, len(prompt) :].tolist()])
    return outputs


@pytest.fixture(scope="module")
def on_one_rank(base):
    return on_ranks(partial(generate_each, [(4, SAMPLING)]), *base, "device=cpu")[0][0]


def _generate_in_every_way(engine):
    """Each result's weights version is its place in the list."""
    cases = [(1, GREEDY, CACHE_BYTES), (4, SAMPLING, CACHE_BYTES)]
    cases.append((4, SAMPLING, 2 * 120 * 640))  # Two groups at once.
    cases.append((4, SAMPLING, 100 * 640))  # In parts.
    if engine.topology.tp.size() == 1:  # One at a time, which under TP takes very many collectives.
        cases.append((4, SAMPLING, 0))
    results = []
    for version, (count, sampling, cache_bytes) in enumerate(cases):
        sampler = engine.sampler(cache_bytes)
        sampler.update_weights(version)
        results.append(sampler.sample(REQUESTS, count, sampling))
    return results, engine.topology.replicas.rank()


def assert_only_the_owners_replica_has_the_tokens(groups_by_rank, replicas):
    for index, first_ranks_group in enumerate(groups_by_rank[0]):
        [owner] = {trajectory.owner for trajectory in first_ranks_group}
        for replica, groups in zip(replicas, groups_by_rank, strict=True):
            for trajectory, owners in zip(groups[index], groups_by_rank[owner][index], strict=True):
                expected = owners if replica == replicas[owner] else replace(owners, sample=None)
                np.testing.assert_equal(asdict(trajectory), asdict(expected))
    assert {replicas[group[0].owner] for group in groups_by_rank[0]} == set(replicas)


@pytest.mark.parametrize("settings", LAYOUTS)
def test_generation_in_every_layout(base, model_dir, on_one_rank, device, settings):
    ranks = on_ranks(_generate_in_every_way, *base, f"device={device}", *layout(settings))
    results_by_rank, replicas = zip(*ranks, strict=True)
    results = []
    for version, groups_by_rank in enumerate(zip(*results_by_rank, strict=True)):
        assert_only_the_owners_replica_has_the_tokens(groups_by_rank, replicas)
        results.append(from_owners(groups_by_rank))
        assert {one.weights_version for group in results[-1] for one in group} == {version}
    greedy, *sampled = results
    assert tokens_of(greedy) == greedy_reference(reference.load(model_dir))
    assert all(tokens_of(groups) == tokens_of(on_one_rank) for groups in sampled)


def test_sampled_completions_and_their_logprobs(model_dir, on_one_rank):
    model = reference.load(model_dir)
    for prompt, group in zip(PROMPTS, on_one_rank, strict=True):
        assert len({tuple(trajectory.completion_ids) for trajectory in group}) > 1
        for one in group:
            assert not STOP_IDS & set(one.completion_ids[:-1])
            assert one.truncated == (one.completion_ids[-1] not in STOP_IDS)
            assert len(one.completion_ids) == 20 or not one.truncated
            row = as_row(prompt, one)
            assert one.sample.input_ids.tolist() == row["input_ids"]
            assert one.sample.labels.tolist() == row["labels"]
            expected = reference.logprobs(model, row, 0.7).tolist()
            assert one.sample.sampler_logprobs.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 pp=2"])
def test_logprobs_in_bf16_stay_near_transformers(base, model_dir, device, settings):
    overrides = [*base, f"device={device}", "precision=bf16", *layout(settings)]
    [groups] = on_ranks(partial(generate_each, [(4, SAMPLING)]), *overrides)[0]
    model, gaps = reference.load(model_dir), []
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for one in group:
            row = as_row(prompt, one)
            sampled = torch.tensor(one.sample.sampler_logprobs)
            gaps.append(sampled - reference.logprobs(model, row, 0.7))
    assert torch.cat(gaps).abs().mean() < 0.04


def _times_that_memory_is_given_back(engine):
    counts = []
    for usual_bytes in (CACHE_BYTES, 1000):
        with (
            mock.patch("nemo_like.engine.decoding.sampler.USUAL_CACHE_BYTES", usual_bytes),
            mock.patch("torch.cuda.empty_cache") as empty_cache,
        ):
            engine.sampler(CACHE_BYTES).sample(REQUESTS[:1], 1, GREEDY)
        counts.append(empty_cache.call_count)
    return counts


def test_only_an_unusually_large_cache_is_given_back_to_the_driver(base):
    assert on_ranks(_times_that_memory_is_given_back, *base) == [[0, 1]]


def generate_around_a_change(engine):
    with mock.patch.object(cpu_matmul, "_reorder", wraps=cpu_matmul._reorder) as reorder:
        (before,) = generate_each([(1, GREEDY)], engine)
        engine.stages[0].head_weight.data.mul_(-2)
        cpu_matmul.REORDERED_BYTES = 4 * 32 * 24  # The last matrix of a TP rank.
        (after,) = generate_each([(1, GREEDY)], engine)
    return tokens_of(before), tokens_of(after), reorder.call_count


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 reorders weights")
def test_reordered_weights_last_for_one_rollout(base, model_dir):
    before, after, reorders = on_ranks(generate_around_a_change, *base, *layout("tp=2"))[0]
    model = reference.load(model_dir)
    assert before == greedy_reference(model)
    model.lm_head.weight.data.mul_(-2)
    assert after == greedy_reference(model) != before
    assert reorders == 5 * 4 + 1 + 1  # Four a layer and the head, then the one that fits.


def test_tokens_follow_the_tempered_distribution():
    logits = torch.tensor([1.0, -torch.inf, 0.0, 2.0])
    draws = (torch.arange(10000, dtype=torch.float64) + 0.5) / 10000
    tokens, *_ = sample_tokens(logits.expand(10000, 4), draws, SAMPLING)
    torch.testing.assert_close(
        tokens.bincount() / 1e4, (logits / 0.7).softmax(0), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.8), (9, 0.6), (1000, 1e-6)])
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, logits / 0.7))
    draws = (torch.arange(10000, dtype=torch.float64) + 0.5) / 10000
    sampling = replace(SAMPLING, top_k=top_k, top_p=top_p)
    tokens, _, entropy = sample_tokens(logits.expand(10000, 30), draws, sampling)
    torch.testing.assert_close(
        tokens.bincount(minlength=30) / 1e4, kept[0].softmax(0), atol=2e-4, rtol=0
    )
    assert entropy[0] == pytest.approx(
        torch.distributions.Categorical(logits=logits / 0.7).entropy().item()
    )


def test_a_stop_token_in_the_last_allowed_place_is_not_truncation(base):
    cases = [
        (2, replace(SAMPLING, max_new_tokens=1, stop_ids=frozenset(ids)))
        for ids in (range(101), [])
    ]
    stopped, cut_off = on_ranks(partial(generate_each, cases), *base)[0]
    assert not any(one.truncated for group in stopped for one in group)
    assert all(one.truncated for group in cut_off for one in group)
