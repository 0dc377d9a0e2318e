"""Rows that were written for other trainers are trained as those trainers mean them."""

import json

import pytest

from nemo_like.config.data import ColumnsConfig
from nemo_like.errors import UserError
from tests.data.samples import REPLY, USER, table

AGAIN, BAD = {"role": "user", "content": "More"}, {"role": "assistant", "content": "BAD"}
OLD = {"role": "assistant", "content": "Old"}
ONE_TURN = "<user Hi> <assistant [Yo>]"
LAST_TURN = "<user More> <assistant Old> <user Hi> <assistant [Yo>]"


def sharegpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}[message["role"]],
        "value": message["content"],
    }


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Hi", "output": "Yo", "history": [["More", "Old"]]},
        {"query": "Hi", "response": "Yo", "history": '[["More", "Old"]]'},
        {"prompt": "Hi", "response": "Yo", "history": [["More", "Old"]]},
        {"question": "Hi", "answer": "Yo", "history": [AGAIN, OLD]},
    ],
)
def test_history_is_trained_as_the_same_messages_are(prepare, shown, row):
    assert shown(prepare([row]).train) == [
        "<user More> <assistant [Old>] <user Hi> <assistant [Yo>]"
    ]
    prompt = prepare([row], prompts=True).train.prompt(0)
    assert (prompt.content, prompt.columns["answer"]) == ([AGAIN, OLD, USER], "Yo")


def test_a_row_with_an_empty_history_is_a_chat_like_the_others(prepare, shown):
    assert shown(prepare([{"prompt": "Hi", "response": "Yo", "history": []}]).train) == [ONE_TURN]


def test_a_chat_with_no_turn_to_train_is_dropped_and_counted(prepare, shown):
    corpus = prepare([{"messages": [USER, BAD | {"loss_weight": 0}]}, {"messages": [USER, REPLY]}])
    assert shown(corpus.train) == [ONE_TURN] and "1 of 2 rows dropped" in corpus.notes[0]


def test_named_columns_leave_out_an_image_that_the_text_does_not_mention(prepare, shown):
    rows, columns = (
        [{"question": "Hi", "answer": "Yo", "image": "x"}],
        ColumnsConfig(question="question"),
    )
    assert shown(prepare(rows, columns=columns).train) == [ONE_TURN]


def test_a_prefill_stays_in_the_prompt_and_is_not_the_answer(prepare):
    messages = [USER, {"role": "assistant", "content": "Well"}]
    train = prepare(
        [{"prompt": messages, "solution": "4"}, {"messages": messages}], prompts=True
    ).train
    assert (train.prompt(0).content, train.prompt(0).columns) == (messages, {"solution": "4"})
    assert (train.prompt(1).content, train.prompt(1).columns) == ([USER], {"answer": "Well"})


