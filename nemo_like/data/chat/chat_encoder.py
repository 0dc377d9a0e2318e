"""From a chat to its samples or its prompt, with an account of what the template leaves out."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np
from tokenizers import Tokenizer

from nemo_like.data.chat.messages import Message, unused_keys
from nemo_like.data.chat.missing_text import answer_of, context_lacks, lacks
from nemo_like.data.chat.row_shapes import Chat
from nemo_like.data.chat.template import ChatTemplate
from nemo_like.data.chat.tokens import NO_TOKENS, ChatTokenizer, ChatTokens, starts_with
from nemo_like.data.chat.turns import Conversation, Turn
from nemo_like.data.readers.rows import Note, RowError
from nemo_like.sample import IGNORE, Sample, Tokens

EMPTY_REPLY = "kept with an empty reply, which teaches the model to stop at once"
_LEFT_OUT = "kept without text that the chat template leaves out"
_NO_REASONING = (
    "kept without their reasoning, which the chat template leaves out or turns off; "
    "see data.template and data.template_args"
)
_GREETING = "kept without training a reply that comes before any question"


class ChatEncoder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, split_turns: bool) -> None:
        self._template, self._tokenizer, self._split_turns = template, tokenizer, split_turns
        self._chat_tokenizer = ChatTokenizer(tokenizer, template.delimiters)

    def prompt(self, chat: Chat, note: Note, room: int) -> Tokens:
        chat = self._protected(replace(chat, trained=[]))
        conversation, asked = (
            Conversation(self._template, chat),
            chat.messages[: chat.prompt_length],
        )
        text = conversation.prompt(asked)
        ids = self._chat_tokenizer.encode(text, room)
        if len(ids) <= room:
            _check_messages(conversation, asked, note)
            if context_lacks(text, asked, chat.tools):
                note(_LEFT_OUT)
        return ids

    def samples(self, chat: Chat, note: Note, room: int) -> Iterator[Sample]:
        """Turns share a sample as long as the tokens of one begin the context of the next.

        A sample of more than `room` tokens is cut one token later.
        """
        chat = self._protected(chat)
        conversation = Conversation(self._template, chat)
        messages, trained = conversation.messages, conversation.trained
        questions = [index for index, item in enumerate(messages) if item["role"] == "user"]
        tokens = ChatTokens(self._chat_tokenizer, room)
        sample, last, last_in_room = Sample(NO_TOKENS, NO_TOKENS), None, None
        unreached = 0
        for turn in conversation.turns():
            context = tokens.of_context(turn.context)
            shares = last is not None and not self._split_turns
            shares = shares and starts_with(context, sample.input_ids)
            if last is None and turn.index != trained[0]:
                note(_GREETING)
            if last is not None and not shares:
                yield _extended(sample, tokens.following(last.stop, last.rest), room)
                sample = Sample(NO_TOKENS, NO_TOKENS)
            sample, last = _extended(sample, context[len(sample) :], room), turn
            if len(context) <= room:
                sample = _extended(sample, self._targets(tokens, turn), room, trained=True)
                _check_reply(conversation, turn, note)
                last_in_room = turn
            # Only a new question can shorten a context, by stripping the reasoning before it.
            elif turn.index - 1 in questions or turn.index > max(questions, default=0):
                unreached = 0 if shares else len(trained) - trained.index(turn.index) - 1
                break
        assert last is not None
        if last_in_room is not None:
            _check_messages(conversation, messages[: last_in_room.index + 1], note)
            if context_lacks(last_in_room.context, messages[: last_in_room.index], chat.tools):
                note(_LEFT_OUT)
        if any(not messages[index]["content"].strip() for index in questions):
            note("kept with an empty user message")
        if len(sample) <= room:
            rest = self._rest(conversation, last)
            sample = _extended(sample, tokens.following(last.stop, rest), room)
        yield from repeat(sample, 1 + unreached)

    def _protected(self, chat: Chat) -> Chat:
        given = [chat.messages, chat.tools, chat.template_args]
        messages, tools, arguments = self._chat_tokenizer.protect(given)
        return replace(chat, messages=messages, tools=tools, template_args=arguments)

    def _targets(self, tokens: ChatTokens, turn: Turn) -> Tokens:
        ids = tokens.following(turn.context, turn.reply + turn.stop)
        stop = self._tokenizer.token_to_id(turn.stop)
        assert stop is not None
        if ids[-1:].tolist() != [stop]:  # Some tokenizers find it in a text only after a space.
            ids = np.append(tokens.following(turn.context, turn.reply), np.int32(stop))
        return ids

    def _rest(self, conversation: Conversation, turn: Turn) -> str:
        """What follows the last trained turn in the whole chat. None of it is a target."""
        if self._split_turns or turn.index == len(conversation.messages) - 1:
            return turn.rest
        try:
            whole = conversation.render(conversation.messages)
        except RowError:
            return turn.rest
        so_far = turn.context + turn.reply + turn.stop
        return whole[len(so_far) :] if whole.startswith(so_far) else turn.rest


def _check_reply(conversation: Conversation, turn: Turn, note: Note) -> None:
    message = conversation.messages[turn.index]
    if "tool_calls" not in message and not message["content"].strip():
        note(EMPTY_REPLY)
    written = turn.reply
    if conversation.is_prefilled(turn):
        written = turn.context + turn.reply
    if lacks(written, answer_of(message)):
        note(_LEFT_OUT)
    elif lacks(written, message["content"]):
        note(_NO_REASONING)
    if lacks(written, str(message.get("reasoning_content", ""))):
        note(_NO_REASONING)


def _check_messages(conversation: Conversation, messages: list[Message], note: Note) -> None:
    for message in messages:
        if "tool_calls" in message:
            conversation.require_calls(message)
    for key in unused_keys(messages, conversation.render):
        note(f"kept without `{key}`, a key of a message that is not used")


def _extended(sample: Sample, ids: Tokens, room: int, *, trained: bool = False) -> Sample:
    labels = ids if trained else np.full_like(ids, IGNORE)
    return Sample(
        np.concatenate([sample.input_ids, ids])[: room + 1],
        np.concatenate([sample.labels, labels])[: room + 1],
    )
