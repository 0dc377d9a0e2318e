"""Finding what a chat template has left out of its rendering, which it does without a word."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.reasoning import KNOWN_TAGS
from nemo_like.data.chat.template import any_of

_TAGS = any_of([tag for tags in KNOWN_TAGS for tag in (tags.opening, tags.closing)])
_CLOSING_TAGS = any_of([tags.closing for tags in KNOWN_TAGS])


def lacks(rendering: str, text: str) -> bool:
    """A template may trim a text, lay out its reasoning anew, or escape it as JSON."""
    for piece in map(str.strip, _TAGS.split(text)):
        if piece not in rendering:
            escaped = (json.dumps(piece, ensure_ascii=only_ascii) for only_ascii in (False, True))
            if not any(form[1:-1] in rendering for form in escaped):
                return True
    return False


def answer_of(message: Message) -> str:
    """The content, less any reasoning of the assistant's."""
    if message["role"] != "assistant":
        return message["content"]
    return _CLOSING_TAGS.split(message["content"])[-1]


def context_lacks(context: str, messages: list[Message], tools: Any) -> bool:
    """Earlier reasoning does not count, because a server strips it too."""
    names = []
    for tool in tools or []:
        function = tool.get("function")
        names.append(str((function if isinstance(function, dict) else tool).get("name", "")))
    return any(lacks(context, text) for text in [*names, *map(answer_of, messages)])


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


def lacks_part_of_calls(traceable: Message, rendering: str) -> bool:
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
    else:
        yield "null|none" if value is None else re.escape(str(value))
