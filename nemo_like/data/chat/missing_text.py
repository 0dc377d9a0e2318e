"""Finding the text of a chat that is missing from its rendering.

A template silently drops what it has no code for, such as a system message, reasoning or a second
tool call. The model would then be trained on less than the user thinks.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.reasoning import KNOWN_TAGS
from nemo_like.data.chat.template import any_of

_OPENINGS = [tags.opening for tags in KNOWN_TAGS]
_CLOSINGS = [tags.closing for tags in KNOWN_TAGS]
_ANY_TAG = any_of(_OPENINGS + _CLOSINGS)
_CLOSING_TAG = any_of(_CLOSINGS)


def leaves_out(rendering: str, text: str) -> bool:
    """A template may trim a text, lay out its reasoning anew, or escape it as JSON."""
    for piece in map(str.strip, _ANY_TAG.split(text)):
        if piece not in rendering and not _has_escaped(rendering, piece):
            return True
    return False


def _has_escaped(rendering: str, text: str) -> bool:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    escaped_to_ascii = json.dumps(text)[1:-1]
    return escaped in rendering or escaped_to_ascii in rendering


def answer_of(message: Message) -> str:
    """The content, less any reasoning of the assistant's."""
    if message["role"] != "assistant":
        return message["content"]
    return _CLOSING_TAG.split(message["content"])[-1]


def context_leaves_out(context: str, messages: list[Message], tools: Any) -> bool:
    """Whether a message or a tool is missing. Reasoning may be, because a server strips it too."""
    for text in [*map(_tool_name, tools or []), *map(answer_of, messages)]:
        if leaves_out(context, text):
            return True
    return False


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    if not isinstance(function, dict):
        function = tool
    return str(function.get("name", ""))


def with_traceable_calls(message: Message) -> Message:
    """Give the calls unique names and values, which no escaping can change."""
    numbers = count(7_310_000)

    def traceable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: traceable(item) for key, item in value.items()}
        if isinstance(value, list):
            return [traceable(item) for item in value]
        if isinstance(value, bool) or value in (None, ""):
            return value
        if isinstance(value, str):
            return f"trace{next(numbers)}x"
        return next(numbers) if value else 0

    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        changed = traceable({"name": function["name"], "arguments": function["arguments"]})
        calls.append(call | {"function": function | changed})
    return message | {"tool_calls": calls}


def leaves_out_calls(traceable: Message, rendering: str) -> bool:
    for call in traceable["tool_calls"]:
        function = call["function"]
        for part in _parts([function["name"], function["arguments"]]):
            if not re.search(part, rendering, re.IGNORECASE):
                return True
    return False


def _parts(value: Any) -> Iterator[str]:
    """A pattern for each key and value, in JSON's spelling or in Python's."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from re.findall("[A-Za-z0-9_]+", str(key))
            yield from _parts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif value is None:
        yield "null|none"
    else:
        yield re.escape(str(value))
