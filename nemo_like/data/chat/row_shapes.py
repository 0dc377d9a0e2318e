"""Recognising a row's shape, and reducing the row to a chat, plain text or token ids.

A shape is a set of columns that data sets use together, such as `question` and `answer`.
One file may mix shapes, so each row is recognised by itself. docs/data.md has the table of them.
"""

import re
import reprlib
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from nemo_like.data.chat.columns import RowColumns
from nemo_like.data.chat.examples import Chat, Example, PlainText, TokenIds, content_text
from nemo_like.data.chat.messages import (
    MEDIA,
    TEXT_ONLY,
    Message,
    as_messages,
    as_text,
    as_turns,
    is_text,
    is_trained,
)
from nemo_like.data.chat.preferences import (
    PreferencePair,
    is_rejected,
    read_pair,
    split_shared_start,
)
from nemo_like.data.chat.rendered_tools import without_tags, without_tool_list
from nemo_like.data.chat.tools import as_tools
from nemo_like.data.readers.rows import (
    SHAPE_COLUMNS,
    Note,
    RowError,
    as_flag,
    is_list_of_objects,
    parse_cell,
)
from nemo_like.sample import IGNORE


@dataclass(frozen=True)
class _ChatParts:
    """A chat as the row has it, before its system message and its tools are added."""

    context: list[Message]  # These come first, and are never trained.
    trainable: list[Message]  # The assistant turns among these are trained.
    held_back: int  # How many messages at the end are the reply, which a prompt leaves out.
    tools: Any = None  # If they are not in a column of their own.


_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("instruction", "question", "input", "query")
_MEDIA_TAG = re.compile(r"<\|?(image|video|audio)(?:[ _]?\d+|_pad)?\|?>")


def recognise(columns: RowColumns, note: Note, *, prompts: bool, template: str) -> Example | None:
    """The row's example, or None if it has nothing to train on.

    `prompts` says that the example will become a prompt, and `template` is the chat template's
    source. Here and below, `lead` is the name of the column that decides the shape.
    """
    lead = columns.shape_column()
    pair = None
    # A prompt needs no reply, and the user who names the reply's column has chosen one.
    needs_no_pair = prompts or columns.is_named("completion", "answer")
    if lead is None or not (needs_no_pair or lead in ("text", "input_ids")):
        pair = read_pair(columns)
    example = read_example(lead, pair, columns, note, prompts=prompts, template=template)
    is_question = lead in ("instruction", "question", "input")
    if _has_reply(example) and is_rejected(columns, prompts, is_question):
        if not prompts:
            note("dropped, because they are the rejected replies of preference data")
            return None
        if example.columns.get("answer") is None:
            note("kept without their reply as `answer`, because preference data rejects it")
            return _without_reply(example)
    if not prompts and _has_only_untrained_replies(example):
        note("dropped, because each of their replies is marked as not to be trained")
        return None
    if pair and not prompts:
        if not _has_reply(example):
            raise RowError("the row is preference data with no chosen reply. Give it `chosen`.")
        note("kept with only their chosen reply, because they are preference data")
    return example


def read_example(
    lead: str | None,
    pair: PreferencePair | None,
    columns: RowColumns,
    note: Note,
    *,
    prompts: bool,
    template: str,
) -> Example:
    """The row in the shape that `lead` decides. Of a pair, it has the chosen reply."""
    shape = _shape(lead, pair, columns)
    example: Example
    if isinstance(shape, _ChatParts):
        example = _chat(shape, columns, prompts, template, note)
    else:
        example = shape
    _refuse_media(example, columns)
    return example


def _shape(
    lead: str | None, pair: PreferencePair | None, columns: RowColumns
) -> _ChatParts | PlainText | TokenIds:
    chosen = pair.chosen if pair else None
    value = columns.take(lead) if lead else None
    if pair and isinstance(chosen, list) and _is_whole_chat(chosen, lead, value):
        return _chosen_chat(pair, lead, value)
    if lead is None:
        if pair and isinstance(chosen, str) and isinstance(pair.rejected, str):
            return _implicit_text(chosen, pair.rejected, columns)
        raise columns.unknown_shape()
    if lead == "input_ids":
        return _token_ids(value, columns)
    if lead == "text":
        return PlainText(None, as_text(value, lead), columns.for_rewards())
    if lead == "prompt":
        return _prompt_and_completion(value, chosen, columns)
    if lead == "input" and isinstance(value, dict) and "messages" in value:  # OpenAI's pairs.
        parts = _conversation(as_messages(value["messages"], "input.messages"), chosen)
        return replace(parts, tools=value.get("tools"))
    if lead in _QUESTION_COLUMNS:
        return _question_and_answer(lead, value, chosen, columns)
    return _conversation(as_messages(value, lead), chosen)


