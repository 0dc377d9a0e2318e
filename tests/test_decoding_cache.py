"""Decoding from the cache must give what each layer gives for the whole sequence at once."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.engine.decoding.batching import DecodingBatch
from nemo_like.engine.decoding.budget import cache_budget
from nemo_like.engine.decoding.bursts import BurstShapes
from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.paged import portable
from nemo_like.engine.decoding.patterns import Prefill, PrefillPlace
from nemo_like.engine.decoding.sequences import Limits
from nemo_like.engine.layers.attention.sequences import AttentionOptions
from nemo_like.errors import UserError
from nemo_like.interfaces import Request
from nemo_like.models.structure import read_structure
from nemo_like.planning.decoding import (
    CacheBudget,
    CacheCost,
    CacheSize,
    costs_by_rank,
    pages_for,
)
from nemo_like.planning.packing import Packing

WIDTH, HEADS, SWITCH, NEW_TOKENS = 16, 4, 9, 12
CPU = torch.device("cpu")


class AttentionLayer:
    def __init__(self, kv_heads, key_dim, value_dim, **options):
        shapes = [(HEADS, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
        self.weights = [torch.randn(WIDTH, *shape) / 3 for shape in shapes]
        self.options = AttentionOptions(**options)

    def through(self, pattern, hidden):
        qkv = [torch.tensordot(hidden, weight, 1) for weight in self.weights]
        return pattern.attend(self, *qkv, self.options)

    def last_of(self, hidden):
        options = self.options
        hidden = hidden[-(options.window or len(hidden)) :]
        q, k, v = (torch.tensordot(hidden, weight, 1) for weight in self.weights)
        k, v = (x.repeat_interleave(HEADS // x.size(1), dim=1) for x in (k, v))
        scores = (q[-1] * k).sum(-1) * (options.scale or k.size(2) ** -0.5)
        if options.soft_cap:
            scores = options.soft_cap * (scores / options.soft_cap).tanh()
        total = scores.exp().sum(0) + (0 if options.sinks is None else options.sinks.exp())
        return ((scores.exp() / total)[:, :, None] * v).sum(0)


class MixerLayer:
    def __init__(self, model_type, name, **sizes):
        sizes |= {"hidden_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 8}
        self.config = transformers.AutoConfig.for_model(model_type, initializer_range=0.3, **sizes)
        self.module = getattr(
            transformers.AutoModel.from_config(self.config).eval().layers[0], name
        )

    def __call__(self, batch, cache):
        return self.module(batch, cache=cache)

    def new_cache(self):
        return transformers.DynamicCache(config=self.config)

    def through(self, pattern, hidden):
        return pattern.mix(self, self, hidden)

    def last_of(self, hidden):
        return self(hidden[None], None)[0, -1]


def attention_layers():
    return [
        AttentionLayer(2, 8, 8),
        AttentionLayer(4, 12, 6, scale=0.4),
        AttentionLayer(1, 8, 8, window=5, soft_cap=1.5),
        AttentionLayer(2, 8, 8, window=3, sinks=torch.randn(HEADS)),
    ]


def mixer_layers():
    delta_net = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "intermediate_size": 8}
    mamba = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8}
    return [
        MixerLayer("qwen3_5_text", "linear_attn", **delta_net),
        MixerLayer("mamba2", "mixer", **mamba),
        MixerLayer("lfm2", "conv", layer_types=["conv"], num_attention_heads=2),
    ]


def decode_and_compare(layers, lengths, size, limits, passes):
    """Decode three completions of each prompt. Returns their lengths, and the prefills' tokens."""
    short_and_long, by_position = torch.randn(2, 16, WIDTH), torch.randn(1200, WIDTH)

    def embed(ids, positions, lengths):
        is_long = lengths > (limits.rope_switch or 0)
        return short_and_long[is_long.long(), ids] + by_position[positions]

    random = np.random.default_rng(0)
    prompts = [random.integers(16, size=length, dtype=np.int32) for length in lengths]
    requests = {index: Request(prompt, (0, index)) for index, prompt in enumerate(prompts)}
    shapes = BurstShapes(Packing(16, 4), passes, for_graphs=passes > 1)
    batch = DecodingBatch(requests, 3, limits, shapes, KVCache(size, CPU))
    prefilled = 0
    while batch.has_work:
        burst = batch.next_burst()
        rows, input_ids = range(len(burst.sequences)), burst.input_ids
        if burst.predicting_rows is not None:
            rows = burst.predicting_rows.tolist()
            prefilled += rows[-1] + 1
        sampled = random.integers(16, size=(len(input_ids) * 3, len(burst.positions)))
        for index, positions in enumerate(burst.positions):
            pattern = burst.pattern(positions)
            hidden = embed(input_ids, positions, pattern.sample_lengths)
            for layer in layers:
                output = layer.through(pattern, hidden)
                assert len(output) == len(hidden) and output.isfinite().all()
                for sequence, row, tokens in zip(burst.sequences, rows, sampled, strict=False):
                    if index < sequence.tokens_left(limits):
                        ids = [*sequence.input_ids(), *tokens[:index]]
                        whole = embed(torch.tensor(ids), range(len(ids)), torch.tensor(len(ids)))
                        expected = layer.last_of(whole)
                        torch.testing.assert_close(output[row], expected, rtol=1e-4, atol=1e-4)
            input_ids = torch.from_numpy(sampled[: len(input_ids), index])
        batch.absorb(burst, sampled[: len(rows), :, None] * np.array([1.0, 0, 0]))
    assert sorted(batch._free_pages) == list(range(1, size.pages + 1))

    burst = batch.next_burst()
    padding = burst.pattern(burst.positions[0])
    assert len(padding.sample_lengths) == 4
    assert all(len(layer.through(padding, torch.ones(4, WIDTH))) == 4 for layer in layers)
    assert len(batch.finished) == 3 * len(lengths)
    return [len(finished.sample) for finished in batch.finished.values()], prefilled


