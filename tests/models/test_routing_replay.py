"""Training on the sampler's choice of experts, against transformers with its routers overruled."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from nemo_like.algorithms.sft import cross_entropy
from nemo_like.interfaces import Request, Sampling
from nemo_like.sample import OWN_CHOICE, Sample, SampleSet
from tests import reference
from tests.harness import assemble, each_on_ranks, layout, own_pieces
from tests.models.families import LAYERS, WITH_EXPERTS

PROMPTS = [row["input_ids"] for row in reference.make_rows([5, 19, 3, 11], seed=4)]
REQUESTS = [Request(np.int32(prompt), (row,)) for row, prompt in enumerate(PROMPTS)]
SAMPLING = Sampling(20, 1.0, frozenset(range(4)), reports_routing=True)
TOP_K = 2


def _softmax_weights(router, logits, experts):
    return logits.softmax(-1).gather(1, experts)


def _renormalised_weights(router, logits, experts):
    return logits.gather(1, experts).softmax(-1)


def _sigmoid_weights(router, logits, experts):
    weights = logits.sigmoid().gather(1, experts)
    return router.routed_scaling_factor * weights / weights.sum(-1, keepdim=True)


# Each family's formula, written out again. DeepSeek-V2 masks the scores outside its best group.
WEIGHTS = {
    "qwen3_moe": _softmax_weights,
    "deepseek_v2": _softmax_weights,
    "gpt_oss": _renormalised_weights,
    "deepseek_v3": _sigmoid_weights,
}


def made(family, name):
    if name != "deepseek_v2":
        return family(name)
    changes = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    return family("deepseek_v3", model_type=name, routed_scaling_factor=1.0, **changes)


def routers(model):
    by_layer = {}
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Router"):
            by_layer[int(name.split(".")[2])] = module
    return by_layer


def own_choices(model, ids):
    """[tokens, layers, top k], sorted."""
    choices = np.full((len(ids), LAYERS, TOP_K), OWN_CHOICE)

    def note(layer, router, inputs, output):
        choices[:, layer] = output[2].sort().values

    hooks = [one.register_forward_hook(partial(note, n)) for n, one in routers(model).items()]
    model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return choices


def overruled_logprobs(model, weights_of, row, routing):
    def overrule(layer, router, inputs, output):
        experts = torch.tensor(routing[:, layer]).long()
        experts = torch.where(experts < 0, output[2], experts)
        return output[0], weights_of(router, output[0], experts), experts

    hooks = [one.register_forward_hook(partial(overrule, n)) for n, one in routers(model).items()]
    logprobs = reference.logprobs(model, row)
    for hook in hooks:
        hook.remove()
    return logprobs


def as_row(sample):
    return {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}


def _sample_and_train(engine):
    """The routers change between the two, so that their own choices would be others."""
    sampler = engine.sampler(kv_cache_bytes=40_000)  # Some completions lose their pages.
    groups = sampler.sample(REQUESTS, 2, SAMPLING)
    for mapping in engine.model.parameter_mappings:
        if mapping.bands[0].hf_name.endswith(("gate.weight", "router.weight")):
            mapping.parameter.data.neg_()
    sets = [SampleSet(group, prefix=group[0].prompt_length) for group in groups]
    batch = engine.trainer.place(sets)
    sums = engine.model.logprobs(batch).sums
    of_reference = engine.model.starting_model().logprobs(batch).sums
    engine.model.set_training(True)
    engine.trainer.compute_gradients(batch, cross_entropy(batch))
    samples = [one.sample for group in groups for one in group]
    return samples, engine.model.layers, sums, of_reference, own_pieces(engine, "grad")


def whole_samples(ranks):
    """Each with the routing of all layers, as [tokens, layers, top k]."""
    whole = {}
    for samples, layers, *_ in ranks:
        for number, sample in enumerate(samples):
            if sample is not None:
                blank = np.zeros((len(sample), LAYERS, TOP_K), np.int16)
                routing = whole.setdefault(number, replace(sample, routing=blank)).routing
                routing[:, layers] = sample.routing.reshape(len(sample), -1, TOP_K)
    return [whole[number] for number in sorted(whole)]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (list(WEIGHTS), "tp=2 pp=2 ep=2 trainer.recompute=true"),
        (["qwen3_moe", "deepseek_v3"], "pp=2 vpp=2 cp=2"),
        (["qwen3_moe"], "dp=2 packing=padded"),
    ],
)
def test_the_sampler_s_experts_are_trained(base, family, device, names, settings):
    if device == "cuda":  # One family for each kind of stage. The others differ only in formulas.
        names = [name for name in names if name in ("qwen3_moe", "deepseek_v2")]
    options = [f"device={device}", "packing.max_tokens=96", *layout(settings)]
    jobs = {name: [*base, *made(family, name).overrides, *options] for name in names}
    for name, ranks in each_on_ranks(_sample_and_train, jobs).items():
        samples = whole_samples(ranks)
        _, _, sums, of_reference, _ = ranks[0]
        model = reference.load(made(family, name).folder)
        for sample, expected in zip(samples, of_reference, strict=True):
            chosen = own_choices(model, sample.input_ids.tolist())
            np.testing.assert_array_equal(np.sort(sample.routing[:-1]), chosen[:-1])
            assert reference.logprobs(model, as_row(sample)).sum().item() == pytest.approx(
                expected, abs=1e-3
            )

        for router in routers(model).values():
            router.weight.data.neg_()
        replayed = [
            overruled_logprobs(model, WEIGHTS[name], as_row(sample), sample.routing)
            for sample in samples
        ]
        np.testing.assert_allclose(sums, [one.sum().item() for one in replayed], atol=1e-3)
        free = [reference.logprobs(model, as_row(sample)).sum().item() for sample in samples]
        assert np.abs(sums - free).max() > 0.05
        expected = reference.gradients(model, -torch.cat(replayed).mean())
        got = assemble([rank[-1] for rank in ranks])
        shared = got.keys() & expected.keys()  # megatron's layers do not stack their experts.
        assert any(key.endswith(("gate.weight", "router.weight")) for key in shared)
        reference.assert_same_tensors({k: got[k] for k in shared}, {k: expected[k] for k in shared})


def _gaps_with_and_without_replay(engine):
    groups = engine.sampler(2**20).sample(REQUESTS, 2, SAMPLING)
    samples = [one.sample for group in groups for one in group]
    sampled = torch.from_numpy(np.concatenate([one.sampler_logprobs for one in samples]))
    reversed_experts = []
    for sample in samples:
        routing = np.where(sample.routing < 0, OWN_CHOICE, 3 - sample.routing % 4)
        reversed_experts.append(Sample(sample.input_ids, sample.labels, routing=routing))
    return [(engine.logprobs(one) - sampled).abs().max() for one in (samples, reversed_experts)]


def test_every_family_s_router_follows_the_recorded_choice(base, family):
    jobs = {name: [*base, *family(name).overrides] for name in WITH_EXPERTS}
    for name, [(as_sampled, with_others)] in each_on_ranks(
        _gaps_with_and_without_replay, jobs
    ).items():
        assert as_sampled < 1e-4 < 1e-2 < with_others, name
