"""The dialects of chat messages (OpenAI, ShareGPT), reduced to the one that templates read."""

import reprlib
from collections.abc import Callable
from typing import Any

from nemo_like.data.rows import RowError, decoded, fold

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "human": "user",
}
_RENAMED = {
    "from": "role",
    "value": "content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "loss": "weight",
    "train": "weight",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_text(value: Any) -> bool:
    return type(value) in (str, int, float) and value == value  # NaN is pandas' blank cell.


def as_text(value: Any, key: str) -> str:
    if not is_text(value):
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a string.")
    return str(value)


def as_objects(value: Any, key: str) -> list[dict[str, Any]]:
    value = decoded(value) or []
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a list of JSON objects.")
    return value


def as_messages(value: Any, key: str) -> list[Message]:
    value = decoded(value)
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise RowError(
            f"`{key}` is {reprlib.repr(value)}. "
            'Make it a list of messages, such as [{"role": "user", "content": "Hello"}].'
        )
    return [_message(item, f"{key}[{index}]") for index, item in enumerate(value)]


def as_turns(value: Any, key: str, role: str) -> list[Message]:
    """Messages, or text as one message of `role`."""
    if isinstance(value, list):
        return as_messages(value, key)
    return [{"role": role, "content": as_text(value, key)}]


def _message(given: Message, key: str) -> Message:
    # Templates ask whether a key is there, so a null one would be printed as "None".
    message = {fold(name): value for name, value in given.items() if value not in (None, [])}
    for theirs, ours in _RENAMED.items():
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = fold(str(message.get("role")))
    if role not in _ROLES:
        raise RowError(
            f"the role of `{key}` is {reprlib.repr(message.get('role'))}. "
            "Use system, developer, user (or human), assistant (or gpt) or tool."
        )
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"`{key}.weight` is {reprlib.repr(message['weight'])}. Use 0 or 1.")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT writes the call as the message's text.
        calls = message.pop("content", None)
    if calls := decoded(calls):
        calls = as_objects([calls] if isinstance(calls, dict) else calls, f"{key}.tool_calls")
        message["tool_calls"] = [_tool_call(call, key) for call in calls]
    content = message.get("content", "" if calls else None)
    if isinstance(content, list):  # Some templates drop a list of parts without a word.
        content = "".join(_part_text(part, f"{key}.content") for part in content)
    return message | {"role": _ROLES[role], "content": as_text(content, f"{key}.content")}


def _part_text(part: Any, key: str) -> str:
    if not (isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS):
        raise RowError(f"`{key}` has a part that is not text. Keep only text parts.")
    return as_text(part.get("text"), key)


def _tool_call(call: dict[str, Any], key: str) -> dict[str, Any]:
    call = call if "function" in call else {"function": call}
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError(f'`{key}` has a tool call without a name. Use {{"name", "arguments"}}.')
    # OpenAI's arguments are JSON in a string, which most templates would quote a second time.
    arguments = decoded(function.get("arguments") or {})
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def unused_keys(messages: list[Message], render: Callable[[list[Message]], str]) -> list[str]:
    """The keys of `messages` that mean nothing to us, and that do not change their rendering."""
    keys = {key for message in messages for key in message}
    keys -= {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"}
    unused = []
    for key in sorted(keys):
        without = [{name: item[name] for name in item if name != key} for item in messages]
        try:
            if render(without) == render(messages):
                unused.append(key)
        except RowError:  # The template cannot do without it.
            continue
    return unused
