"""Several sources, and validation rows split off the training rows."""

import pickle
from collections import Counter

import pytest

from nemo_like.errors import UserError
from tests.data.samples import REPLY, numbered
from tests.harness import compose


@pytest.fixture
def sources(save):
    return [save(numbered(30, "a"), "big.jsonl"), save(numbered(4, "b"), "small.jsonl")]


def weighted(paths, *weights):
    return [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]


def test_without_weights_sources_follow_each_other(prepare, sources):
    corpus = prepare(train=sources, validation=[{"path": sources[1], "name": "b"}, sources[0]])
    assert corpus.validation_parts == {"b": range(4), "big": range(4, 34)}
    whole = prepare(numbered(30, "a") + numbered(4, "b"), validation=sources[0])
    assert corpus.train.fingerprint == whole.train.fingerprint
    assert whole.validation_parts == {}


def test_weights_are_shares_and_no_row_is_left_out(prepare, sources, shown):
    corpus = prepare(train=weighted(sources, 3, 1))
    rows = shown(pickle.loads(pickle.dumps(corpus.train)))
    assert "".join(row[0] for row in rows) == "aaba" * 10
    assert sorted(Counter(rows).values()) == [1] * 30 + [2, 2, 3, 3]
    assert "`small` gives 10 rows an epoch (25.0% of the rows" in corpus.notes[1]
    assert shown(prepare(train=weighted(sources, 0.75, 0.25)).train) == rows
    with pytest.raises(UserError, match="Raise the smallest weight"):
        prepare(train=weighted(sources, 1e-9, 1))


def test_a_fraction_of_each_source_is_held_out_before_mixing(prepare, sources, shown):
    corpus = prepare(train=weighted(sources, 1, 1), validation_fraction=0.2)
    held_out, trained = shown(corpus.validation), shown(corpus.train)
    assert corpus.validation_parts == {"big": range(6), "small": range(6, 7)}
    assert "".join(row[0] for row in held_out) == "aaaaaab"
    assert (len(trained), len(set(trained)), len({*held_out, *trained})) == (48, 27, 34)
    assert shown(prepare(train=sources, validation_fraction=0.2, seed=1).validation) != held_out


def test_copies_and_turns_of_a_row_stay_on_one_side(prepare, shown):
    chats = [{"messages": [{"role": "user", "content": f"{n}"}, REPLY] * 2} for n in range(10)]
    corpus = prepare(chats * 2, validation_fraction=0.3, split_turns=True)
    held_out, trained = ([row[6] for row in shown(d)] for d in (corpus.validation, corpus.train))
    assert (len(held_out), len(trained)) == (12, 28) and not set(held_out) & set(trained)
    other_format = prepare(chats[::-1], validation_fraction=0.3, prompt_suffix="!")
    assert {row[6] for row in shown(other_format.validation)} == set(held_out)


def test_the_split_survives_a_dropped_row_and_holds_across_sources(prepare, save, shown):
    rows = numbered(100, "a")
    held_out = set(shown(prepare(rows, validation_fraction=0.2).validation))
    assert len(held_out - set(shown(prepare(rows[1:], validation_fraction=0.2).validation))) <= 1
    both = [save(rows, "all.jsonl"), save(rows[:3], "some.jsonl")]
    corpus = prepare(train=both, validation_fraction=0.01)
    assert not set(shown(corpus.train)) & set(shown(corpus.validation))


def test_sources_on_the_command_line():
    data = compose(
        "data.train=[a/x.csv,b/x.csv,{path:org/set,subset:main,columns:{text:body}}]",
        "data.validation={path:org/set,split:test}",
        "data.columns.question=problem",
        "data.template_args={enable_thinking:false}",
    ).data
    assert [(source.name, source.columns) for source in data.sources("train")] == [
        ("x_1", {"question": "problem"}),
        ("x_2", {"question": "problem"}),
        ("main", {"text": "body"}),
    ]
    assert data.sources("validation")[0].split == "test"
    assert data.template_args == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train=[]", "data.train is empty"),
        ("data.train=[a,{path:b,weight:2}]", "to each of several sources"),
        ("data.train=[{path:a,weight:0},{path:b,weight:2}]", "above 0"),
        ("data.train={file:a}", "keys among path"),
        ("data.train={split:a}", "needs one path"),
        ("data.validation={path:a,weight:2}", "Remove its weights"),
        ("data=demo data.validation_fraction=0.1", "both set"),
        ("data.encoding=ansi-ish", "is unknown"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(*overrides.split())
