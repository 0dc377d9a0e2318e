"""The dialects of chat messages, reduced to OpenAI's, which is the one that templates read.

Data sets also use those of ShareGPT, LlamaFactory, ms-swift and axolotl, with other names for the
roles and keys, lists of parts in place of text, and marks on the turns that are not to be trained.
"""

import reprlib
from collections.abc import Callable
from typing import Any

from nemo_like.data.chat.tools import ToolCall, as_calls, split_tagged_calls
from nemo_like.data.readers.numbers import WrittenFloat, json_as_written
from nemo_like.data.readers.rows import (
    RowError,
    as_flag,
    is_list_of_objects,
    normalise_name,
    parse_cell,
)

Message = dict[str, Any]

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
TEXT_ONLY = "Only text can be trained on"

_CALL_ROLES = ("function_call", "tool_call")  # The text of such a message is a call.
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "tool_response": "tool",
    "tool_result": "tool",
}
_RENAMED = {
    "from": "role",
    "value": "content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
    "loss": "weight",
    "train": "weight",
}
# Each mark, and the value with which it says that a turn is trained.
_MARKS = {
    "weight": True,
    "loss": True,
    "train": True,
    "training": True,
    "trainable": True,
    "learn": True,
    "loss_weight": True,
    "loss_scale": True,
    "loss_mask": True,
    "step_loss_mask": True,
    "masked": False,
}
_MARKED_SPANS = ("train_detail", "training_detail")  # axolotl's marks for parts of the text.
_TEXT_PARTS = ("text", "input_text", "output_text", "tool_response")
_REASONING_PARTS = ("reasoning", "thinking")
_PART_VALUES = ("text", "value", "content", *_REASONING_PARTS)


def is_text(value: Any) -> bool:
    """Numbers count as text, but for NaN, which is pandas' blank cell."""
    return type(value) in (str, int, float, WrittenFloat) and value == value


def as_text(value: Any, key: str) -> str:
    if not is_text(value):
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a string.")
    if isinstance(value, WrittenFloat):
        return value.text
    return str(value)


def as_messages(value: Any, key: str) -> list[Message]:
    value = parse_cell(value)
    if not (is_list_of_objects(value) and value):
        raise RowError(
            f"`{key}` is {reprlib.repr(value)}. "
            'Make it a list of messages, such as [{"role": "user", "content": "Hello"}].'
        )
    messages: list[Message] = []
    for index, item in enumerate(value):
        # Templates ask whether a key is there, so a null one would be printed as "None".
        given = {normalise_name(name): cell for name, cell in item.items() if cell is not None}
        role = given.get("role", given.get("from"))
        if role is None and given and given.keys() <= _ROLES.keys():
            # Both turns in one object: {"human": ..., "assistant": ...}.
            for name, text in given.items():
                messages.append(_message({"role": name, "content": text}, f"{key}[{index}]"))
            continue
        message = _message(given, f"{key}[{index}]")
        if (
            normalise_name(str(role)) in _CALL_ROLES
            and messages
            and _continues(messages[-1], message)
        ):
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def as_turns(value: Any, key: str, role: str) -> list[Message]:
    """Messages, one message, or text as one message of `role`."""
    if isinstance(value, list):
        return as_messages(value, key)
    if isinstance(value, dict) and not {"role", "from"}.isdisjoint(value):
        return as_messages([value], key)
    return [{"role": role, "content": as_text(value, key)}]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and _marks_allow_training(message)


def unused_keys(messages: list[Message], render: Callable[[list[Message]], str]) -> list[str]:
    """The keys of `messages` that mean nothing to us, and that do not change their rendering."""
    extra_keys: set[str] = set()
    for message in messages:
        extra_keys |= _extra_keys(message)
    unused = []
    for key in sorted(extra_keys):
        try:
            if render([_without(message, key) for message in messages]) == render(messages):
                unused.append(key)
        except RowError:  # The template cannot do without it.
            continue
    return unused


def _extra_keys(message: Message) -> set[str]:
    keys = set(message) - {"role", "content", "tool_call_id"}
    if message["role"] != "assistant":
        # Other turns are never trained, so only a mark that asks for training is not obeyed.
        if _marks_allow_training(message):
            return keys
        return keys - set(_MARKS)
    for call in message.get("tool_calls", []):
        keys |= set(call) - {"id", "type", "function"}
        keys |= set(call["function"]) - {"name", "arguments"}
    return keys - {"reasoning_content", "tool_calls", *_MARKS, *_MARKED_SPANS}


def _without(message: Message, key: str) -> Message:
    if key not in _extra_keys(message):
        return message
    result = dict(message)
    result.pop(key, None)
    if "tool_calls" in result:
        result["tool_calls"] = [_call_without(call, key) for call in result["tool_calls"]]
    return result


def _call_without(call: ToolCall, key: str) -> ToolCall:
    function = dict(call["function"])
    if key not in ("name", "arguments"):
        function.pop(key, None)
    call = dict(call)
    if key not in ("id", "type"):
        call.pop(key, None)
    return call | {"function": function}