def _implicit_text(chosen: str, rejected: str, columns: RowColumns) -> PlainText:
    """Beside a column for the prompt, a start that the replies share is only a coincidence."""
    if name := columns.first_present((*SHAPE_COLUMNS, "context")):
        raise RowError(
            f"the row has no prompt: its `{name}` is blank, or is not read as a pair's prompt. "
            f"Fill it in, or set data.columns.question={name}. If both replies begin with the "
            "prompt, remove that column."
        )
    prompt, completion = split_shared_start(chosen, rejected)
    return PlainText(prompt, completion, columns.for_rewards(), is_implicit=True)


def _conversation(messages: list[Message], chosen: Any) -> _ChatParts:
    has_reply = messages[-1]["role"] == "assistant"
    if chosen is not None:
        replies = as_turns(chosen, "chosen", "assistant")
        if not has_reply:
            return _ChatParts(messages, replies, held_back=len(replies))
        if messages[-1] != replies[-1]:  # The row's own reply may be the rejected one.
            return _ChatParts(messages[:-1], replies, held_back=len(replies))
    return _ChatParts([], messages, held_back=int(has_reply))


def _is_whole_chat(chosen: list[Any], lead: str | None, value: Any) -> bool:
    """Whether `chosen` begins with its own prompt, and the row has no other copy of it."""
    messages = as_messages(chosen, "chosen")
    if lead in _CHAT_COLUMNS and as_messages(value, lead) == messages:
        return False
    return messages[0]["role"] in ("system", "developer", "user")


def _chosen_chat(pair: PreferencePair, lead: str | None, value: Any) -> _ChatParts:
    """The turns that both chats of a pair begin with are the prompt."""
    chosen = as_messages(pair.chosen, "chosen")
    length = len(chosen) - 1
    rejected = []
    if isinstance(pair.rejected, list):
        rejected = as_messages(pair.rejected, "rejected")
        while chosen[:length] != rejected[:length]:
            length -= 1
    context = chosen[:length]
    # The prompt's column may have a system message that the pair lacks.
    if lead and isinstance(value, list):
        opening, *later = as_messages(value, lead)
        if opening["role"] in ("system", "developer") and chosen[0]["role"] == "user":
            context = [opening, *context]
        # In ms-swift's rows that column is the pair's other chat, which may part from this one.
        is_other_side = not rejected and bool(later) and later[-1]["role"] == "assistant"
        if not is_other_side and any(message not in chosen + rejected for message in later[:-1]):
            raise RowError(
                f"`{lead}` has earlier turns that the pair's own chats lack. Give those chats all "
                "the turns, or only their replies."
            )
    return _ChatParts(context, chosen[length:], held_back=1)


def _prompt_and_completion(prompt: Any, chosen: Any, columns: RowColumns) -> _ChatParts | PlainText:
    columns.take("completion")  # Rewards get it as `answer`, and not under its own name.
    completion = chosen
    if chosen is None:
        completion = columns.read("completion", "response")
    # Even an empty history makes a chat, or a file's first turns would differ from its others.
    has_history = isinstance(parse_cell(columns.peek("history")), list)
    if not (has_history or isinstance(prompt, list) or isinstance(completion, list | dict)):
        if completion is not None:
            completion = as_text(completion, "completion")
        return PlainText(as_text(prompt, "prompt"), completion, columns.for_rewards())
    history = []
    if has_history:
        history = _history(columns.read("history"))
    replies = []
    if completion is not None:
        replies = as_turns(completion, "completion", "assistant")
    # An assistant message that ends a `prompt` is a prefill. It stays, for the model to continue.
    asked = as_turns(prompt, "prompt", "user")
    return _exchange(history, asked, replies, is_pair=chosen is not None)


def _question_and_answer(lead: str, question: Any, chosen: Any, columns: RowColumns) -> _ChatParts:
    context = columns.read("context", "input") if lead == "instruction" else columns.read("context")
    if context is not None and as_text(context, "context").strip():
        parts = [as_text(question, lead), as_text(context, "context")]
        question = "\n\n".join(filter(None, parts))
    if not str(question).strip():
        raise RowError(f"the row asks nothing: its `{lead}` is blank. Fill it in.")
    history = _history(columns.read("history"))
    asked = as_turns(question, lead, "user")
    if chosen is not None:
        return _exchange(history, asked, as_turns(chosen, "chosen", "assistant"), is_pair=True)
    if lead == "question":
        answer = columns.read("answer", "output", "response")
    else:  # Beside an instruction, `answer` is often a short form of `output`, meant for a reward.
        answer = columns.read("output", "response", "answer")
    if is_text(answer):
        return _exchange(history, asked, as_turns(answer, "answer", "assistant"), is_pair=False)
    # An answer of another type, such as a list of accepted ones, is only for a reward.
    return _ChatParts(history + asked, [], held_back=int(asked[-1]["role"] == "assistant"))


def _exchange(
    history: list[Message], asked: list[Message], replies: list[Message], *, is_pair: bool
) -> _ChatParts:
    """The replies in `history` are trained, as they are in the same chat given as `messages`."""
    if history and replies and not is_pair:
        return _ChatParts([], history + asked + replies, held_back=len(replies))
    return _ChatParts(history + asked, replies, held_back=len(replies))


