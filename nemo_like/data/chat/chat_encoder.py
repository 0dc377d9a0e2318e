"""From a chat to its samples or its prompt.

`turns.py` gives each reply with the context that a server would give it. Here the turns are joined
into as few samples as keeps that true, and the user is told of any text that the template left out.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np
from tokenizers import Tokenizer

from nemo_like.data.chat.examples import Chat
from nemo_like.data.chat.messages import Message, unused_keys
from nemo_like.data.chat.missing_text import answer_of, context_leaves_out, leaves_out
from nemo_like.data.chat.template import ChatTemplate
from nemo_like.data.chat.tokens import NO_TOKENS, ChatTokenCache, ChatTokenizer, starts_with
from nemo_like.data.chat.turns import ChatRenderer, Turn
from nemo_like.data.readers.rows import Note, RowError
from nemo_like.sample import IGNORE, Sample, Tokens

EMPTY_REPLY = "kept with an empty reply, which teaches the model to stop at once"
_LEFT_OUT = "kept without text that the chat template leaves out"
_NO_REASONING = (
    "kept without their reasoning, which the chat template leaves out or turns off; "
    "see data.template and data.template_args"
)
_GREETING = "kept without training a reply that comes before any question"
_EMPTY = Sample(NO_TOKENS, NO_TOKENS)


class ChatEncoder:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, split_turns: bool) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._split_turns = split_turns
        self._chat_tokenizer = ChatTokenizer(tokenizer, template.delimiters)

    def prompt(self, chat: Chat, note: Note, max_tokens: int) -> Tokens:
        chat = self._protected(replace(chat, trained=[]))
        renderer = ChatRenderer(self._template, chat)
        asked = chat.messages[: chat.prompt_length]
        text = renderer.prompt(asked)
        ids = self._chat_tokenizer.encode(text, max_tokens)
        if len(ids) <= max_tokens:
            _check_messages(renderer, asked, note)
            if context_leaves_out(text, asked, chat.tools):
                note(_LEFT_OUT)
        return ids

    def samples(self, chat: Chat, note: Note, max_tokens: int) -> Iterator[Sample]:
        """Turns share a sample as long as the tokens of one begin the context of the next.

        A longer sample is cut to `max_tokens + 1`.
        """
        chat = self._protected(chat)
        renderer = ChatRenderer(self._template, chat)
        messages = renderer.messages
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        tokens = ChatTokenCache(self._chat_tokenizer, max_tokens)
        sample = _EMPTY
        last: Turn | None = None
        last_that_fits: Turn | None = None
        skipped_turns = 0
        for turn in renderer.turns():
            context = tokens.of_context(turn.context)
            shares_sample = False
            if last is None:
                if turn.index != renderer.trained[0]:
                    note(_GREETING)
            elif not self._split_turns and starts_with(context, sample.input_ids):
                shares_sample = True
            else:
                yield _extended(sample, tokens.following(last.stop, last.rest), max_tokens)
                sample = _EMPTY
            sample = _extended(sample, context[len(sample) :], max_tokens)
            last = turn
            if len(context) <= max_tokens:
                sample = _extended(sample, self._targets(tokens, turn), max_tokens, trained=True)
                _check_reply(renderer, turn, note)
                last_that_fits = turn
            elif turn.index - 1 in questions or turn.index > max(questions, default=0):
                # Only a new question can shorten a context, by stripping the reasoning before it.
                # That has just happened or never will, so no later turn fits either.
                if not shares_sample:
                    skipped_turns = len(renderer.trained) - renderer.trained.index(turn.index) - 1
                break
        assert last is not None
        if last_that_fits is not None:
            _check_context(renderer, last_that_fits, chat, note)
        if any(not messages[index]["content"].strip() for index in questions):
            note("kept with an empty user message")
        if len(sample) <= max_tokens:
            rest = self._rest(renderer, last)
            sample = _extended(sample, tokens.following(last.stop, rest), max_tokens)
        # The overlong sample stands in for each skipped turn's, so that the notes count them all.
        yield from repeat(sample, 1 + skipped_turns)

    def _protected(self, chat: Chat) -> Chat:
        given = [chat.messages, chat.tools, chat.template_args]
        messages, tools, arguments = self._chat_tokenizer.protect(given)
        return replace(chat, messages=messages, tools=tools, template_args=arguments)

    def _targets(self, tokens: ChatTokenCache, turn: Turn) -> Tokens:
        ids = tokens.following(turn.context, turn.reply + turn.stop)
        stop = self._tokenizer.token_to_id(turn.stop)
        assert stop is not None
        if ids[-1:].tolist() != [stop]:  # Some tokenizers find it in a text only after a space.
            ids = np.append(tokens.following(turn.context, turn.reply), np.int32(stop))
        return ids

    def _rest(self, renderer: ChatRenderer, turn: Turn) -> str:
        """What follows the last trained turn in the whole chat. None of it is a target."""
        if self._split_turns or turn.index == len(renderer.messages) - 1:
            return turn.rest
        try:
            whole = renderer.render(renderer.messages)
        except RowError:
            return turn.rest
        so_far = turn.context + turn.reply + turn.stop
        return whole[len(so_far) :] if whole.startswith(so_far) else turn.rest


def _check_reply(renderer: ChatRenderer, turn: Turn, note: Note) -> None:
    message = renderer.messages[turn.index]
    if "tool_calls" not in message and not message["content"].strip():
        note(EMPTY_REPLY)
    written = turn.reply
    if renderer.is_prefilled(turn):
        written = turn.context + turn.reply
    if leaves_out(written, answer_of(message)):
        note(_LEFT_OUT)
    elif leaves_out(written, message["content"]):
        note(_NO_REASONING)
    if leaves_out(written, str(message.get("reasoning_content", ""))):
        note(_NO_REASONING)


def _check_context(renderer: ChatRenderer, turn: Turn, chat: Chat, note: Note) -> None:
    _check_messages(renderer, renderer.messages[: turn.index + 1], note)
    if context_leaves_out(turn.context, renderer.messages[: turn.index], chat.tools):
        note(_LEFT_OUT)


def _check_messages(renderer: ChatRenderer, messages: list[Message], note: Note) -> None:
    for message in messages:
        if "tool_calls" in message:
            renderer.require_calls(message)
    for key in unused_keys(messages, renderer.render):
        note(f"kept without `{key}`, a key of a message that is not used")


def _extended(sample: Sample, ids: Tokens, max_tokens: int, *, trained: bool = False) -> Sample:
    labels = ids if trained else np.full_like(ids, IGNORE)
    return Sample(
        np.concatenate([sample.input_ids, ids])[: max_tokens + 1],
        np.concatenate([sample.labels, labels])[: max_tokens + 1],
    )
