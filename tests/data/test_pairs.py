"""Preference data, in each form that users have it, as a chosen and a rejected sample."""

import csv
import io
import json
import random

import numpy as np
import pytest

from nemo_like.config.data import ColumnsConfig
from nemo_like.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def ranked(*ranks_and_texts):
    return [{"rank": rank, "completion": [reply(text)]} for rank, text in ranks_and_texts]


@pytest.fixture
def prepare(prepare):
    return lambda *args, **settings: prepare(*args, **{"rows": "pairs"} | settings)


HI, YES, NO = user("Hi"), reply("Yes"), reply("No")
AS_CHAT = ["<user Hi> <assistant [Yes>]", "<user Hi> <assistant [No>]"]
CHATS = {
    "TRL, explicit": {"prompt": [HI], "chosen": [YES], "rejected": [NO]},
    "TRL, implicit": {"chosen": [HI, YES], "rejected": [HI, NO]},
    "UltraFeedback": {"prompt": "Hi", "chosen": [HI, YES], "rejected": [HI, NO]},
    "with the chosen chat": {"messages": [HI, YES], "chosen": [HI, YES], "rejected": [HI, NO]},
    "text after messages": {"prompt": [HI], "chosen": "Yes", "rejected": "No"},
    "one side as text": {"prompt": "Hi", "chosen": [YES], "rejected": "No"},
    "LlamaFactory, Alpaca": {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
    "LlamaFactory, ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "NeMo RL": {"context": [HI], "completions": ranked((1, "No"), (0, "Yes"))},
    "Orca": {"Question": "Hi", "system": "", "Chosen": "Yes", " REJECTED ": "No"},
    "ms-swift": {"messages": [HI, YES], "rejected_response": "No"},
    "ms-swift, whole chats": {"messages": [HI, YES], "rejected_messages": [HI, NO]},
    "OpenAI": {
        "input": {"messages": [HI]},
        "preferred_output": [YES],
        "non_preferred_output": [NO],
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_each_dialect_gives_the_same_pair(prepare, shown, name):
    assert shown(prepare([CHATS[name]]).train, pairs=True) == AS_CHAT


@pytest.mark.parametrize("name", ["TRL, implicit", "NeMo RL", "Orca"])
def test_a_table_gives_the_same_pair(prepare, shown, name):
    row = CHATS[name]
    text = io.StringIO()
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    csv.writer(text, delimiter=";").writerows([["Our pairs"], [], list(row), cells])
    assert shown(prepare(text.getvalue(), "rows.csv").train, pairs=True) == AS_CHAT


def test_text_gets_no_template_unless_its_column_is_named(prepare, shown):
    explicit = {"prompt": "Sky is", "chosen": " blue", "rejected": " big"}
    implicit = {"chosen": "Sky is blue", "rejected": "Sky is big"}
    as_text = ["Sky is[ blue>]", "Sky is[ big>]"]
    assert shown(prepare([explicit, implicit]).train, pairs=True) == as_text * 2
    columns = ColumnsConfig(question="prompt", chosen="a", rejected="b")
    named = prepare([{"prompt": "Hi", "a": "Yes", "b": "No"}], columns=columns)
    assert shown(named.train, pairs=True) == AS_CHAT


def test_an_implicit_prompt_in_text_is_reported_and_gets_no_suffix(prepare):
    corpus = prepare([{"chosen": "问 天空？蓝色", "rejected": "问 天空？绿色"}], prompt_suffix="!")  # noqa: RUF001
    chosen = corpus.train.pair(0).chosen
    assert (len(chosen), chosen.target_count) == (20, 7)  # Three bytes a character, and the EOS.
    notes = "\n".join(corpus.notes)
    assert "no prompt of their own" in notes and "without data.prompt_suffix" in notes


def test_replies_that_look_like_flags_are_replies(prepare, shown):
    row = {"question": "Hi", "chosen_response": "1", "rejected_response": "False", "answer": "4"}
    pair = shown(prepare([row]).train, pairs=True)
    assert pair == ["<user Hi> <assistant [1>]", "<user Hi> <assistant [False>]"]


def test_calls_are_calls_in_a_cell_and_belong_to_both_replies_if_their_results_differ(prepare):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    chosen, rejected = ([call, {"role": "tool", "content": text}, reply(text)] for text in "ab")
    row = {"prompt": [HI], "chosen": chosen, "rejected": rejected}
    in_cells = row | {"chosen": json.dumps(chosen), "rejected": json.dumps(rejected)}
    dataset = prepare([row, in_cells], template="chatml_tools", context=400).train
    first, second = (dataset.pair(number).chosen for number in (0, 1))
    assert first.labels.tolist() == second.labels.tolist() and first.target_count > 20


def test_ms_swifts_chats_may_part_before_their_last_turns(prepare, shown):
    chosen, rejected = [HI, YES, user("So"), YES], [HI, NO, user("So"), NO]
    rows = [{"messages": chosen, "rejected_messages": rejected}]
    assert shown(prepare(rows).train, pairs=True) == [
        "<user Hi> <assistant [Yes>] <user So> <assistant [Yes>]",
        "<user Hi> <assistant [No>] <user So> <assistant [No>]",
    ]


def test_only_the_turns_after_the_shared_ones_are_scored(prepare, shown):
    start = [HI, reply("Ho"), user("So")]
    row = {"chosen": [*start, YES], "rejected": [*start, NO, user("Eh"), YES]}
    prompt = "<system S> <user Hi> <assistant Ho> <user So> <assistant "
    assert shown(prepare([row], system_prompt="S").train, pairs=True) == [
        prompt + "[Yes>]",
        prompt + "[No>] <user Eh> <assistant [Yes>]",
    ]


def test_token_ids_are_used_as_given_and_share_their_start(prepare):
    rng = random.Random(0)
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    rows = [{name: rng.choices([5, 6], k=rng.randint(1, 4)) for name in names} for _ in range(200)]
    rows = [row for row in rows if row["chosen_ids"] != row["rejected_ids"]]
    dataset = prepare(rows).train
    assert len(dataset) == len(rows)
    for number, row in enumerate(rows):
        pair, prompt = dataset.pair(number), row["prompt_ids"]
        for sample, name in zip(pair.sides, names[1:], strict=True):
            assert sample.input_ids.tolist() == prompt + row[name]
            assert sample.labels.tolist() == [-100] * len(prompt) + row[name]
        assert len(prompt) <= pair.prefix < min(map(len, pair.sides))
        assert np.array_equal(*(side.input_ids[: pair.prefix] for side in pair.sides))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}, "are the same"),
        ({"chosen": [HI, YES], "rejected": [HI, YES]}, "are the same"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [2]}, "are the same"),
        ({"prompt": "Hi", "chosen": "Yes"}, "no rejected reply"),
        ({"question": "Hi", "chosen": "Yes", "rejected": None}, "no rejected reply"),
        ({"messages": [HI, YES]}, "no rejected reply"),
        ({"prompt": "Hi", "rejected": "No"}, "no chosen reply"),
        ({"question": "Hi", "rejected": "No"}, "no chosen reply"),
        ({"question": "Hi", "chosen": "", "rejected": "No", "answer": "4"}, "no chosen reply"),
        ({"messages": [HI, NO], "chosen": None, "rejected": [NO]}, "no chosen reply"),
        ({"question": None, "chosen": "It is a", "rejected": "It is b"}, "`question` is blank"),
        ({"text": "Hi", "chosen": "It is a", "rejected": "It is b"}, "data.columns.question=text"),
        ({"prompt": [HI, reply("B"), HI], "chosen": [HI, YES], "rejected": [HI, NO]}, "earlier"),
        ({"chosen": [HI], "rejected": [HI, NO]}, "no chosen reply"),
        ({"prompt_ids": [1], "chosen_ids": [2]}, "`rejected_ids` is missing"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [999]}, "999"),
        ({"chosen": "Yes", "rejected": "No"}, "no prompt"),
        ({"prompt": " ", "chosen": "Yes", "rejected": "No"}, "no prompt"),
        ({"chosen": [HI, YES], "rejected": [user("Ho"), NO]}, "part at message 1"),
        ({"context": [HI], "completions": ranked((0, "a"), (0, "b"))}, "two that differ"),
        ({"context": [HI], "completions": ranked((0, "a"), (1, "b"), (2, "c"))}, "row of its own"),
    ],
)
def test_a_bad_pair_names_its_line_or_is_skipped(prepare, row, message):
    rows = [CHATS["NeMo RL"], row]
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        prepare(rows)
    assert len(prepare(rows, bad_rows="skip").train) == 1


