"""Tool schemas and calls, reduced to the form that a template is given when a model is served."""

import re
import reprlib
from typing import Any

from nemo_like.data.readers.rows import RowError, parse_cell

Tool = dict[str, Any]
Call = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "args", "params", "input")
_ABOUT_THE_CALL = ("id", "type")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|\Z)", re.DOTALL)


def as_tools(value: Any) -> list[Tool]:
    return [_tool(item) for item in _as_objects(value, "tools")]


def as_calls(value: Any, key: str) -> list[Call]:
    return [_call(item, key) for item in _as_objects(value, key)]


def split_tagged_calls(text: str, key: str) -> tuple[str, list[Call]]:
    """The text before `<tool_call>{...}</tool_call>`, and the calls, which must end it."""
    start = text.find("<tool_call>", max(text.find("</think>"), 0))
    if start < 0:
        return text, []
    calls, position = [], start
    while position < len(text):
        found = _TAGGED_CALL.match(text, position)
        if not found:
            raise RowError(f"`{key}` has a <tool_call> that is not closed, or that text follows.")
        calls += as_calls(found[1], key)
        position = found.end()
    return text[:start].rstrip(), calls


def _as_objects(value: Any, key: str) -> list[dict[str, Any]]:
    """One object or a list of them. The list, or each object, may be JSON text."""
    items = parse_cell(value) or []
    if not isinstance(items, list):
        items = [items]
    items = [parse_cell(item) for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a list of JSON objects.")
    return items


def _tool(tool: Tool) -> Tool:
    if "function" not in tool:
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool  # A server's own tool, such as {"type": "code_interpreter"}.
        tool = {"function": {name: value for name, value in tool.items() if name != "type"}}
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


def _call(call: Call, key: str) -> Call:
    if "function" not in call:
        function = {name: value for name, value in call.items() if name not in _ABOUT_THE_CALL}
        call = {"id": call["id"]} if "id" in call else {}
    else:
        function = parse_cell(call["function"])
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError(f'`{key}` has a tool call without a name. Use {{"name", "arguments"}}.')
    arguments = _arguments(call, function, key)
    call = {name: value for name, value in call.items() if name not in _ARGUMENTS}
    function = {name: value for name, value in function.items() if name not in _ARGUMENTS[1:]}
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _arguments(call: Call, function: dict[str, Any], key: str) -> Any:
    """They go by several names, and stand inside the call's `function` or beside it."""
    given = [holder[name] for holder in (function, call) for name in _ARGUMENTS if name in holder]
    others = [name for name in function if name != "name"]
    if not given and others:
        raise RowError(
            f"`{key}` has a tool call with {others} and no `arguments`. "
            'Use {"name": ..., "arguments": {...}}.'
        )
    # OpenAI's arguments are JSON in a string, which most templates would quote a second time.
    filled = [parse_cell(value) for value in given if value not in (None, "", "null")]
    for arguments in filled:
        if not isinstance(arguments, dict | list):
            raise RowError(
                f"`{key}` has a tool call whose arguments are {reprlib.repr(arguments)}. "
                "Make them a JSON object, with each key once."
            )
    filled = [arguments for arguments in filled if arguments]
    if any(arguments != filled[0] for arguments in filled):
        raise RowError(f"`{key}` has a tool call with two sets of arguments. Keep one.")
    return filled[0] if filled else {}
