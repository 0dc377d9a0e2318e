"""The one rule for chats: a turn is what the model would generate, in the context it would have.

The context is the template's rendering of the earlier messages with the generation prompt, which is
what a server gives the model. The reply is what completes it, through the token that stops
generation. The rendering of the whole chat cannot stand in for these, because templates rewrite
earlier turns: they strip reasoning, move the system prompt, or change the end token.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix

from nemo_like.data.chat.examples import Chat
from nemo_like.data.chat.messages import Message
from nemo_like.data.chat.missing_text import leaves_out, leaves_out_calls, with_traceable_calls
from nemo_like.data.chat.reasoning import MENTION_MARK, ReasoningTags
from nemo_like.data.chat.template import PROBE_QUESTION, TEMPLATE_CURE, ChatTemplate
from nemo_like.data.readers.rows import RowError

_ANCHOR = "AnchorAfterTheMessage"  # Added to a message, to find its end in a rendering.
_SHORT_CHAT = 24  # Messages. Up to here, rendering every context whole is the quicker way.
_BLOCK = 32  # The fewest turns of a long chat that are derived and then checked together.
_TURN_NOT_FOUND = (
    "the assistant's turn cannot be told from the others in what the chat template makes of "
    f"these messages. {TEMPLATE_CURE}"
)


@dataclass(frozen=True)
class Turn:
    index: int  # Of its message.
    context: str
    reply: str  # Up to the stop token.
    stop: str
    rest: str  # What the template writes after the stop token, such as a new line.


class ChatRenderer:
    """Renders one chat with one template, and cuts it into turns.

    A prefill is an assistant message that ends the prompt, and that the reply continues. The two
    become one message, of which only the reply's part is trained.
    """

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._tools = chat.tools
        self._arguments = chat.template_args
        self.messages = chat.messages
        self.trained = chat.trained
        self._prefill: Message | None = None
        if _continues_prefill(chat):
            start = chat.prompt_length - 1
            self._prefill, completion = chat.messages[start : start + 2]
            joined = self._prefill | completion
            joined["content"] = self._prefill["content"] + completion["content"]
            self.messages = [*chat.messages[:start], joined, *chat.messages[start + 2 :]]
            self.trained = [index - 1 for index in chat.trained]

    def render(self, messages: list[Message], *, generation_prompt: bool = False) -> str:
        return self._template.render(
            messages, self._tools, self._arguments, generation_prompt=generation_prompt
        )

    def prompt(self, messages: list[Message]) -> str:
        """The context in which the model goes on from `messages`. It continues its own message."""
        *history, last = messages
        if last["role"] != "assistant":
            return self.render(messages, generation_prompt=True)
        if "tool_calls" in last:
            raise RowError("the prompt ends in a tool call. Add the tool's result after it.")
        tags = self._template.reasoning_tags
        content = last["content"]
        if tags and content.lstrip().startswith(tags.opening) and tags.closing not in content:
            # The template would take unfinished reasoning for an answer, and add tags of its own.
            context = self.render(history, generation_prompt=True)
            return context + tags.continued(context, content.lstrip().removeprefix(tags.opening))
        open_ended = last | {"content": f"{content}{_ANCHOR} "}
        text = self.render([*history, open_ended])
        if tags and tags.split(last).text not in text:
            context = self.render(history, generation_prompt=True)
            text = context + self._reply(history, open_ended, context)
        text, anchor, rest = text.rpartition(_ANCHOR)
        if not anchor:
            raise RowError(_TURN_NOT_FOUND)
        if not rest.startswith(" "):  # The template trims its messages, so a server would too.
            text = text.rstrip()
        return text

    def turns(self) -> Iterator[Turn]:
        """The trained turns, less any greeting for which the template has no context."""
        done = 0
        if self._prefill is not None:
            yield self._prefilled_turn(self._prefill)
            done = 1
        while done < len(self.trained):
            index = self.trained[done]
            if index > _SHORT_CHAT:
                block = self.trained[done : done + max(_BLOCK, done // 4)]
                yield from self._late_turns(block)
                done += len(block)
                continue
            done += 1
            try:
                yield self._turn(index, self.messages[:index])
            except RowError:
                asked = any(message["role"] == "user" for message in self.messages[:index])
                if asked or index == self.trained[-1]:
                    raise

    def is_prefilled(self, turn: Turn) -> bool:
        return self._prefill is not None and turn.index == self.trained[0]

    def require_calls(self, message: Message) -> None:
        """Refuse a message whose tool calls the template does not write out in full."""
        traceable = with_traceable_calls(message)
        text = self.render([PROBE_QUESTION, traceable]).rpartition(PROBE_QUESTION["content"])[2]
        if leaves_out_calls(traceable, text):
            raise RowError(
                "the chat template leaves out `tool_calls`, or a part of them. Give each call a "
                "message of its own, write the calls into `content`, or set data.template."
            )

    def _turn(self, index: int, history: list[Message], message: Message | None = None) -> Turn:
        message = message or self.messages[index]
        context = self.render(history, generation_prompt=True)
        tags = self._template.reasoning_tags
        disguised = tags.hide_mentions(message) if tags else message
        text = self._reply(history, disguised, context).replace(MENTION_MARK, "")
        if stop := self._template.find_stop(text):
            reply = text[: stop.start()]
            rest = text[stop.end() :]
            if _stops_too_soon(message, reply, rest, text):
                raise RowError(_TURN_NOT_FOUND)
            return Turn(index, context, reply, stop.group(), rest)
        stop_tokens = self._template.stop_tokens
        if not stop_tokens.written_by_next:
            raise RowError(
                f"the chat template does not end one of the assistant's turns. {TEMPLATE_CURE}"
            )
        is_last = index + 1 >= len(self.messages)
        result_follows = not is_last and self.messages[index + 1]["role"] == "tool"
        if "tool_calls" in message or result_follows:
            return Turn(index, context, text, stop_tokens.call, "")
        return Turn(index, context, text, stop_tokens.reply, "")

    def _prefilled_turn(self, prefill: Message) -> Turn:
        index = self.trained[0]
        history = self.messages[:index]
        joined = self.messages[index]
        content = prefill["content"] + _ANCHOR + joined["content"].removeprefix(prefill["content"])
        turn = self._turn(index, history, joined | {"content": content})
        _, anchor, reply = turn.reply.partition(_ANCHOR)
        if not anchor:
            raise RowError(_TURN_NOT_FOUND)
        return replace(turn, context=self.prompt([*history, prefill]), reply=reply)

    def _reply(self, history: list[Message], message: Message, context: str) -> str:
        """What the model writes after `context`, with its reasoning wherever it may reason."""
        tags = self._template.reasoning_tags
        if tags is None:
            return self._rendered_reply(history, message, context)[0]
        if not tags.is_closed(context):
            return self._reasoned_reply(history, message, context, tags)
        answer = tags.split(message).answer
        if not message["content"].lstrip().startswith(tags.opening):  # It only mentions a tag.
            as_written = answer | {"content": message["content"]}
            text, follows = self._rendered_reply(history, as_written, context)
            if follows:
                return text
        return tags.after_empty_block(self._rendered_reply(history, answer, context)[0])

    def _reasoned_reply(
        self, history: list[Message], message: Message, context: str, tags: ReasoningTags
    ) -> str:
        reasoning = tags.split(message)
        if not reasoning.text and tags.closing not in message["content"]:
            text, follows = self._rendered_reply(history, message, context)
            if follows or not tags.is_open(context):
                return text
            # The generation prompt has opened the reasoning, so the model has to close it.
            if tags.after_empty_block(text) != text:
                return text[text.index(tags.closing) :]
            return reasoning.block + text

        # Some templates read reasoning only from its own key, and would write the tags twice.
        most_tags = message["content"].count(tags.closing) + ("reasoning_content" in message)
        for form in (message, reasoning.answer | {"reasoning_content": reasoning.text}):
            text, follows = self._rendered_reply(history, form, context)
            shown = reasoning.text in text.rpartition(tags.closing)[0]
            if follows and shown and 0 < text.count(tags.closing) <= most_tags:
                return text
        answer = self._rendered_reply(history, reasoning.answer, context)[0]
        if follows and reasoning.text and text.count(reasoning.text) > answer.count(reasoning.text):
            return text  # The template has tags of another kind for it.
        # DeepSeek strips the reasoning even from the last turn, though its model writes it.
        return tags.continued(context, reasoning.block) + tags.after_empty_block(answer)

    def _rendered_reply(
        self, history: list[Message], message: Message, context: str
    ) -> tuple[str, bool]:
        """The text of `message` as the last turn, and whether it directly follows `context`."""
        text = self.render([*history, message])
        if reply := self._past_header(text, context):
            return reply
        if not history:
            raise RowError(_TURN_NOT_FOUND)
        # The reply has made the template rewrite the history, so compare only what follows that.
        anchored = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _ANCHOR}]
        text = _past_anchor(self.render([*anchored, message]))
        header = _past_anchor(self.render(anchored, generation_prompt=True))
        if reply := self._past_header(text, header):
            return reply
        # The generation prompt is not how the template opens a finished turn.
        any_reply = {"role": "assistant", "content": PROBE_QUESTION["content"]}
        header = _past_anchor(self.render([*anchored, any_reply]))
        header, separator, _ = header.partition(any_reply["content"])
        if separator and text.startswith(header):
            return text[len(header) :], False
        # DeepSeek-V3 runs a later call on from the result before it, where no server would stop.
        context = self.render([PROBE_QUESTION], generation_prompt=True)
        if reply := self._past_header(self.render([PROBE_QUESTION, message]), context):
            return reply[0], False
        raise RowError(_TURN_NOT_FOUND)

    def _past_header(self, text: str, context: str) -> tuple[str, bool] | None:
        if text.startswith(context):
            return text[len(context) :], True
        tags = self._template.reasoning_tags
        if tags and text.startswith(header := tags.before_tags(context)):
            return text[len(header) :], False
        return None

    def _late_turns(self, indices: list[int]) -> Iterator[Turn]:
        """Turns far into a chat, where rendering each context whole would take quadratic time.

        Each context is derived from the one before, so a mistake would be carried to the last
        turn. That one is rendered whole too, and if it differs, so are all the others.
        """
        first, *later = indices
        turns = [self._turn(first, self.messages[:first])]
        yield turns[0]
        with suppress(RowError):
            for index in later:
                turns.append(self._turn_after(turns[-1], index))
        if later and turns[-1] == self._turn(later[-1], self.messages[: later[-1]]):
            yield from turns[1:]
        else:
            for index in later:
                yield self._turn(index, self.messages[:index])

    def _turn_after(self, previous: Turn, index: int) -> Turn:
        """The turn at `index`, without rendering the whole chat up to it.

        A copy of the chat without its middle shows how the context changes from the previous turn
        to this one. The same change is then made to the previous turn's real context.
        """
        messages = self.messages
        opening = 0  # The messages before the first reply always stay.
        while messages[opening]["role"] != "assistant":
            opening += 1
        start = previous.index - 1
        if any(message["role"] == "user" for message in messages[previous.index : index]):
            # A new question can make the template rewrite all that followed the one before.
            while start > opening and messages[start]["role"] != "user":
                start -= 1
        while start > opening and messages[start]["role"] != "assistant":
            start -= 1
        short = messages[:opening] + messages[max(start, opening) : previous.index]
        before = self.render(short, generation_prompt=True)
        turn = self._turn(index, short + messages[previous.index : index])
        shared = len(before)
        if not turn.context.startswith(before):
            shared = len(commonprefix([before, turn.context]))  # noqa: RUF071 (not paths)
        if not previous.context.endswith(before[shared:]):
            raise RowError(_TURN_NOT_FOUND)
        kept = previous.context.removesuffix(before[shared:])
        return replace(turn, context=kept + turn.context[shared:])


def _continues_prefill(chat: Chat) -> bool:
    """Whether the prompt starts the assistant's message, and the reply finishes it."""
    if not chat.prompt_length or chat.trained[:1] != [chat.prompt_length]:
        return False
    last = chat.messages[chat.prompt_length - 1]
    return last["role"] == "assistant" and "tool_calls" not in last and last.get("weight", 1) != 0


def _stops_too_soon(message: Message, reply: str, rest: str, whole: str) -> bool:
    """Whether the rendering has a stop token before a part of the message, which is in `rest`."""
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    for name in names:
        if reply.count(name) < names.count(name) <= whole.count(name):
            return True
    return leaves_out(reply, message["content"]) and not leaves_out(rest, message["content"])


def _past_anchor(text: str) -> str:
    _, anchor, rest = text.rpartition(_ANCHOR)
    if not anchor:
        raise RowError(_TURN_NOT_FOUND)
    return rest
