"""Tool schemas and calls, reduced to the form that a template is given when a model is served.

Data sets write them bare or wrapped, as objects or as JSON text. A template prints whatever it
gets, so any other form would train the model on text that it never sees when it is served.
"""

import re
import reprlib
from collections.abc import Collection
from typing import Any

from nemo_like.data.readers.rows import RowError, is_list_of_objects, parse_cell

Tool = dict[str, Any]
ToolCall = dict[str, Any]

_OTHER_NAMES_FOR_ARGUMENTS = ("parameters", "args", "params", "input")
_ARGUMENTS = ("arguments", *_OTHER_NAMES_FOR_ARGUMENTS)
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|\Z)", re.DOTALL)


def as_tools(value: Any) -> list[Tool]:
    return list(map(_tool, _as_objects(value, "tools")))


def as_calls(value: Any, key: str) -> list[ToolCall]:
    return [_call(item, key) for item in _as_objects(value, key)]


def split_tagged_calls(text: str, key: str) -> tuple[str, list[ToolCall]]:
    """The text before `<tool_call>{...}</tool_call>`, and the calls, which must end it."""
    start = text.find("<tool_call>", max(text.find("</think>"), 0))
    if start < 0:
        return text, []
    calls = []
    position = start
    while position < len(text):
        match = _TAGGED_CALL.match(text, position)
        if not match:
            raise RowError(f"`{key}` has a <tool_call> that is not closed, or that text follows.")
        calls += as_calls(match[1], key)
        position = match.end()
    return text[:start].rstrip(), calls


def _as_objects(value: Any, key: str) -> list[dict[str, Any]]:
    """One object or a list of them. The list, or each object, may be JSON text."""
    items = parse_cell(value) or []
    if not isinstance(items, list):
        items = [items]
    items = list(map(parse_cell, items))
    if not is_list_of_objects(items):
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a list of JSON objects.")
    return items


def _tool(tool: Tool) -> Tool:
    if "function" not in tool:
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool  # A server's own tool, such as {"type": "code_interpreter"}.
        tool = {"function": _without_keys(tool, ["type"])}
    schema = parse_cell(tool["function"])
    if not isinstance(schema, dict):
        raise RowError(f"a tool's `function` is {reprlib.repr(schema)}. Make it a JSON object.")
    function = {}
    for name, value in schema.items():
        if name == "parameters" or (name == "input_schema" and "parameters" not in schema):
            function["parameters"] = parse_cell(value)
        else:
            function[name] = value
    if "type" not in tool:
        tool = {"type": "function", **tool}
    return tool | {"function": function}


def _call(call: ToolCall, key: str) -> ToolCall:
    if "function" not in call:
        function = _without_keys(call, ["id", "type"])
        call = {"id": call["id"]} if "id" in call else {}
    else:
        function = parse_cell(call["function"])
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError(f'`{key}` has a tool call without a name. Use {{"name", "arguments"}}.')
    arguments = _arguments(call, function, key)
    call = _without_keys(call, _ARGUMENTS)
    # A key named `arguments` keeps its place, because a template may print the keys in order.
    function = _without_keys(function, _OTHER_NAMES_FOR_ARGUMENTS)
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _without_keys(mapping: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in keys}


def _arguments(call: ToolCall, function: dict[str, Any], key: str) -> Any:
    """They go by several names, and stand inside the call's `function` or beside it."""
    given = []
    for holder in (function, call):
        given += [holder[name] for name in _ARGUMENTS if name in holder]
    others = list(_without_keys(function, ["name"]))
    if not given and others:
        raise RowError(
            f"`{key}` has a tool call with {others} and no `arguments`. "
            'Use {"name": ..., "arguments": {...}}.'
        )
    filled = []
    for value in given:
        if value in (None, "", "null"):
            continue
        # OpenAI's arguments are JSON in a string, which most templates would quote a second time.
        arguments = parse_cell(value)
        if not isinstance(arguments, dict | list):
            raise RowError(
                f"`{key}` has a tool call whose arguments are {reprlib.repr(arguments)}. "
                "Make them a JSON object, with each key once."
            )
        if arguments:
            filled.append(arguments)
    if not filled:
        return {}
    if any(arguments != filled[0] for arguments in filled):
        raise RowError(f"`{key}` has a tool call with two sets of arguments. Keep one.")
    return filled[0]
