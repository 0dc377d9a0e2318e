"""From a sampled turn to an assistant's message, with the tool calls that it makes.

The message is only for the tools, the rewards and the transcript. The model goes on from its ids.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.tools import Tool
from nemo_like.rewards.reasoning import opened_reasoning, split_reasoning

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_LLAMA_MARK = "<|python_tag|>"
_PREFIX_TOKENS = 64  # They hold all that a template writes at the start of a turn.
_UNNAMED = "unknown"


@dataclass(frozen=True)
class ParsedCall:
    name: str = _UNNAMED
    arguments: Any = None
    call_id: str | None = None
    problem: str | None = None  # Why it cannot be made, as the model is told.


class CallParser:
    """With a response template transformers parses the turn. Without one, calls are JSON."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Collection[int],
        tools: list[Tool],
        tags_calls: bool,
        response_template: dict[str, Any] | None,
    ) -> None:
        """`tags_calls` says that the chat template puts calls between <tool_call> tags."""
        self._tags_calls = tags_calls
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._tools = tools
        self._response_template = response_template

    def parse(
        self, context: Sequence[int], turn: Sequence[int]
    ) -> tuple[Message, list[ParsedCall]]:
        """`context` is what came before the turn. The message lists only the readable calls."""
        if self._response_template is None:
            message, calls = self._parse_json_form(list(context[-_PREFIX_TOKENS:]), list(turn))
        else:
            message, calls = self._parse_by_template(list(context), list(turn))
        if listed := [_as_listed(call) for call in calls if not call.problem]:
            message["tool_calls"] = listed
        return message, calls

    def _parse_by_template(
        self, context: list[int], turn: list[int]
    ) -> tuple[Message, list[ParsedCall]]:
        try:
            message = self._tokenizer.parse_response(
                turn, self._response_template, prefix=context, tools=[*self._tools]
            )
        except Exception as error:  # It raises for text that a field's own parser cannot read.
            problem = f"The tool call cannot be read: {error}"
            return {"role": "assistant", "content": self._text(turn)}, [ParsedCall(problem=problem)]
        calls = message.pop("tool_calls", None) or []
        message = {"role": "assistant", **message, "content": message.get("content") or ""}
        return message, list(map(_checked, calls if isinstance(calls, list) else [calls]))

    def _parse_json_form(
        self, context: list[int], turn: list[int]
    ) -> tuple[Message, list[ParsedCall]]:
        """Calls count only after the reasoning, in which the model may just be planning them."""
        reasoning, text = split_reasoning(
            opened_reasoning(self._decode(context)) + self._text(turn)
        )
        message: Message = {"role": "assistant", "content": text}
        if reasoning:
            message["reasoning_content"] = reasoning
        calls = list(map(_from_json, _TAGGED_CALL.findall(text)))
        if calls and not any(call.problem for call in calls):
            message["content"] = _TAGGED_CALL.sub("", text).strip()
        elif not (calls or self._tags_calls) and (call := _bare_call(text)):
            message["content"], calls = "", [call]
        return message, calls

    def _text(self, turn: list[int]) -> str:
        return self._decode(turn[:-1] if turn[-1] in self._stop_ids else turn)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _from_json(text: str) -> ParsedCall:
    try:
        return _checked(json.loads(text))
    except (ValueError, RecursionError) as error:
        return ParsedCall(problem=f"The tool call is not valid JSON: {error}")


def _bare_call(text: str) -> ParsedCall | None:
    """Llama's turn is the call alone. Any other JSON is the model's answer."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text.strip().removeprefix(_LLAMA_MARK))
        if isinstance(value, dict) and "name" in value and {"arguments", "parameters"} & set(value):
            return _checked(value)
    return None


def _checked(call: Any) -> ParsedCall:
    function = call.get("function", call) if isinstance(call, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(function, dict) and _is_word(name)):
        return ParsedCall(problem='A tool call needs a "name" and "arguments".')
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):  # OpenAI's form.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    call_id = call["id"] if _is_word(call.get("id")) else None
    if not isinstance(arguments, dict | None):
        return ParsedCall(str(name), None, call_id, "The arguments must be a JSON object.")
    return ParsedCall(str(name), arguments or {}, call_id)


def _is_word(value: Any) -> bool:
    """A template may write it back into the chat."""
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.:-]+", value))


def _as_listed(call: ParsedCall) -> dict[str, Any]:
    listed = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return listed | ({"id": call.call_id} if call.call_id else {})
