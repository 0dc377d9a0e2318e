"""Undoing what a template has already written into a chat's text, so that it is written once.

Hermes' data sets, and many made from them, list the tools between <tools> tags in the system
message as well as in a column, and hold calls and results between tags. Whatever the model's
template cannot write itself is left in the text.
"""

import re
from typing import Any

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.tools import Tool, ToolCall, as_tools, split_tagged_calls
from nemo_like.data.readers.rows import Note, RowError, parse_cell

_RESULT = re.compile(r"\s*<tool_response>(.*?)</tool_response>\s*(?=<tool_response>|\Z)", re.DOTALL)
_TOOL_LIST = re.compile(r"<tools>\s*([\[{](?:(?!</?tools>).)*)</tools>\n?", re.DOTALL)
_CALL_EXAMPLE = re.compile(r"<tool_call>\s*\{(?:(?!</?tool_call>).)*</tool_call>", re.DOTALL)
_TAG = re.compile(r"<(tools|tool_call|tool_response)>")
_SENTENCE_END = re.compile(r"(?<=\n)|(?<=\. )")
_QWEN_HEADING = "# Tools\n\nYou may call one or more functions to assist with the user query."


def without_tool_list(
    messages: list[Message], tools: list[Tool], template: str, note: Note
) -> tuple[list[Message], list[Tool]]:
    """The messages and the tools, such that only one of them describes the tools."""
    if not (tools and "tools" in template and messages):
        return messages, tools
    system, *rest = messages
    if system["role"] not in ("system", "developer"):
        return messages, tools
    text = system["content"]
    for match in _TOOL_LIST.finditer(text):
        if _listed_names(match[1]) == _names(tools):
            note("kept without their system message's copy of the tools, which the template writes")
            text = _without_instructions(text[: match.start()] + "\n" + text[match.end() :])
            if not text:
                return rest, tools
            return [system | {"content": text}, *rest], tools
    if all(_describes(text, tool) for tool in tools):
        note("kept without `tools`, which their system message already describes")
        return messages, []
    return messages, tools


def without_tags(messages: list[Message], has_tools: bool, template: str) -> list[Message]:
    """The messages, with tagged calls as `tool_calls` and tagged results as tool messages."""
    writes_calls = "tool_calls" in template
    # In a row without tools the tags are the user's own format, unless they would be doubled.
    unwraps = (writes_calls and has_tools) or "<tool_response>" in template
    result: list[Message] = []
    for message in messages:
        follows_call = bool(result and result[-1].get("tool_calls"))
        if message["role"] == "assistant":
            if writes_calls and (has_tools or "tool_calls" in message):
                message = _with_parsed_calls(message)
            result.append(message)
        elif unwraps and (message["role"] == "tool" or follows_call):
            result += _results(message)
        else:
            result.append(message)
    return result


def _with_parsed_calls(message: Message) -> Message:
    try:
        content, calls = split_tagged_calls(message["content"], "content")
    except RowError:  # It is prose about the tags, or no template could write it this way.
        return message
    if not calls:
        return message
    # A message may have its calls both ways. The text is only removed if it says the same.
    listed_calls = message.get("tool_calls", calls)
    if list(map(_function, listed_calls)) != list(map(_function, calls)):
        return message
    return message | {"content": content, "tool_calls": listed_calls}


def _results(message: Message) -> list[Message]:
    """One tool message for each tagged result, if the text consists of nothing else."""
    text = message["content"]
    results = []
    position = 0
    while match := _RESULT.match(text, position):
        results.append(message | {"role": "tool", "content": match[1].strip("\n")})
        position = match.end()
    if not results or position < len(text):
        return [message]
    return results


def _function(tool_or_call: Tool | ToolCall) -> dict[str, Any]:
    return tool_or_call.get("function", tool_or_call)


def _names(tools: list[Tool]) -> set[str]:
    return {str(_function(tool).get("name")) for tool in tools}


def _listed_names(text: str) -> set[str]:
    """The list is one JSON value, or one on each line."""
    listed = parse_cell(text)
    if isinstance(listed, str):
        listed = [line for line in text.split("\n") if line.strip()]
    try:
        return _names(as_tools(listed))
    except RowError:
        return set()


def _describes(text: str, tool: Tool) -> bool:
    """Whether `text` holds the tool's schema. Prose that only mentions the tool does not."""
    name = re.escape(str(_function(tool).get("name")))
    pattern = rf"""["']name["']:\s*["']{name}["'],\s*["'](description|parameters)["']:"""
    return bool(re.search(pattern, text))


def _without_instructions(text: str) -> str:
    """Remove the sentences that explain the tags, since the template brings its own."""
    text = _CALL_EXAMPLE.sub("", text.replace(_QWEN_HEADING, ""))
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if not _TAG.search(sentence)]
    return "".join(sentences).strip()
