"""Row shapes and the settings that edit rows, with the tiny model's byte tokenizer."""

from dataclasses import replace

import pytest

from nemo_like.config.data import ColumnsConfig
from nemo_like.errors import UserError
from tests.data.samples import REPLY, ROWS, USER

SYSTEM = {"role": "system", "content": "Be brief"}
ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
SAME_CHAT = [
    {"messages": [USER, REPLY]},
    {"messages": [USER | {"content": PARTS}, REPLY | {"tool_calls": None}]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
    {"conversations": [{"from": "User", "value": "Hi"}, {"from": "assistant", "value": "Yo"}]},
    {"instruction": "Hi", "input": "", "output": "Yo", "text": "Hi Yo"},
    {"instruction": "Hi", "context": None, "response": "Yo"},
    {"instruction": "", "input": "Hi", "output": "Yo"},
    {"input": "Hi", "output": "Yo"},
    {"prompt": [USER], "completion": [REPLY]},
    {"prompt": [USER], "completion": "Yo"},
    {"question": "Hi", "answer": "Yo"},
    {"query": "Hi", "response": "Yo"},
    {"conversation": [{"human": "Hi", "assistant": "Yo"}]},
    {"messages": [USER | {"content": [{"type": "text", "value": "Hi"}]}, REPLY]},
    {"messages": [USER | {"content": ["H", "i"]}, REPLY], "images": [], "videos": None},
]


def test_every_shape_of_a_chat_gives_the_same_sample_and_prompt(prepare, shown, tiny):
    assert shown(prepare(SAME_CHAT).train) == ["<user Hi> <assistant [Yo>]"] * len(SAME_CHAT)
    train, decode = prepare(SAME_CHAT, prompts=True).train, tiny.tokenizer().decode
    prompts = [train.prompt(row) for row in range(len(SAME_CHAT))]
    seen = [(decode(item.input_ids), item.content, item.columns["answer"]) for item in prompts]
    assert seen == [(ASKED, [USER], "Yo")] * len(SAME_CHAT)


def test_text_and_alpaca_with_all_its_columns(prepare, shown):
    alpaca = {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 5}
    rows = [{"text": "Once"}, {"prompt": "1+1=", "completion": "2"}, alpaca]
    assert shown(prepare(rows).train) == [
        "[Once>]",
        "1+1=[2>]",
        "<system S> <user a> <assistant [b>] <user c  d> <assistant [5>]",
    ]


def test_named_columns_decide_the_shape(prepare, shown):
    columns = ColumnsConfig(question="Problem Text", answer="solution", system="persona")
    data = "problem_text,solution,answer,messages\nHi,Yo,no,[]\n"
    corpus = prepare(data, "rows.csv", columns=columns)
    assert shown(corpus.train) == ["<user Hi> <assistant [Yo>]"]
    assert "have no `persona`" in corpus.notes[0] and "answer, messages" in corpus.notes[1]
    train = prepare(data, "rows.csv", columns=columns, prompts=True).train
    assert train.prompt(0).columns == {"solution": "Yo", "answer": "Yo", "messages": "[]"}
    with pytest.raises(UserError, match="line 1: the row has no `Problem Text`"):
        prepare(ROWS, columns=columns)


@pytest.mark.parametrize(
    ("row", "named", "expected"),
    [
        ({"question": "Hi", "context": "S", "answer": "Yo"}, {"system": "context"}, "<system S> "),
        ({"question": "Hi", "context": "Yo"}, {"answer": "context"}, ""),
        ({"instruction": "Hi", "input": "Yo"}, {"answer": "input"}, ""),
        ({"system": "Hi", "answer": "Yo"}, {"question": "system"}, ""),
    ],
)
def test_a_named_column_is_not_also_read_under_its_own_name(prepare, shown, row, named, expected):
    corpus = prepare([row], columns=ColumnsConfig(**named))
    assert shown(corpus.train) == [f"{expected}<user Hi> <assistant [Yo>]"]


def test_a_system_prompt_and_a_suffix(prepare, shown, tiny):
    rows = [
        {"messages": [USER, REPLY, USER, REPLY]},
        {"messages": [SYSTEM, USER, REPLY]},
        {"prompt": "Hi", "completion": "Yo"},
    ]
    corpus = prepare(rows, system_prompt="S", prompt_suffix="!")
    assert shown(corpus.train) == [
        "<system S> <user Hi> <assistant [Yo>] <user Hi!> <assistant [Yo>]",
        "<system Be brief> <user Hi!> <assistant [Yo>]",
        "Hi![Yo>]",
    ]
    assert "own system message" in corpus.notes[0] and "not chats" in corpus.notes[1]
    prompt = prepare(ROWS[1:2], system_prompt="S", prompt_suffix="!", prompts=True).train.prompt(0)
    assert [message["content"] for message in prompt.content] == ["S", "NA!"]


def test_a_prompt_format(prepare, shown, tiny):
    rows = [{"messages": [USER, REPLY, USER, REPLY]}, {"prompt": "{prompt}{0}", "completion": "Yo"}]
    assert shown(prepare(rows, prompt_format=r"\boxed{} {{{prompt}", prompt_suffix="!").train) == [
        r"<user Hi> <assistant [Yo>] <user \boxed{} {{Hi!> <assistant [Yo>]",
        r"\boxed{} {{{prompt}{0}![Yo>]",
    ]
    # The same files and cache, with another format.
    assert shown(prepare(rows, prompt_format="({prompt})", prompt_suffix="!").train)[1][0] == "("

    wrapping = {"prompt_format": "Q: {prompt} A:"}
    train = prepare([rows[0], {"text": "Hi"}], prompts=True, **wrapping).train
    chat, text = train.prompt(0), train.prompt(1)
    assert chat.content[-1]["content"] == text.content == "Q: Hi A:" and not text.columns
    expected = tiny.tokenizer().apply_chat_template(chat.content, add_generation_prompt=True)
    assert chat.input_ids.tolist() == expected["input_ids"]
    pair = {"prompt": "Hi", "chosen": "Yo", "rejected": "No"}
    pairs = prepare([pair], rows="pairs", **wrapping).train
    assert shown(pairs, pairs=True) == ["Q: Hi A:[Yo>]", "Q: Hi A:[No>]"]

    for row in ({"text": "Hi"}, {"input_ids": [5, 6]}):
        with pytest.raises(UserError, match=r"line 1: data\.prompt_format wraps a user message"):
            prepare([row], **wrapping)
    with pytest.raises(UserError, match=r"data\.prompt_format has no \{prompt\}"):
        prepare(rows, prompt_format="Solve {}")


def test_token_ids_need_no_tokenizer(prepare, tiny, tmp_path):
    bare = replace(tiny, folder=tmp_path)
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9, 0], "attention_mask": [1, 1, 0]}]
    corpus = prepare(rows, source=bare)
    assert [corpus.train.sample(i).labels.tolist() for i in range(2)] == [[5, 6, 7], [8, 9]]
    assert (corpus.stop_ids, corpus.chat_template) == (tiny.eos_ids(), None)
    with pytest.raises(UserError, match="no tokenizer"):
        prepare(ROWS, source=bare)


