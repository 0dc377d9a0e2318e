"""Rendering a chat with a stock template, and finding the assistant's turns in the text.

Rendering a chat turn by turn does not work: a template may rewrite earlier turns once later ones
follow. So a probe chat shows which header opens an assistant turn and which token ends it, and
these are then looked for in the whole rendering.
"""

import json
import re
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_like.data.messages import Message
from nemo_like.data.rows import Note, RowError
from nemo_like.data.shapes import Chat

Span = tuple[int, int]

_ASK, _REPLY, _ASK_AGAIN = "\ue000ask\ue000", "\ue000reply\ue000", "\ue000again\ue000"
_CURE = "Set data.template, or give `prompt` and `completion` text, or `input_ids` and `labels`."

# Today's date in a prompt would change the tokens overnight, and a resume would be refused. This
# macro hides transformers' function of the same name. The date is the one that Llama 3.1 prints.
_DATE = datetime(2024, 7, 26)
_CODES = [f"%{letter}" for letter in "aAbBdeFHIjmMpSTyYzZ"]
_FIXED_CLOCK = (
    "{% macro strftime_now(text) %}{{ text | replace('%-', '%')"
    + "".join(f" | replace('{code}', '{_DATE.strftime(code)}')" for code in _CODES)
    + " }}{% endmacro %}{{ '' }}"
)


