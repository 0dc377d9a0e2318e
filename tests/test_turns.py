"""The built-in sampler on episodes whose replies are scripted, and arrive at random times."""

import random
import threading
from concurrent.futures import Future
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_like.engine.decoding import batching
from nemo_like.interfaces import Request, Sampling
from tests import reference
from tests.harness import layout, on_ranks
from tests.test_gpu_step import BF16

PROMPTS = [row["input_ids"] for row in reference.make_rows([5, 21, 3, 17, 9], seed=6)]
REQUESTS = [Request(np.int32(prompt), (row,)) for row, prompt in enumerate(PROMPTS)]
SAMPLING = Sampling(60, 1.0, frozenset(range(15)), reports_routing=True, max_length=70)
COUNT = 3


def reply_to(turn):
    rng = np.random.default_rng(turn)
    length = 0 if rng.random() < 0.2 else rng.integers(1, 20)
    return rng.integers(reference.VOCAB, size=length, dtype=np.int32)


def ending(index, member):
    """Two members of some groups have one prompt, and the third has another."""
    return [7] * (index % 2 * (member // 2 + 1))


class Scripted:
    def begin(self, requests):
        begun = dict(requests)
        for index in [index for index in requests if index % 2]:
            endings = [np.int32(ending(index, member)) for member in range(COUNT)]
            begun[index] = replace(requests[index], endings=endings)
        return begun

    def respond(self, key, turn):
        reply = Future()
        threading.Timer(random.random() / 100, reply.set_result, [reply_to(turn)]).start()
        return reply


def play(engine, cache_bytes=None):
    """This replica's trajectories, and how many tokens were computed outside of decoding passes."""
    computed = []

    def counted(cache, groups, *others):
        computed.extend(group[0].length - group[0].cached for group in groups)
        return prefill_burst(cache, groups, *others)

    prefill_burst = batching.prefill_burst
    with mock.patch.object(batching, "prefill_burst", counted):
        groups = engine.sampler(cache_bytes).sample(REQUESTS, COUNT, SAMPLING, Scripted())
    held = {}
    for index, group in enumerate(groups):
        held |= {(index, member): one for member, one in enumerate(group) if one.sample}
    return held, sum(computed)


def replay(key, trajectory):
    """The row that the script makes of these turns, and the tokens that its replies cost."""
    prompt = PROMPTS[key[0]] + ending(*key)
    ids, labels, turn, cost = list(prompt), [-100] * len(prompt), [], 0
    tokens, truncated = trajectory.completion_ids, True
    room = min(SAMPLING.max_new_tokens, SAMPLING.max_length - len(prompt))
    while (done := len(ids) - len(prompt)) < room:
        for values in (ids, labels, turn):
            values.append(tokens[done])
        if turn[-1] in SAMPLING.stop_ids:
            reply, turn = reply_to(turn).tolist(), []
            if not reply or done + 1 + len(reply) >= room:
                truncated = bool(reply)
                break
            ids, labels, cost = ids + reply, labels + [-100] * len(reply), cost + 1 + len(reply)
    sample = trajectory.sample
    assert (sample.input_ids.tolist(), sample.labels.tolist()) == (ids, labels)
    assert trajectory.truncated == truncated and trajectory.prompt_length == len(prompt)
    assert trajectory.unshared_length == len(ending(*key))
    assert trajectory.target_count == len(sample.sampler_logprobs) == sample.target_count
    return {"input_ids": ids, "labels": labels}, cost


@torch.no_grad()
def assert_plays_like(model, held, computed=None, tolerance=1e-4, logprobs=reference.logprobs):
    """With `computed`, nothing may have been computed twice."""
    prompts, costs, gaps = set(), [], []
    for key, trajectory in held.items():
        row, cost = replay(key, trajectory)
        sampled = torch.tensor(trajectory.sample.sampler_logprobs)
        gaps.append((sampled - logprobs(model, row)).abs())
        prompts.add(tuple(row["input_ids"][: trajectory.prompt_length]))
        costs.append(cost)
    assert max(gap.mean() for gap in gaps) < tolerance and sum(costs) > 50
    assert computed in (None, sum(map(len, prompts)) + sum(costs))


def _with_ample_and_tight_cache(engine):
    return play(engine), play(engine, cache_bytes=2**16)


@pytest.mark.parametrize("settings", ["dp=1", "pp=3"])
def test_a_reply_continues_from_the_cache(base, model_dir, device, settings):
    ranks = on_ranks(_with_ample_and_tight_cache, *base, f"device={device}", *layout(settings))
    model = reference.load(model_dir)
    for (held, computed), (in_tight_cache, _) in (ranks[0], ranks[-1]):
        assert len(held) == COUNT * len(PROMPTS)
        assert_plays_like(model, held, computed)
        assert_plays_like(model, in_tight_cache)
        for key, trajectory in held.items():
            assert trajectory.completion_ids == in_tight_cache[key].completion_ids
    assert ranks[0][1][1] > ranks[0][0][1]  # Some episodes lost their pages.


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda")
def test_episodes_in_graphs_and_flash_stay_near_transformers(base, model_dir):
    [(held, computed)] = on_ranks(play, *base, *BF16, *layout("dp=1"))
    assert_plays_like(reference.load(model_dir), held, computed, tolerance=0.05)


class OneIsSlow(Scripted):
    """The first reply arrives only when every other episode has ended."""

    def __init__(self):
        self.slow, self.ended = None, set()

    def respond(self, key, turn):
        reply = Future()
        if self.slow is None:
            self.slow = reply
            return reply
        is_second_turn = key in self.ended or self.slow.done()
        reply.set_result(np.int32([] if is_second_turn else [20]))
        self.ended.add((key, "twice") if is_second_turn else key)
        if len(self.ended) == 2 * (COUNT * len(PROMPTS) - 1):
            self.slow.set_result(np.int32([]))
        return reply


def _play_with_a_slow_tool(engine):
    sampling = replace(SAMPLING, stop_ids=frozenset(range(reference.VOCAB)))
    groups = engine.sampler(None).sample(REQUESTS, COUNT, sampling, OneIsSlow())
    return sorted(one.completion_length for group in groups for one in group)


def test_a_slow_tool_holds_up_no_other_episode(base):
    assert on_ranks(_play_with_a_slow_tool, *base, *layout("pp=2")) == [[1] + [3] * 14] * 2
