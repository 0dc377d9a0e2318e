"""Splitting groups that share a prompt."""

from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.estimate.planner_setup import cost_model
from nemo_like.planning.bundles import Bundler
from nemo_like.planning.packing import Packing
from tests.test_families import SMOLLM2


def bundler(prefixes, new, packing):
    lengths = [prefix + count for prefix, count in zip(prefixes, new, strict=True)]
    return Bundler(lengths, new, prefixes, packing, cost_model(SMOLLM2, overhead_tokens=0))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 60), max_size=5), st.data(), st.integers(1, 4), st.integers(1, 3))
def test_each_sample_is_in_one_bundle_of_its_group_and_bundles_fit(prompts, data, dp, pp):
    new = data.draw(
        st.lists(st.integers(1, 36), min_size=4 * len(prompts), max_size=4 * len(prompts))
    )
    subject = bundler([prompt for prompt in prompts for _ in range(4)], new, Packing(96, 4))
    bundles = subject.bundle([tuple(range(n, n + 4)) for n in range(0, len(new), 4)], dp, pp)
    assert sorted(index for bundle in bundles for index in bundle) == list(range(len(new)))
    assert all(len({index // 4 for index in bundle}) == 1 for bundle in bundles)
    assert all(subject.tokens(bundle) <= 96 for bundle in bundles)


def test_a_group_is_split_only_to_fit_or_to_balance():
    group = [tuple(range(8))]
    subject = bundler([100] * 8, [50] * 8, Packing(512))
    assert subject.bundle(group, dp=1, pp=1) == group and subject.tokens(group[0]) == 500
    assert list(map(len, subject.bundle(group, dp=2, pp=1))) == [4, 4]
    assert list(map(len, bundler([100] * 8, [50] * 8, Packing(300)).bundle(group, 1, 1))) == [4, 4]