@dataclass(frozen=True)
class Markers:
    header: str  # Opens every assistant turn.
    generation_prompt: str  # The header, and whatever else the model is given, such as <think>.
    end: str  # Ends the last turn.
    inner_end: str  # Ends a turn that others follow.


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Collection[int],
        arguments: dict[str, Any],
    ) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        added = tokenizer.get_added_vocab()
        self._eos = {token for token, index in added.items() if index in eos_ids}
        longest_first = sorted(filter(str.strip, added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(
        self, messages: list[Message], tools: Any = None, *, generation_prompt: bool = False
    ) -> str:
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            apply: Callable[[list[Message]], object] = partial(
                self._tokenizer.apply_chat_template,
                tools=tools,
                chat_template=_FIXED_CLOCK * ("strftime_now" in source) + source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self._arguments,
            )
            try:
                return str(apply(messages))
            except TypeError:  # DeepSeek joins a call's arguments to a string.
                return str(apply([_with_arguments_as_text(message) for message in messages]))
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(
                f"the chat template refuses the messages ({error}). "
                "Change them to fit it, or set data.template."
            ) from None

    @cached_property
    def markers(self) -> Markers:
        ask, reply, again = (
            {"role": role, "content": content}
            for role, content in (("user", _ASK), ("assistant", _REPLY), ("user", _ASK_AGAIN))
        )
        closed = self.render([ask]).partition(_ASK)[2]
        opened = self.render([ask], generation_prompt=True).partition(_ASK)[2]
        lead, found, tail = self.render([ask, reply]).partition(_ASK)[2].partition(_REPLY)
        longer = self.render([ask, reply, again, reply]).partition(_ASK)[2]
        inner_lead, _, inner_tail = longer.partition(_ASK_AGAIN)[0].partition(_REPLY)

        header = _shared_start(opened, lead, inner_lead)
        # The user's own end marker is left out, because a tool's turn may end differently.
        user_end = _shared_start(closed, header)
        if header[len(user_end) :].strip():
            header, opened = header[len(user_end) :], opened[len(user_end) :]
        if not found or not header.strip():
            raise RowError(f"the chat template does not mark assistant turns. {_CURE}")

        ends, inner_ends = self._leading_tokens(tail), self._leading_tokens(inner_tail)
        if not ends:
            raise RowError(
                "the chat template ends the assistant's turn without a special token, "
                f"so the model could not learn to stop. {_CURE}"
            )
        # Where several tokens close every turn, the turn runs to the one that stops generation.
        for end, inner_end in zip(ends, inner_ends, strict=False):
            if end == inner_end and end in self._eos:
                return Markers(header, opened, end, end)
        return Markers(header, opened, ends[0], (inner_ends or ends)[0])

    def targets(self, chat: Chat, note: Note) -> tuple[str, list[Span]]:
        """The rendered chat, and each trained turn in it: after the header, to the end token."""
        text = searched = self.render(chat.messages, chat.tools)
        messages, tools = self._disguise([chat.messages, chat.tools])
        if (messages, tools) != (chat.messages, chat.tools):
            note("kept with text that spells one of the template's markers")
            searched = self.render(messages, tools)
        spans = self._spans(messages, tools, searched)
        if not spans or len(searched) != len(text) or self._trains_others(messages, tools, spans):
            raise RowError(
                "the assistant's turns cannot be told from the others in what the chat "
                f"template makes of these messages. {_CURE}"
            )
        for index in chat.trained:
            _require_tool_calls(chat.messages[index], text[slice(*spans[index])])
        if (last := len(messages) - 1) in chat.trained:
            text, spans[last] = self._with_reasoning(chat.messages[last], text, spans[last])
        return text, [spans[index] for index in chat.trained]

    def _with_reasoning(self, reply: Message, text: str, span: Span) -> tuple[str, Span]:
        """DeepSeek prompts the model with <think>, but strips the reasoning from every reply."""
        opening, (start, end) = self.markers.generation_prompt[len(self.markers.header) :], span
        if opening.strip() != "<think>" or not text.endswith(self.markers.header, 0, start):
            return text, span
        thought, closing, _ = reply["content"].rpartition("</think>")
        if not closing and reply.get("reasoning_content"):
            thought, closing = str(reply["reasoning_content"]).strip("\n"), "\n</think>\n\n"
        if not closing or "</think>" in text[start:end]:
            return text, span
        added = opening + thought.lstrip().removeprefix("<think>").lstrip("\n") + closing
        return text[:start] + added + text[start:], (start + len(opening), end + len(added))

    def _leading_tokens(self, text: str) -> list[str]:
        tokens, text = [], text.lstrip()
        while match := self._added.match(text):
            tokens.append(match.group())
            text = text[match.end() :]
        return tokens

    def _disguise(self, value: Any) -> Any:
        """Overwrite marker look-alikes at equal length, so only the template's own are found."""
        if isinstance(value, str):
            for marker in (self.markers.header.strip(), self.markers.end, self.markers.inner_end):
                if marker in value:
                    value = value.replace(marker, re.sub(r"\S", "~", marker))
            return value
        if isinstance(value, list):
            return [self._disguise(item) for item in value]
        if isinstance(value, dict):
            return {
                self._disguise(key): item if key == "role" else self._disguise(item)
                for key, item in value.items()
            }
        return value

    def _spans(self, messages: list[Message], tools: Any, text: str) -> dict[int, Span]:
        """Every assistant turn by its index, or none."""
        turns = [index for index, item in enumerate(messages) if item["role"] == "assistant"]
        spans, position = [], 0
        # Some templates always finish with a generation prompt, which has no end.
        while (start := text.find(self.markers.header, position)) >= 0 and (
            span := self._turn_at(text, start)
        ):
            spans.append(span)
            position = span[1]
        if len(spans) == len(turns):
            return dict(zip(turns, spans, strict=True))
        # DeepSeek has no header after a tool's result. Such a turn starts where the result ends.
        found = {}
        for index in turns:
            before = self.render(messages[:index], tools) if index else ""
            headed = text.startswith(self.markers.header, len(before))
            span = self._turn_at(text, len(before)) if text.startswith(before) else None
            if not span or not (headed or messages[index - 1]["role"] == "tool"):
                return {}
            found[index] = span
        return found

    def _turn_at(self, text: str, start: int) -> Span | None:
        markers = self.markers
        openings = (markers.generation_prompt, markers.header, "")
        start += next(len(opening) for opening in openings if text.startswith(opening, start))
        end = self._end_token.search(text, start)
        return (start, end.end()) if end else None

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        return re.compile(f"{re.escape(self.markers.end)}|{re.escape(self.markers.inner_end)}")

    def _trains_others(self, messages: list[Message], tools: Any, spans: dict[int, Span]) -> bool:
        """Some templates put tool results inside the assistant's turn."""
        if min(spans) == len(messages) - 1:
            return False
        marked = [
            message if message["role"] == "assistant" else message | {"content": _ASK}
            for message in messages
        ]
        text = self.render(marked, tools)
        spans = self._spans(marked, tools, text)
        return not spans or any(_ASK in text[start:end] for start, end in spans.values())


def leaves_out(messages: list[Message], tools: Any, text: str) -> bool:
    """Whether the rendering lacks some of what was given, as when earlier reasoning is stripped."""
    pieces = [_name(tool) for tool in tools or []]
    for message in messages:
        if message["role"] != "tool":  # Results may be escaped as JSON.
            for key in ("content", "reasoning_content"):
                pieces += re.split("</?think>", str(message.get(key, "")))
    return any(piece.strip() not in text for piece in pieces)


def _name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", ""))


def _with_arguments_as_text(message: Message) -> Message:
    calls = deepcopy(message.get("tool_calls", []))
    for function in (call["function"] for call in calls):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls} if calls else message


def _require_tool_calls(message: Message, turn: str) -> None:
    if any(_name(call) not in turn for call in message.get("tool_calls") or []):
        raise RowError(
            "the chat template leaves out `tool_calls`. Write the calls into `content`, "
            "or use a model whose template has tools."
        )


def _shared_start(*texts: str) -> str:
    """The common prefix, less half a tag: `<think>` and `</think>` share nothing."""
    return re.sub(r"<[^<>\s]*\Z", "", commonprefix(texts))  # noqa: RUF071 (not paths)