def _message(given: Message, key: str) -> Message:
    message = {name: value for name, value in given.items() if value != []}
    for dialect_name, name in _RENAMED.items():
        if dialect_name in message and name not in message:
            message[name] = message.pop(dialect_name)
    role = normalise_name(str(message.get("role")))
    if role not in _ROLES:
        raise RowError(
            f"the role of `{key}` is {reprlib.repr(message.get('role'))}. "
            "Use system, developer, user (or human), assistant (or gpt) or tool."
        )
    message["role"] = _ROLES[role]
    for name in MEDIA:
        if message.get(name):
            raise RowError(f"`{key}` has `{name}`. {TEXT_ONLY}, so remove such rows.")
    if message["role"] == "assistant":
        _check_marks(given, key)
    _read_calls(message, role in _CALL_ROLES, key)
    content = message.get("content", "" if "tool_calls" in message else None)
    if message["role"] == "tool":
        content = _tool_result(given.get("content", given.get("value")))
    if isinstance(content, list):  # Some templates silently drop a list of parts.
        content = _read_parts(content, message, f"{key}.content")
    return message | {"content": as_text(content, f"{key}.content")}


def _read_calls(message: Message, text_is_call: bool, key: str) -> None:
    """Put the calls in `tool_calls`, wherever the message has them."""
    value = message.pop("tool_calls", None) or message.pop("function_call", None)
    calls = as_calls(value, f"{key}.tool_calls")
    if text_is_call and not calls:
        text, calls = _calls_in_text(message.pop("content", None), f"{key}.content")
        if text:
            message["tool_calls"] = calls
            message["content"] = text
    if calls:
        message["tool_calls"] = calls


def _calls_in_text(value: Any, key: str) -> tuple[str, list[ToolCall]]:
    """The calls are bare JSON or between tags, and reasoning may come before them."""
    if not isinstance(parse_cell(value), str):
        return "", as_calls(value, key)
    text, calls = split_tagged_calls(value, key)
    if calls:
        return text, calls
    thought, closing, rest = value.partition("</think>")
    if closing:
        return thought + closing, as_calls(rest, key)
    return "", as_calls(value, key)


def _continues(previous: Message, calls: Message) -> bool:
    """ms-swift gives each of a turn's calls a message of its own, after the turn's text."""
    return (
        previous["role"] == "assistant"
        and is_trained(previous) == is_trained(calls)
        and not (calls["content"] or "reasoning_content" in calls)
    )


def _joined(previous: Message, calls: Message) -> Message:
    all_calls = previous.get("tool_calls", []) + calls.get("tool_calls", [])
    return calls | previous | {"tool_calls": all_calls}


def _tool_result(content: Any) -> Any:
    """A server gets a tool's result as text, so any other value is given as its JSON."""
    if content is None or is_text(content):
        return content
    if isinstance(content, list) and content and all(map(_is_part, content)):
        return content
    return json_as_written(content)


def _is_part(item: Any) -> bool:
    """Whether this is a part of a message, and not an item of a list that a tool returned."""
    if not isinstance(item, dict):
        return False
    keys = {name for name, value in item.items() if value is not None} - {"annotations", *_MARKS}
    kind = str(item.get("type"))
    if kind.removeprefix("input_").removesuffix("_url") in MEDIA:
        return keys <= {"type", kind, "value", "source", "image_url", "url", "path"}
    if kind in _TEXT_PARTS:
        return len(keys) == 2 and not keys.isdisjoint(_PART_VALUES)
    return keys == {"text"}


def _read_parts(parts: list[Any], message: Message, key: str) -> str:
    """The text of the parts. Their reasoning, calls and marks are added to `message`."""
    text = ""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    for part in parts:
        kind = None
        if isinstance(part, dict):
            kind = part.get("type") or "text"
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_ROLES):
            raise RowError(
                f"`{key}` has a part that is not text, {reprlib.repr(part)}. Keep only text parts."
            )
        value = _part_value(part)
        if kind in _CALL_ROLES:
            calls = as_calls(value or part, key)
            message["tool_calls"] = message.get("tool_calls", []) + calls
        elif kind in _REASONING_PARTS:
            earlier = as_text(message.get("reasoning_content", ""), key)
            message["reasoning_content"] = earlier + as_text(value, key)
        elif kind == "tool_response" and isinstance(value, dict | list):
            text += json_as_written(value)
        else:
            text += as_text(value, key)
    if message["role"] == "assistant":
        _read_marks_of_parts(parts, message, key)
    return text


def _part_value(part: dict[str, Any]) -> Any:
    for name in _PART_VALUES:
        if part.get(name) is not None:
            return part[name]
    return None


def _read_marks_of_parts(parts: list[dict[str, Any]], message: Message, key: str) -> None:
    allowed = set()
    for part in parts:
        _check_marks(part, key)
        allowed.add(_marks_allow_training(part))
    if len(allowed) > 1:
        raise _partly_trained(key)
    if allowed == {False}:
        message["weight"] = 0


def _check_marks(message: Message, key: str) -> None:
    for name in _MARKS:
        if message.get(name) is not None and as_flag(message[name]) is None:
            raise RowError(f"`{key}.{name}` is {reprlib.repr(message[name])}. Use 0 or 1.")
    if as_flag(message.get("mask")) is not None:
        raise RowError(
            f"`{key}.mask` means trained to some trainers and not trained to others. "
            "Use `weight` in its place: 1 to train the turn, and 0 not to."
        )
    for name in _MARKED_SPANS:
        spans = message.get(name) or []
        if not (is_list_of_objects(spans) and all(map(_marks_allow_training, spans))):
            raise _partly_trained(f"{key}.{name}")


def _partly_trained(key: str) -> RowError:
    return RowError(
        f"`{key}` marks only some of the turn as trained, and a turn is trained whole or not at "
        "all. Mark the message with `weight`, or give `input_ids` and `labels`."
    )


def _marks_allow_training(message: Message) -> bool:
    for name, means_trained in _MARKS.items():
        if as_flag(message.get(name)) not in (None, means_trained):
            return False
    return True
