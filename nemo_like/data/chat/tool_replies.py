"""The tokens that follow a sampled turn which has called tools, up to the model's next turn.

They are cut out of the template's rendering of a short chat with the same calls and replies. The
episode's own turns are never rendered, so a template cannot rewrite them.
"""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.template import PROBE_QUESTION, ChatTemplate
from nemo_like.data.chat.tokens import ChatTokenizer, starts_with
from nemo_like.data.chat.tools import Tool
from nemo_like.data.readers.rows import RowError
from nemo_like.sample import Tokens

_MARK = f"Call{secrets.token_hex(12)}"  # It ends the turn's own text, and no reply can guess it.
_CUT = "\n[cut]"


class ToolReply(NamedTuple):
    name: str  # Of the tool that the model asked for.
    text: str
    call_id: str | None = None  # If the model gave its call one.


class ToolReplyEncoder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, tools: list[Tool]) -> None:
        """Raises a RowError if the template cannot show a tool's reply."""
        self._template = template
        self._tokenizer = tokenizer
        self._tools = tools
        # A reply may spell none of the template's markup, such as </tool_response>, either.
        markup = set(template.delimiters)
        for token in tokenizer.get_added_tokens_decoder().values():
            is_tag = token.content.startswith(("<", "[")) and token.content in template.text
            if token.special or is_tag:
                markup.add(token.content)
        self._protected = ChatTokenizer(tokenizer, sorted(markup))

        probe = ToolReply(tools[0]["function"]["name"] if tools else "find", "ProbeResult")
        self._writes_calls = True
        if _MARK not in self._render([probe], {}):
            self._writes_calls = False
        if probe.text not in self._from_stop([probe], {})[1]:
            raise RowError("the chat template leaves out the replies of tools.")

    def cut(self, text: str, max_tokens: int, is_cut: bool = False) -> tuple[str, bool]:
        """The text within the limit, and whether it has lost any, now or before."""
        ids = self._protected.encode(self._protected.protect(text), max_tokens)
        if len(ids) > max_tokens:
            kept = self._tokenizer.decode(ids[:max_tokens].tolist(), skip_special_tokens=False)
            text, is_cut = kept.rstrip("\ufffd"), True  # The cut may fall inside a character.
        return text + _CUT * is_cut, is_cut

    def encode(
        self,
        replies: Sequence[ToolReply],
        arguments: dict[str, Any],
        has_stop_token: bool,
        max_tokens: int,
    ) -> Tokens:
        """`arguments` are the row's own for the template. More tokens are cut to `max_tokens + 1`.

        A turn that a stop string has ended is given the template's stop token too.
        """
        try:
            stop, rest = self._from_stop(replies, arguments)
        except RowError:  # Llama's template takes one call a turn, and Mistral's only its own ids.
            joined = ToolReply(replies[0].name, "\n".join(reply.text for reply in replies))
            stop, rest = self._from_stop([joined], arguments)
        # After the stop token, no tokenizer puts a space before the text.
        stop_ids = self._protected.encode(stop, max_tokens)
        ids = self._protected.encode(stop + rest, max_tokens + len(stop_ids))
        assert starts_with(ids, stop_ids)
        return ids[len(stop_ids) - (not has_stop_token) :][: max_tokens + 1]

    def _from_stop(
        self, replies: Sequence[ToolReply], arguments: dict[str, Any]
    ) -> tuple[str, str]:
        """The token that stops the calling turn, and the text after it."""
        text = self._render(replies, arguments).rpartition(_MARK)[2]
        stop = self._template.find_stop(text)
        if stop is None:
            raise RowError("the chat template does not end a turn that calls a tool.")
        return stop.group(), text[stop.end() :]

    def _render(self, replies: Sequence[ToolReply], arguments: dict[str, Any]) -> str:
        calls = []
        results: list[Message] = []
        for number, (name, text, call_id) in enumerate(replies):
            call_id = call_id or f"call{number:05}"
            function = {"name": name, "arguments": {"key": _MARK}}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "name": name, "content": text, "tool_call_id": call_id})
        turn: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        if not self._writes_calls:
            turn = {"role": "assistant", "content": _MARK}
        messages = self._protected.protect([PROBE_QUESTION, turn, *results])
        return self._template.render(messages, self._tools, arguments, generation_prompt=True)
