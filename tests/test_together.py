"""Samples that belong together reach the loss together, whichever ranks sampled them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.errors import UserError
from nemo_like.interfaces import Objective
from nemo_like.planning.bundles import Bundler
from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing
from nemo_like.planning.planner import Planner
from nemo_like.sample import Sample, SampleSet, Trajectory
from tests import reference
from tests.harness import assemble, layout, on_ranks, own_pieces

# Each set's prompt length, and the lengths of its completions.
SHAPES = [(9, [3, 11]), (1, [7, 7, 2]), (17, [1, 5]), (4, [12]), (6, [2, 9, 4]), (20, [6, 3])]


def make_sets():
    rng, sets = np.random.default_rng(0), []
    for prompt_length, lengths in SHAPES:
        prompt, rows = rng.integers(3, 101, prompt_length).tolist(), []
        for length in lengths:
            ids = rng.integers(3, 101, length).tolist()
            rows.append({"input_ids": prompt + ids, "labels": [-100] * prompt_length + ids})
        sets.append(rows)
    return sets


SETS = make_sets()
SET_OF_SAMPLE = [number for number, rows in enumerate(SETS) for _ in rows]


def plain_loss(model):
    """A softmax over each set's samples, which no part of a set could compute."""
    losses = []
    for rows in SETS:
        totals = torch.stack([reference.logprobs(model, row).mean() for row in rows])
        losses.append(totals.logsumexp(0) - 2 * totals[0])
    return sum(losses) / len(SETS)


def terms(targets):
    # Each target was given its own token's id as its sampler logprob.
    misplaced = targets.sum_by_sample(targets.inputs["sampler"]) - targets.mean_by_sample(
        targets.inputs["id_sum"]
    )
    totals = targets.mean_by_sample(targets.logprobs)
    set_numbers = [SET_OF_SAMPLE[number] for number in targets.samples.tolist()]
    loss, start = totals.sum() * 0, 0
    while start < len(totals):
        own = totals[start : start + len(SETS[set_numbers[start]])]
        loss = loss + own.logsumexp(0) - 2 * own[0]
        start += len(own)
    return {"train/loss": loss / len(SETS), "misplaced": misplaced.abs().sum()}


def as_sampled(engine):
    """The sets as trajectories, each of which only one replica has."""
    topology = engine.topology
    ranks = from_all_ranks((topology.leads_weights, topology.replicas.rank(), own_rank()))
    owners = {replica: rank for leads, replica, rank in ranks if leads}
    sets, count = [], 0
    for (prompt_length, _), rows in zip(SHAPES, SETS, strict=True):
        trajectories = []
        for row in rows:
            replica, sample = count % len(owners), None
            count += 1
            ids = np.int32(row["input_ids"])
            if replica == topology.replicas.rank():
                sample = Sample(ids, np.int32(row["labels"]), np.float32(ids[prompt_length:]))
            length = len(ids) - prompt_length
            trajectories.append(
                Trajectory(prompt_length, length, length, False, 0.0, 0, owners[replica], sample)
            )
        sets.append(SampleSet(trajectories, prompt_length, together=True))
    return sets


def _update_with_each_plan(engine):
    scheduler, results = engine.model.scheduler, {}
    packed = scheduler.planner.packing
    plans = {
        "balanced": ("balanced", packed, True),
        "unshared": ("longest_first", packed, False),
        "round_robin": ("round_robin", packed, True),
        "padded": ("balanced", replace(packed, padded=True, max_tokens=200), True),
        "padded rows": ("round_robin", replace(packed, padded=True, rows=3), True),
    }
    id_sums = [sum(x for x in row["labels"] if x >= 0) for rows in SETS for row in rows]
    for name, (partition, packing, shares) in plans.items():
        planner = replace(scheduler.planner, partition=partition, packing=packing)
        batch = replace(scheduler, planner=planner, shares_prefixes=shares).place(
            as_sampled(engine)
        )
        assert sorted(batch.data.samples) == sorted(batch.own_samples)  # It holds no others.
        inputs = {"sampler": batch.sampler_logprobs, "id_sum": id_sums}
        metrics = engine.trainer.update(batch, Objective(terms), inputs)
        results[name] = metrics, own_pieces(engine, "grad")
    return results


@pytest.mark.parametrize("text", ["tp=2 cp=2 dp=2", "pp=2 vpp=2 dp=3"])
def test_a_loss_over_whole_sets_equals_plain_torch(base, model_dir, device, text):
    overrides = [*base, f"device={device}", "optim.clip_grad=0", "packing.max_tokens=96"]
    ranks = on_ranks(_update_with_each_plan, *overrides, *layout(text))
    model = reference.load(model_dir)
    loss = plain_loss(model)
    gradients = reference.gradients(model, loss)
    for name, (metrics, _) in ranks[0].items():
        assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4), name
        assert metrics["misplaced"] == 0, name
        reference.assert_same_tensors(assemble([rank[name][1] for rank in ranks]), gradients)
    computed = {name: metrics["train/computed_tokens"] for name, (metrics, _) in ranks[0].items()}
    assert computed["balanced"] == sum(prompt + sum(lengths) for prompt, lengths in SHAPES)
    assert computed["unshared"] == ranks[0]["unshared"][0]["train/tokens"]