@pytest.mark.parametrize(
    "mark",
    [
        {"loss_weight": 0.0},
        {"training": False},
        {"loss_scale": 0},
        {"step_loss_mask": 0},
        {"masked": True},
        {"train": "False"},
        {"weight": 1, "loss": False},
        {"content": [{"type": "text", "text": "Old", "train": False}]},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_as_not_trained_is_context(prepare, shown, mark):
    corpus = prepare([{"messages": [AGAIN | {"loss_weight": 0}, OLD | mark, USER, REPLY]}])
    assert (shown(corpus.train), corpus.notes) == ([LAST_TURN], [])


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ({"loss_scale": 2}, "loss_scale` is 2"),
        ({"mask": True}, "Use `weight`"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "only some"),
        ({"content": [{"text": "a", "train": False}, {"text": "b"}]}, "only some"),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused(prepare, mark, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        prepare([{"messages": [USER, REPLY | mark]}])


def test_a_message_key_is_reported_unless_the_template_reads_it(prepare, shown, save):
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.mood }}{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    rows = [{"messages": [USER | {"mood": "Oh ", "train": True}, REPLY | {"score": 3}]}]
    corpus = prepare(rows, template=save(source, "moods.jinja"))
    assert shown(corpus.train) == ["<user Oh Hi> <assistant [Yo>]"]
    notes = "".join(corpus.notes)
    assert "`score`" in notes and "`weight`" in notes and "`mood`" not in notes


PAIRS = {
    "explicit": ({"prompt": [USER], "chosen": [REPLY], "rejected": [BAD]}, ONE_TURN),
    "implicit": (
        {"chosen": [AGAIN, OLD, USER, REPLY], "rejected": [AGAIN, OLD, USER, BAD]},
        LAST_TURN,
    ),
    "both": ({"prompt": "Hi", "chosen": [USER, REPLY], "rejected": [USER, BAD]}, ONE_TURN),
    "text": ({"prompt": "1+1=", "chosen": "2", "rejected": "3"}, "1+1=[2>]"),
    "implicit text": ({"chosen": "It is blue", "rejected": "It is black"}, "It is[ blue>]"),
    "alpaca": ({"instruction": "Hi", "chosen": "Yo", "rejected": "BAD"}, ONE_TURN),
    "sharegpt": (
        {
            "conversations": [sharegpt(message) for message in (AGAIN, OLD, USER)],
            "chosen": sharegpt(REPLY),
            "rejected": sharegpt(BAD),
        },
        LAST_TURN,
    ),
    "ms-swift": ({"messages": [USER, REPLY], "rejected_response": "BAD"}, ONE_TURN),
    "own reply": ({"messages": [USER, BAD], "chosen": "Yo", "rejected": "BAD"}, ONE_TURN),
    "openai": (
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [BAD]},
        ONE_TURN,
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_preference_pair_trains_only_its_chosen_reply(prepare, shown, name):
    row, expected = PAIRS[name]
    corpus = prepare([row])
    assert shown(corpus.train) == [expected] and "preference data" in corpus.notes[0]


def test_a_preference_pair_can_be_a_row_of_a_table(prepare, shown):
    row = {key: json.dumps(value) for key, value in PAIRS["implicit"][0].items()}
    assert shown(prepare(table([row]), "rows.csv").train) == [LAST_TURN]


def test_a_reply_that_is_marked_as_rejected_is_never_a_target_or_an_answer(prepare, shown):
    rejected = [
        {"messages": [USER, BAD], "label": False},
        {"prompt": "Hi", "completion": "BAD", "label": "FALSE"},
        {"instruction": "Hi", "output": "BAD", "kto_tag": 0},
    ]
    corpus = prepare([*rejected, {"messages": [USER, REPLY], "label": True}])
    assert shown(corpus.train) == [ONE_TURN]
    assert "3 of 4 rows dropped" in corpus.notes[0] and "preference data" in corpus.notes[0]
    train = prepare(rejected, prompts=True).train
    assert [train.prompt(row).columns.get("answer") for row in range(3)] == [None] * 3


def test_a_system_prompt_is_no_prompt_for_a_rejected_reply_alone(prepare):
    with pytest.raises(UserError, match="line 1: the row has a reply but no prompt"):
        prepare([{"messages": [BAD], "kto_tag": False}], prompts=True, system_prompt="Be brief.")


@pytest.mark.parametrize("label", [0, False, -1, "Rejected"])
def test_a_label_that_may_be_a_class_is_not_guessed(prepare, shown, label):
    row = {"question": "Hi", "answer": "Yo", "label": label}
    with pytest.raises(UserError, match=r"preference data.*data\.columns\.answer"):
        prepare([row])
    assert shown(prepare([row], columns=ColumnsConfig(answer="answer")).train) == [ONE_TURN]
    others = [{"text": "Dull", "label": 0}, row | {"label": 2}, row | {"label": "a", "chosen": "B"}]
    assert shown(prepare(others).train) == ["[Dull>]", ONE_TURN, ONE_TURN]


@pytest.mark.parametrize("prompts", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER | {"content": "<image>Hi"}, REPLY], "images": ["x.png"]},
        {"instruction": "<video>Hi", "output": "Yo", "videos": ["x.mp4"]},
        {"question": "<audio>Hi", "answer": "Yo", "audio_path": "x.wav"},
        {"question": "<image>Hi", "answer": "Yo", "img": "x.png"},
        {"question": "Hi", "answer": "Yo", "Image": "x.png"},
        {"messages": [USER | {"images": ["x.png"]}, REPLY]},
    ],
)
def test_a_row_with_media_is_refused(prepare, row, prompts):
    with pytest.raises(UserError, match=r"line 1: .*Only text can be trained on"):
        prepare([row], prompts=prompts)


def test_a_tag_without_media_is_text(prepare, shown):
    rows = [{"question": "<video>", "answer": "Yo", "image_url": "x"}, {"text": "A", "image": "x"}]
    assert shown(prepare(rows).train) == ["<user <video>> <assistant [Yo>]", "[A>]"]


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_a_dotted_name_reaches_into_a_column(prepare, shown, spell):
    graded = spell({"style": "rule", "ground_truth": "2"})
    columns = ColumnsConfig(answer="reward_model.ground_truth")
    rows = [{"prompt": [USER], "reward_model": graded}]
    rows.append(rows[0] | {"reward_model.ground_truth": "literal"})
    train = prepare(rows, columns=columns, prompts=True).train
    assert train.prompt(0).columns == {"reward_model": graded, "answer": "2"}
    assert train.prompt(1).columns["answer"] == "literal"
    with pytest.raises(UserError, match=r"no `reward_model\.truth`.*'style', 'ground_truth'"):
        prepare(rows, columns=ColumnsConfig(answer="reward_model.truth"), prompts=True)
    columns = ColumnsConfig(question="item.ask", answer="item.replies.0", system="item.persona")
    rows = [{"item": spell({"ask": "Hi", "replies": ["Yo", "No"]})}]
    assert shown(prepare(rows, columns=columns).train) == [ONE_TURN]
    assert shown(prepare(table(rows), "rows.csv", columns=columns).train) == [ONE_TURN]
