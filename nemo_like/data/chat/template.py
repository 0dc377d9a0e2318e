"""A model's chat template: rendering messages with it, and what small probe chats show about it.

Templates differ in the form of message that they read, and in the tokens that open and end a turn.
None of them declares this, so it is read from their rendering of chats whose text is known.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.reasoning import KNOWN_TAGS, ReasoningTags
from nemo_like.data.chat.template_defaults import with_defaults, with_fixed_date
from nemo_like.data.readers.numbers import render_as_written
from nemo_like.data.readers.rows import RowError

TEMPLATE_CURE = (
    "Set data.template, or give `prompt` and `completion` text, or `input_ids` and `labels`."
)

# The texts of the probe chats, which no template has of its own.
_ASK = "ProbeAsk"
_REPLY = "ProbeReply"
_AGAIN = "ProbeAgain"
_THOUGHT = "ProbeThought"
_ARGUMENT = "ProbeArgument"
_RESULT = "ProbeResult"
_CALL_ID = "call12345"  # Mistral demands nine letters and digits.
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "find", "description": "Find a key.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"name": "find", "arguments": {"key": _ARGUMENT}}

PROBE_QUESTION: Message = {"role": "user", "content": _ASK}
_ANSWER: Message = {"role": "assistant", "content": _REPLY}
_TWO_QUESTIONS = [PROBE_QUESTION, _ANSWER, {"role": "user", "content": _AGAIN}]
_TOOL_CHAT: list[Message] = [
    PROBE_QUESTION,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": _RESULT, "name": "find", "tool_call_id": _CALL_ID},
]


@dataclass(frozen=True)
class StopTokens:
    """The tokens at which generation stops."""

    reply: str
    call: str  # Ends a turn that calls a tool.
    # GLM's turn ends with the next role's token, which its template writes with the next message.
    written_by_next: bool


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Collection[int],
        arguments: dict[str, Any],
    ) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments
        sources = tokenizer.chat_template
        if not isinstance(sources, dict):
            sources = {"default": sources}
        self._sources: dict[str, str] = sources
        self.text = "\n".join(self._sources.values())
        self.reasoning_tags = _reasoning_tags_in(self.text)
        added = tokenizer.get_added_vocab()
        self._eos = {token for token, index in added.items() if index in eos_ids}
        # Some tokenizers have added tokens for white space or for plain words.
        self._added = any_of([token for token in added if re.search(r"[^\w\s]", token)])

        # Where the usual form of a message fails, the other is tried, and kept only if it works.
        self._reads_parts = False
        self._reads_json_text = False
        if not self._shows_text():  # The templates of vision models read only lists of parts.
            self._reads_parts = True
            self._reads_parts = self._shows_text()
        if not self._shows_arguments():  # DeepSeek joins a call's arguments to a string.
            self._reads_json_text = True
            self._reads_json_text = self._shows_arguments()

    def render(
        self,
        messages: list[Message],
        tools: Any = None,
        arguments: dict[str, Any] | None = None,
        *,
        generation_prompt: bool = False,
    ) -> str:
        def apply(given: list[Message]) -> str:
            # As a batch of one, because transformers refuses an empty chat outside a batch.
            texts = self._tokenizer.apply_chat_template(
                [list(map(self._in_template_form, given))],
                tools=tools,
                chat_template=with_fixed_date(self._tokenizer.get_chat_template(tools=tools)),
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **(self._arguments | (arguments or {})),
            )
            return str(texts[0])

        try:
            if any("tool_calls" in message for message in messages):
                return render_as_written(apply, messages)
            return apply(messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RowError(
                f"the chat template refuses the messages ({error}). "
                "Change them to fit it, or set data.template."
            ) from None

    def for_export(self, system_prompt: str | None) -> str | dict[str, str]:
        """The template, or each of the named ones, with the run's settings as its defaults."""
        system = None
        if system_prompt:
            system = self._in_template_form({"role": "system", "content": system_prompt})
        # The export's EOS token is the end of a turn, which must not change what a context holds.
        eos = self._tokenizer.eos_token
        pins_eos = False
        with suppress(RowError):
            pins_eos = eos not in (None, self.stop_tokens.reply) and eos in self._probe(
                _TWO_QUESTIONS
            )
        named = {}
        for name, source in self._sources.items():
            if pins_eos and "eos_token" in source:
                source = f"{{% set eos_token = {eos!r} %}}\n{source}"
            named[name] = with_fixed_date(with_defaults(source, system, self._arguments))
        return named["default"] if list(named) == ["default"] else named

    @cached_property
    def stop_tokens(self) -> StopTokens:
        header, reply, tail = _after(_ASK, self.render([PROBE_QUESTION, _ANSWER])).partition(_REPLY)
        if not reply or not header.strip():
            raise RowError(f"the chat template does not mark assistant turns. {TEMPLATE_CURE}")
        after_last_reply = self._leading_tokens(tail)
        after_earlier_reply = self._leading_tokens(_after(_REPLY, self._probe(_TWO_QUESTIONS)))
        call_tail = _after(_ARGUMENT, self._probe(_TOOL_CHAT[:2], _TOOLS))
        if after_last_reply:
            reply_end = self._stopping_token(after_last_reply, after_earlier_reply)
            call_end = reply_end
            tokens = self._added.findall(call_tail)
            if tokens and reply_end not in tokens and call_tail.rstrip().endswith(tokens[-1]):
                call_end = tokens[-1]
            return StopTokens(reply_end, call_end, written_by_next=False)
        if after_earlier_reply and not tail.strip():
            result = _after(_ARGUMENT, self._probe(_TOOL_CHAT, _TOOLS))
            after_call = self._leading_tokens(result.removeprefix(call_tail)) or after_earlier_reply
            return StopTokens(after_earlier_reply[0], after_call[0], written_by_next=True)
        raise RowError(
            "the chat template ends the assistant's turn without a special token, "
            f"so the model could not learn to stop. {TEMPLATE_CURE}"
        )

    def example_call(self) -> tuple[str, str, dict[str, Any]] | None:
        """A context, a turn with one call, and that call. None if the template writes no calls."""
        context, text = self._probe([PROBE_QUESTION], _TOOLS), self._probe(_TOOL_CHAT, _TOOLS)
        header = _after(_ASK, context)
        turn = _after(_ASK, text)
        # A finished turn may lack the generation prompt's end, such as an opening <think>.
        ends = [0, *(match.end() for match in re.finditer(r"\n|>|\Z", header))]
        shared = max(end for end in ends if turn.startswith(header[:end]))
        context, turn = context.removesuffix(header[shared:]), turn[shared:]
        stop = self.find_stop(_after(_ARGUMENT, turn))
        if stop is None:
            return None
        return context, turn[: turn.index(_ARGUMENT) + len(_ARGUMENT) + stop.end()], _CALL

    def find_stop(self, reply: str) -> re.Match[str] | None:
        for pattern in self._stop_patterns:
            if match := pattern.search(reply):
                return match
        return None

    @cached_property
    def delimiters(self) -> list[str]:
        """The tokens that open or end a turn or the whole text, special or not."""
        texts = [_after(_ASK, self._probe(_TWO_QUESTIONS))]
        for role in ("system", "developer"):
            texts.append(self._probe([{"role": role, "content": "Be brief."}, PROBE_QUESTION]))
        tokens = set()
        for token in self._added.findall("".join(texts)):
            is_reasoning = any(token in tags.opening + tags.closing for tags in KNOWN_TAGS)
            if not is_reasoning and not re.search("think|tool|function", token, re.IGNORECASE):
                tokens.add(token)
        with suppress(RowError):
            tokens |= {self.stop_tokens.reply, self.stop_tokens.call}
            after_call = _after(_ARGUMENT, self._probe(_TOOL_CHAT, _TOOLS))
            after_reply = _after(_REPLY, self._probe([PROBE_QUESTION, _ANSWER, _TOOL_CHAT[-1]]))
            for end, text in (
                (self.stop_tokens.call, after_call),
                (self.stop_tokens.reply, after_reply),
            ):
                tool_role = self._leading_tokens(_after(end, text).partition(_RESULT)[0])[:1]
                tokens |= set(tool_role) - {"<tool_response>"}
        tokens |= self._eos | set(self._added.findall(self._tokenizer.bos_token or ""))
        return sorted(tokens)

    @cached_property
    def _stop_patterns(self) -> list[re.Pattern[str]]:
        """A row's own arguments can change the ending, as `builtin_tools` does for Llama."""
        return [any_of([self.stop_tokens.reply, self.stop_tokens.call]), any_of(self._eos)]

    def _stopping_token(self, after_last_reply: list[str], after_earlier_reply: list[str]) -> str:
        """Which of the tokens after the last reply stops generation."""
        reasoned = self._probe([PROBE_QUESTION, _ANSWER | {"reasoning_content": _THOUGHT}])
        # A token that also follows the reasoning would stop the model before its answer.
        within_turn = _after(_THOUGHT, reasoned).partition(_REPLY)[0]
        candidates = [token for token in after_last_reply if token not in within_turn]
        candidates = candidates or after_last_reply
        for token in candidates:
            if token in after_earlier_reply and token in self._eos:
                return token
        return candidates[0]

    def _leading_tokens(self, text: str) -> list[str]:
        """The added tokens with which `text` starts."""
        tokens = []
        text = text.lstrip()
        while match := self._added.match(text):
            tokens.append(match.group())
            text = text[match.end() :]
        return tokens

    def _probe(self, messages: list[Message], tools: Any = None) -> str:
        """Empty if the template refuses the chat."""
        with suppress(RowError):
            return self.render(messages, tools, generation_prompt=messages[-1]["role"] == "user")
        return ""

    def _shows_text(self) -> bool:
        text = self._probe([PROBE_QUESTION, _ANSWER])
        return _ASK in text and _REPLY in text

    def _shows_arguments(self) -> bool:
        text = self._probe(_TOOL_CHAT[:2], _TOOLS)
        return _ARGUMENT in text and repr(_CALL["arguments"]) not in text

    def _in_template_form(self, message: Message) -> Message:
        if "reasoning_content" in message and "reasoning_content" not in self.text:
            reasoning = message["reasoning_content"]
            message = message | {"thinking": reasoning, "reasoning": reasoning}
        if self._reads_json_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_json_text, message["tool_calls"]))}
        if self._reads_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of `tokens`, and nothing if there are none."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _reasoning_tags_in(source: str) -> ReasoningTags | None:
    for tags in KNOWN_TAGS:
        if tags.opening in source or tags.closing in source:
            return tags
    return None


def _after(mark: str, text: str) -> str:
    return text.partition(mark)[2]


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