def stop_at_zero(tokens, checked):
    return tokens.index(0, checked) + 1 if 0 in tokens[checked:] else None


@pytest.mark.parametrize("passes", [1, 5])
@pytest.mark.parametrize("make_layers", [attention_layers, mixer_layers])
@torch.no_grad()
def test_every_pass_equals_the_whole_sequence(make_layers, passes):
    """Rows are refilled and moved, passes are padded, and sequences cross a LongRoPE switch."""
    torch.manual_seed(0)
    limits, size = Limits(NEW_TOKENS, stop_at_zero, SWITCH), CacheSize(12, 6, 3)
    lengths, _ = decode_and_compare(make_layers(), (1, 7, 9, 4, 16, 2), size, limits, passes)
    assert min(lengths) < SWITCH < max(lengths)


@pytest.mark.parametrize("passes", [1, 5])
@torch.no_grad()
def test_completions_that_run_out_of_pages_start_again_and_lose_nothing(passes):
    torch.manual_seed(0)
    limits, size = Limits(40, lambda *_: None), CacheSize(10, 6, 5)
    layers = [attention_layers()[0], mixer_layers()[2]]
    lengths, prefilled = decode_and_compare(layers, (5, 17), size, limits, passes)
    assert sorted(lengths) == [45] * 3 + [57] * 3 and prefilled > 5 + 17


@torch.no_grad()
def test_a_long_prompt_pads_no_short_one():
    torch.manual_seed(0)
    lengths, limits = (3, 1100, 20, 5), Limits(3, stop_at_zero)
    size = CacheBudget(10**9, [CacheCost(1, 0)]).fit(lengths, 3, limits.new_tokens)
    assert size.pages == (1 + 69 + 2 + 1) + 12
    with mock.patch.object(portable, "_gather", wraps=portable._gather) as gather:
        _, prefilled = decode_and_compare(attention_layers(), lengths, size, limits, 1)
    assert prefilled == sum(lengths)
    assert max(call.args[1].numel() for call in gather.call_args_list) == 69


