"""Samples that begin alike are computed once, with the same gradient."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.planning.prefixes import common_prefixes
from tests import reference
from tests.harness import assemble, layout, on_ranks, own_pieces
from tests.test_packing_and_loss import as_samples

STEMS = [np.arange(40), np.r_[np.arange(20), np.arange(20)], np.arange(256, 296)]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40), st.lists(st.integers(0, 3)))),
    st.integers(1, 6),
)
def test_a_bundle_shares_real_tokens_and_leaves_each_sample_one(shapes, multiple):
    samples = {
        3 * number: np.array([*STEMS[stem][:length], *tail])
        for number, (stem, length, tail) in enumerate(shapes)
    }
    found = common_prefixes(samples, multiple)
    assert sorted(index for bundle in found for index in bundle) == list(samples)
    for bundle, prefix in found.items():
        assert prefix % multiple == 0 and (prefix > 0) == (len(bundle) > 1)
        assert len({tuple(samples[index][:prefix]) for index in bundle}) == 1
        assert all(len(samples[index]) > prefix for index in bundle)


def _step(rows, engine):
    samples = as_samples(rows)
    return engine.sft_step(samples, lr=0.0), own_pieces(engine, "grad")


@pytest.mark.parametrize("settings", ["tp=2 cp=2", "pp=2 dp=2 partition=round_robin"])
def test_sharing_keeps_every_gradient(base, model_dir, device, settings):
    """With targets inside the shared part, a repeated row, and a row that begins another."""
    stem, other, *tails = reference.make_rows([26, 30, 9, 2, 14, 5])
    rows = [{key: stem[key] + tail[key] for key in stem} for tail in tails]
    rows += [stem, other, rows[0], stem]
    overrides = [*base, f"device={device}", "optim.clip_grad=0", "packing.max_tokens=256"]
    metrics, pieces = zip(
        *on_ranks(partial(_step, rows), *overrides, *layout(settings)), strict=True
    )
    model = reference.load(model_dir)
    loss = reference.sft_loss(model, rows)
    assert metrics[0]["train/computed_tokens"] < metrics[0]["train/tokens"]
    assert metrics[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    reference.assert_same_tensors(assemble(pieces), reference.gradients(model, loss))