def _mistakes(engine):
    def sample(*ids):
        return Sample(np.int32(ids), np.int32(ids))

    trainer, long = engine.trainer, sample(*range(40))
    batch = trainer.place([sample(1, 2, 3)])
    loss = Objective(lambda targets: {"train/loss": targets.logprobs.sum()})
    other = engine.model.logprobs([sample(1, 2, 3)])
    attempts = [
        partial(trainer.place, [SampleSet([long, long], together=True)]),
        partial(trainer.place, [SampleSet([sample(1, 2, 3), sample(1, 4, 3)], prefix=2)]),
        partial(trainer.place, [SampleSet([sample(1, 2), sample(1, 2, 3)], prefix=2)]),
        partial(trainer.place, [long, long], needed=np.array([True, False])),
        partial(trainer.place, [long, long, long], needed=[1, 0, 1]),
        partial(trainer.place, [long], needed=[-1]),
        partial(trainer.update, batch, loss, {"advantage": [np.nan]}),
        partial(trainer.update, batch, loss, {"old": other}),
        partial(trainer.update, batch, loss, {"advantage": [1.0, 2.0]}),
        partial(trainer.update, batch, Objective(lambda targets: targets.logprobs.sum())),
        partial(trainer.update, batch, Objective(lambda targets: {"train/loss": targets.logprobs})),
        partial(trainer.update, batch, Objective(lambda targets: {"train/loss": torch.zeros(())})),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises((ValueError, UserError)) as caught:
            attempt()
        messages.append(str(caught.value))
    return messages


def test_an_authors_mistakes_are_refused(base):
    [messages] = on_ranks(_mistakes, *base)
    expected = [
        "packing.max_tokens=64 cannot hold the 80 tokens",
        "differ within their prefix",
        "no token after its prefix",
        "pass np.flatnonzero(mask)",
        "distinct sample numbers, each below 3",
        "distinct sample numbers, each below 1",
        "advantage holds NaN",
        "old was computed for another batch",
        "advantage has 2 values for 1 samples",
        'a dict with the key "train/loss"',
        "must be a scalar tensor",
        "train/loss has no gradient",
    ]
    for message, part in zip(messages, expected, strict=True):
        assert part in message


def _constant_when_empty(engine):
    def terms(targets):
        if not len(targets.samples):
            return {"train/loss": torch.tensor(0.0)}
        return {"train/loss": -targets.logprobs.sum() / 3, "on the host": torch.tensor(1)}

    samples = [Sample(np.int32([5, 6, 7, 8]), np.int32([5, 6, 7, 8]))]
    metrics = engine.trainer.update(engine.trainer.place(samples), Objective(terms))
    return metrics, engine.sft_step(samples, lr=0.0)


def test_an_empty_microbatch_may_have_a_constant_loss(base, device):
    ranks = on_ranks(_constant_when_empty, *base, f"device={device}", *layout("pp=2 dp=2"))
    for metrics, expected in ranks:
        assert metrics["on the host"] == 1
        for name in ("train/loss", "train/grad_norm"):
            assert metrics[name] == pytest.approx(expected[name], rel=1e-5)


def _terms_with_our_names(engine):
    def terms(targets):
        count = torch.tensor(1.0)
        return {
            "train/loss": targets.logprobs.sum(),
            "train/tokens": count,
            "train/grad_norm": count,
        }

    ids = np.int32([1, 2, 3])
    return engine.trainer.update(engine.trainer.place([Sample(ids, ids)]), Objective(terms))


def test_a_term_cannot_overwrite_one_of_the_trainers_metrics(base):
    [metrics] = on_ranks(_terms_with_our_names, *base)
    assert metrics["train/tokens"] == 3 and metrics["train/grad_norm"] != 1
    assert metrics["logged/train/tokens"] == metrics["logged/train/grad_norm"] == 1


def _disagreements(engine):
    trainer, ids = engine.trainer, np.int32([1, 2, 3])
    loss = Objective(lambda targets: {"train/loss": targets.logprobs.sum()})
    with pytest.raises(UserError, match="different samples on different ranks"):
        trainer.place([Sample(ids, ids)] * (1 + own_rank()))
    with pytest.raises(UserError, match="different values of the loss input advantage"):
        trainer.update(trainer.place([Sample(ids, ids)]), loss, {"advantage": [own_rank()]})
    return engine.optimizer.updates


def test_ranks_that_choose_differently_are_all_stopped(base):
    assert on_ranks(_disagreements, *base, *layout("dp=2")) == [0, 0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    sets=st.lists(
        st.tuples(st.integers(0, 9), st.lists(st.integers(1, 20), min_size=1, max_size=3)),
        min_size=1,
        max_size=10,
    ),
    partition=st.sampled_from(["balanced", "longest_first", "round_robin"]),
    packing=st.sampled_from(
        [Packing(96), Packing(96, 8), Packing(96, 4, True), Packing(200, 1, True, rows=6)]
    ),
    dp=st.integers(1, 3),
)
def test_unsplittable_bundles_stay_whole_and_fit(sets, partition, packing, dp):
    lengths, prefixes, groups = [], [], []
    for prefix, rests in sets:
        groups.append(tuple(range(len(lengths), len(lengths) + len(rests))))
        lengths += [prefix + rest for rest in rests]
        prefixes += [0 if packing.padded else prefix] * len(rests)
    cost = CostModel(per_token=10, per_squared_token=1, per_target=5, per_microbatch=20)
    bundler = Bundler(lengths, [1] * len(lengths), prefixes, packing, cost, set(groups))
    assert bundler.bundle(groups, dp, 2) == groups
    planner = Planner(partition, bundler.packing_of_bundles, cost, dp, budget=0.01)
    plan = planner.plan(list(map(bundler.tokens, groups)), list(map(len, groups)))
    for microbatch in (microbatch for rank in plan for microbatch in rank):
        segments = [n for item in microbatch for n in bundler.segments(groups[item]) if n]
        assert sum(packing.padded_lengths(segments)) <= packing.max_tokens
        assert len(segments) <= (packing.rows or len(segments))