def test_long_samples_are_truncated_dropped_or_refused(prepare):
    labels = [[-100, 2, 3, 4], [-100, -100, -100, 4], [-100, -100], [1, 2]]
    rows = [{"input_ids": [1, 2, 3, 4][: len(row)], "labels": row} for row in labels]
    corpus = prepare(rows, max_length=3)
    assert corpus.train.lengths.tolist() == [3, 2, 2]
    assert corpus.train.target_counts.tolist() == [2, 0, 1]
    for line, word in enumerate(["truncated", "dropped", "kept"], 1):
        assert f"1 of 4 rows {word}" in corpus.notes[line - 1]
        assert f"line {line})" in corpus.notes[line - 1]
    assert prepare(rows, max_length=3).notes == corpus.notes
    dropped = prepare(rows, max_length=3, overlong="drop")
    assert dropped.train.lengths.tolist() == [2, 2] and "2 of 4 rows dropped" in dropped.notes[0]
    with pytest.raises(UserError, match="line 1: it has 4 tokens"):
        prepare(rows, max_length=3, overlong="error", bad_rows="skip")
    with pytest.raises(UserError, match=r"no row is left.*data\.max_length"):
        prepare(rows[1:2], max_length=3)


def test_data_without_any_target_is_refused(prepare, save):
    untrained = [{"input_ids": [1, 2], "labels": [1, -100]}]
    with pytest.raises(UserError, match=r"data\.train: no row of `rows` has a target"):
        prepare(untrained)
    with pytest.raises(UserError, match=r"data\.validation: no row of `held` has a target"):
        prepare(ROWS, validation=save(untrained, "held.jsonl"))


def test_prompts_hold_back_the_reply_and_keep_the_other_columns(prepare, tiny):
    rows = [
        {"messages": [USER, REPLY], "level": 3},
        {"messages": [USER, REPLY], "answer": "own"},
        {"question": "Hi", "answer": 7},
        {"prompt": [USER]},
        {"prompt": "1+1=", "completion": "2"},
        {"text": "Once"},
        {"input_ids": [32, 33, 34], "labels": [-100, -100, 34]},
        {"question": "long " * 50},
    ]
    corpus, decode = prepare(rows, prompts=True, max_length=200), tiny.tokenizer().decode
    prompts = [corpus.train.prompt(i) for i in range(len(corpus.train))]
    assert [(decode(item.input_ids), item.content, item.columns) for item in prompts] == [
        (ASKED, [USER], {"level": 3, "answer": "Yo"}),
        (ASKED, [USER], {"answer": "own"}),
        (ASKED, [USER], {"answer": 7}),
        (ASKED, [USER], {}),
        ("1+1=", "1+1=", {"answer": "2"}),
        ("Once", "Once", {}),
        ("AB", "AB", {"answer": "C"}),
    ]
    assert corpus.train.column_names == ["answer", "level"]
    assert "1 of 8 rows dropped" in corpus.notes[0]