def test_a_new_prompt_takes_the_pages_of_finished_completions_while_their_group_goes_on():
    requests = {index: Request(np.int32([1, 2]), (0, index)) for index in range(2)}
    cache = KVCache(CacheSize(8, 8, 2), CPU)
    batch = DecodingBatch(requests, 4, Limits(9, stop_at_zero), BurstShapes(Packing(16, 1)), cache)
    for tokens in ([1, 1, 1, 1], [0, 0, 1, 0]):
        burst = batch.next_burst()
        assert [one.request_index for one in burst.sequences] == [0] * 4
        batch.absorb(burst, np.array(tokens)[:, None, None] * np.array([1.0, 0, 0]))
    assert [one.request_index for one in batch.next_burst().sequences] == [1] * 4
    assert sorted(batch.finished) == [(0, 0), (0, 1), (0, 3)]


def test_a_mixer_that_leaves_no_state_is_refused():
    class Forgetful:
        new_cache = transformers.DynamicCache

        def __call__(self, batch, cache):
            return batch.cumsum(1)

    prefill = Prefill(
        KVCache(CacheSize(2, 1, 2), CPU), [PrefillPlace(np.arange(3), 0, range(1))], 3
    )
    with pytest.raises(UserError, match="cannot be decoded"):
        prefill.mix(0, Forgetful(), torch.ones(3, WIDTH))


def test_a_rank_pays_for_its_own_layers():
    layers = [CacheCost(1, 0), CacheCost(0, 10), CacheCost(2, 0), CacheCost(0, 20), CacheCost(4, 0)]
    assert costs_by_rank(layers, [1, 2, 2, 0], pp=2) == [(5, 20), (2, 10)]


@settings(derandomize=True, deadline=None)
@given(
    st.integers(0, 10**5),
    st.lists(st.builds(CacheCost, st.integers(0, 9), st.integers(0, 500)), min_size=1, max_size=3),
    st.lists(st.integers(1, 60), min_size=1, max_size=20),
    st.integers(1, 16),
    st.integers(1, 60),
)
def test_the_cache_is_as_large_as_its_budget_allows(rank_bytes, costs, lengths, group, new_tokens):
    def fits(size):
        return len(costs) * max(map(size.bytes_at, costs)) <= rank_bytes

    size = CacheBudget(rank_bytes, costs).fit(lengths, group, new_tokens)
    assert size.pages >= size.row_pages >= pages_for(max(lengths)) + pages_for(new_tokens)
    assert fits(size) or size.pages == size.row_pages
    all_pages = sum(pages_for(length) + group * pages_for(new_tokens) for length in lengths)
    has_enough = size.pages >= min(all_pages, size.rows * size.row_pages)
    assert has_enough or not fits(replace(size, pages=size.pages + 1))
    if not any(cost.completion for cost in costs):
        assert size.rows == len(lengths) * group


def test_completions_that_may_cross_longropes_switch_get_room_for_a_prompt_each():
    budget = CacheBudget(10**9, [CacheCost(1, 0)], rope_switch=4096)
    assert budget.fit([3000] * 2, 8, 512).pages == 2 * 188 + 16 * 32
    assert budget.fit([4000] * 2, 8, 512).pages == 16 * (282 + 1)


def test_the_budget_counts_what_the_cache_holds():
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 4, "vocab_size": 8, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **sizes)
    model = transformers.AutoModel.from_config(config)
    held = transformers.DynamicCache(config=config)
    model(torch.tensor([[1]]), cache=held, use_cache=True)
    *mixers, attention = held.layers
    states = sum(layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes for layer in mixers)
    parallel = SimpleNamespace(tp=1, pp=2, stage_layers=[3, 1])
    budget = cache_budget(0, read_structure(config), parallel, itemsize=4)
    assert budget.rank_costs == [(0, states), (attention.keys.nbytes + attention.values.nbytes, 0)]


@pytest.mark.parametrize(("model_type", "own_heads"), [("granite", 16), ("phi3", 32)])
def test_the_budget_counts_all_heads_where_tp_does_not_split_them(model_type, own_heads):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=1, hidden_size=256)
    parallel = SimpleNamespace(tp=2, pp=1, stage_layers=[1])
    budget = cache_budget(0, read_structure(config), parallel, itemsize=2)
    assert budget.rank_costs == [(own_heads * (8 + 8) * 2, 0)]
