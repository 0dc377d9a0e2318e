"""Each way to write tools gives the text that transformers renders for a served model."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from nemo_like.errors import UserError
from tests.data.samples import REPLY, USER

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SCHEMA = {"name": "look", "description": "Find a key.", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": SCHEMA}
CALL = {"name": "look", "arguments": {"key": "k"}}
TAGGED_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
RESULT = {"role": "tool", "content": '{"v": 1}'}
TAGGED_RESULT = '<tool_response>\n{"v": 1}\n</tool_response>'
SYSTEM = {"role": "system", "content": "Be brief."}


def calling(*calls, content=""):
    calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def said(role, content):
    return {"role": role, "content": content}


def row(call=None, result=RESULT, tools=(TOOL,), system=SYSTEM):
    tools = list(tools) if isinstance(tools, tuple) else tools
    return {"messages": [system, USER, call or calling(CALL), result, REPLY], "tools": tools}


@pytest.fixture
def text(prepare, tiny):
    """The text of a row's last sample, through its last end of turn."""

    def text(data, template="qwen2_5"):
        template = template and str(TEMPLATES / f"{template}.jinja")
        rows = data if isinstance(data, str) else [data]
        train = prepare(rows, template=template, max_length=2000).train
        return tiny.tokenizer().decode(train.sample(len(train) - 1).input_ids).strip()

    return text


@pytest.fixture
def served(tiny):
    def served(messages):
        source = (TEMPLATES / "qwen2_5.jinja").read_text("utf-8")
        apply = tiny.tokenizer().apply_chat_template
        return apply(messages, tools=[TOOL], chat_template=source, tokenize=False).strip()

    return served


QWEN_SYSTEM = (
    "Be brief.\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    f"The signatures are within <tools></tools> tags:\n<tools>\n{json.dumps(TOOL)}\n</tools>\n\n"
    'Call them within <tool_call></tool_call> tags:\n<tool_call>\n{"name": <name>}\n</tool_call>'
)
SAME = {
    "parameters": row(said("function_call", '{"name": "look", "parameters": {"key": "k"}}')),
    "args": row({"role": "assistant", "tool_calls": [{"name": "look", "args": {"key": "k"}}]}),
    "arguments outside": row(
        {"role": "assistant", "tool_calls": [{"function": {"name": "look"}, "args": {"key": "k"}}]}
    ),
    "tagged function_call": row(said("function_call", TAGGED_CALL)),
    "call part": row(said("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}])),
    "roles": row(said("tool_call", json.dumps(CALL)), said("tool_response", '{"v": 1}')),
    "object result": row(result=said("tool", {"v": 1})),
    "bare tools": row(tools=json.dumps([SCHEMA])),
    "flat tools": row(tools=[{"type": "function", **SCHEMA}]),
    "tools as texts": row(tools=[json.dumps(SCHEMA)]),
    "input_schema": row(
        tools=[{"name": "look", "description": "Find a key.", "input_schema": {"type": "object"}}]
    ),
    "hermes": row(
        said("assistant", TAGGED_CALL),
        said("tool", TAGGED_RESULT),
        system=said("system", f"Be brief. <tools>{json.dumps([TOOL])}</tools>"),
    ),
    "rendered by qwen": row(
        said("assistant", TAGGED_CALL),
        said("user", TAGGED_RESULT),
        system=said("system", QWEN_SYSTEM),
    ),
    "call twice": row(calling(CALL, content=TAGGED_CALL)),
}


@pytest.mark.parametrize("name", SAME)
def test_each_spelling_of_tools_is_trained_in_the_served_form(text, served, name):
    assert text(SAME[name]) == served(row()["messages"])


def test_calls_in_messages_of_their_own_are_one_turn(text, served):
    call = said("tool_call", json.dumps(CALL))
    results = said("tool", f"{TAGGED_RESULT}\n{TAGGED_RESULT}")
    given = [USER, said("assistant", "Wait"), call, call, results, REPLY]
    expected = [USER, calling(CALL, CALL, content="Wait"), RESULT, RESULT, REPLY]
    assert text({"messages": given, "tools": [TOOL]}) == served(expected)


def test_a_list_that_a_tool_returns_is_whole(text):
    found = [{"text": "a", "score": 2}]
    assert json.dumps(found) in text(row(result=said("tool", found)))


def test_tools_that_a_system_message_describes_in_its_own_way_stand_once(text):
    system = said("system", f"Functions:\n{json.dumps(SCHEMA, indent=1)}")
    assert text(row(system=system)).count("Find a key.") == 1


def test_tags_stay_text_under_a_template_without_tools(text):
    trained = text(SAME["hermes"], template=None)
    assert [trained.count(part) for part in ("Find a key.", TAGGED_CALL, TAGGED_RESULT)] == [1] * 3


@pytest.mark.parametrize("spell", [str, json.dumps])
def test_numbers_in_a_call_and_a_result_stay_as_written(text, spell):
    numbers = '{"version": 1.10, "rate": [0.00001]}'
    line = json.dumps(row(calling({"name": "look", "arguments": "?"}), said("tool", "!")))
    assert text(line.replace('"?"', spell(numbers)).replace('"!"', numbers)).count(numbers) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"name": "look", "key": "k"}, "no `arguments`"),
        ({"name": "look", "arguments": '{"key": "k"'}, "Make them a JSON object"),
        ({"name": "look", "arguments": '{"key": 1, "key": 2}'}, "each key once"),
        (CALL | {"parameters": {"other": 1}}, "two sets of arguments"),
    ],
)
def test_a_call_that_would_lose_a_part_is_refused(text, call, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        text(row(calling(call)))