def test_a_pair_is_cut_or_dropped_as_one(prepare, shown):
    rows = [
        {"prompt": "ab", "chosen": "c", "rejected": "defghijk"},
        {"prompt": "ab", "chosen": "cdefghi", "rejected": "cdefghj"},
        {"prompt": "ab", "chosen": "c", "rejected": "d"},
    ]
    corpus = prepare(rows, max_length=6)
    assert shown(corpus.train, pairs=True) == ["ab[c>]", "ab[defg]", "ab[c>]", "ab[d>]"]
    notes = "\n".join(corpus.notes)
    assert "truncated to 6 tokens" in notes and "do not differ in the first 6 tokens" in notes
    assert len(prepare(rows, max_length=6, overlong="drop").train) == 1


def test_the_pairs_of_one_prompt_are_held_out_together(prepare):
    rows = []
    for number in range(40):
        rows += [{"prompt": f"{number:02}", "chosen": "a", "rejected": bad} for bad in "bc"]
    corpus = prepare(rows, validation_fraction=0.25)
    train, held_out = (
        {data.pair(row).chosen.input_ids.tobytes() for row in range(len(data))}
        for data in (corpus.train, corpus.validation)
    )
    assert held_out and not train & held_out and len(train | held_out) == 40


def test_sft_trains_the_first_of_ranked_completions(prepare, shown):
    assert shown(prepare([CHATS["NeMo RL"]], rows="samples").train) == AS_CHAT[:1]