def _history(value: Any) -> list[Message]:
    """A history is a list of messages, or of [question, answer] pairs."""
    items = parse_cell(value) or []
    if items and is_list_of_objects(items):
        return as_messages(items, "history")
    if not (isinstance(items, list) and all(map(_is_list_of_two, items))):
        raise RowError(f"`history` is {reprlib.repr(value)}. Make it [[question, answer], ...].")
    messages = []
    for question, answer in items:
        messages.append({"role": "user", "content": as_text(question, "history")})
        messages.append({"role": "assistant", "content": as_text(answer, "history")})
    return messages


def _is_list_of_two(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2


def _chat(parts: _ChatParts, columns: RowColumns, prompts: bool, template: str, note: Note) -> Chat:
    tools = as_tools(columns.read("tools", "functions") or parts.tools)
    messages = parts.context + parts.trainable
    if messages[0]["role"] != "system" and (system := columns.read("system", "system_prompt")):
        messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    messages, tools = without_tool_list(messages, tools, template, note)

    def untagged_but_last(count: int) -> list[Message]:
        """All but the last `count` messages, with their tagged calls and results parsed."""
        return without_tags(messages[: max(len(messages) - count, 0)], bool(tools), template)

    # One message can hold several results, so the parts are measured once they are untagged.
    first_trainable = len(untagged_but_last(len(parts.trainable)))
    prompt = untagged_but_last(parts.held_back)
    if prompts:  # A reward gets the reply as text, with any calls that are written in it.
        messages = prompt + messages[len(messages) - parts.held_back :]
    else:
        messages = untagged_but_last(0)
    trainable = range(first_trainable, len(messages))
    trained = [index for index in trainable if is_trained(messages[index])]
    arguments = parse_cell(columns.read("chat_template_kwargs")) or {}
    if not isinstance(arguments, dict):
        raise RowError(f"`chat_template_kwargs` is {reprlib.repr(arguments)}. Make it an object.")
    if not messages:
        raise RowError("the row has only a system message. Add a user message.")
    return Chat(messages, trained, len(prompt), tools or None, arguments, columns.for_rewards())


def _has_only_untrained_replies(example: Example) -> bool:
    if not isinstance(example, Chat) or example.trained:
        return False
    replies = [message for message in example.messages if message["role"] == "assistant"]
    return bool(replies) and not any(map(is_trained, replies))


def _has_reply(example: Example) -> bool:
    if isinstance(example, Chat):
        return bool(example.trained)
    return isinstance(example, PlainText) and None not in (example.prompt, example.completion)


def _without_reply(example: Example) -> Example:
    if isinstance(example, Chat):
        return replace(example, messages=example.messages[: example.prompt_length], trained=[])
    assert isinstance(example, PlainText)
    return replace(example, completion=None)


def _refuse_media(example: Example, columns: RowColumns) -> None:
    """A row that comes with an image makes no sense without it."""
    for name, value in columns.spare().items():
        kind = name
        if name.startswith(("img", "picture", "photo")):
            kind = "image"
        if not kind.startswith((*MEDIA, "pixel_values")):
            continue
        if parse_cell(value) in ([], [None], [""]) or as_flag(value) is not None:
            continue
        # Beside a document, and under a name such as `image_url`, it is often only a reference.
        is_document = isinstance(example, PlainText) and example.prompt is None
        is_left_out = is_document or columns.is_named("messages", "prompt", "question")
        is_needed = name in (*MEDIA, "pixel_values") and not is_left_out
        tagged_kinds = tuple(_MEDIA_TAG.findall(content_text(example)))
        if is_needed or kind.startswith(tagged_kinds):
            raise RowError(
                f"the row has `{name}`, which is not text. {TEXT_ONLY}, so remove such rows. If "
                "the text does not need it, name the columns to train on in data.columns."
            )


def require_integers(value: Any, key: str) -> None:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a flat list of integers.")


def _token_ids(ids: Any, columns: RowColumns) -> TokenIds:
    ids = parse_cell(ids)
    labels = parse_cell(columns.take("labels"))
    mask = parse_cell(columns.take("attention_mask"))
    for key, value in {"input_ids": ids, "labels": labels, "attention_mask": mask}.items():
        if value is None:
            continue
        require_integers(value, key)
        if len(value) != len(ids):
            raise RowError(
                f"`{key}` has {len(value)} entries and `input_ids` has {len(ids)}. Give one for "
                f"each token; labels are unshifted, with {IGNORE} where nothing is trained."
            )
    if mask is not None:  # Samples are stored without padding.
        ids = list(compress(ids, mask))
        if labels is not None:
            labels = list(compress(labels, mask))
    if not ids:
        raise RowError("`input_ids` holds no token. Remove the row.")
    return TokenIds(ids, labels, columns.for_rewards())
