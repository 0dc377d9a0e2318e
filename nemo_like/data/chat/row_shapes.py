"""Recognising a row's shape, and reducing it to a chat, plain text or token ids."""

import re
import reprlib
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_like.data.chat.columns import RowColumns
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
from nemo_like.data.chat.preferences import Pair, is_rejected, read_pair, split_shared_start
from nemo_like.data.chat.rendered_tools import without_tags, without_tool_list
from nemo_like.data.chat.tools import as_tools
from nemo_like.data.readers.rows import Note, Row, RowError, as_flag, parse_cell
from nemo_like.sample import IGNORE


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    trained: list[int]  # The indices of the assistant messages to train on.
    prompt_length: int  # The messages before the reply that GRPO holds back.
    tools: list[dict[str, Any]] | None
    template_args: dict[str, Any]
    columns: Row = field(repr=False)  # For rewards. The repr says what is trained.


@dataclass(frozen=True)
class Text:
    prompt: str | None  # None for a document, which is trained whole.
    completion: str | None
    columns: Row = field(repr=False)


@dataclass(frozen=True)
class Tokenised:
    input_ids: list[int]
    labels: list[int] | None
    columns: Row = field(repr=False)


Example = Chat | Text | Tokenised


@dataclass(frozen=True)
class _Turns:
    """A chat as the row has it, before its system message and its tools are added."""

    given: list[Message]  # Context, which is never trained.
    taught: list[Message]  # Its assistant turns are trained.
    held_back: int  # How many messages at the end are the reply, and not part of GRPO's prompt.
    tools: Any = None  # If they are not in a column of their own.


_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "input", "query")
_MEDIA_TAG = re.compile(r"<\|?(image|video|audio)(?:[ _]?\d+|_pad)?\|?>")


def recognise(
    cells: RowColumns,
    note: Note = lambda remark: None,
    *,
    prompts: bool = False,
    template: str = "",
) -> Example | None:
    """None is a row with nothing to train on. `template` is the chat template's source."""
    for name in cells.absent:
        note(f"have no `{name}`")
    lead = cells.leading()
    pair = None
    # GRPO needs only a prompt, and the user who names the reply's column has chosen one.
    needs_no_pair = prompts or cells.is_named("completion", "answer")
    if lead is None or not (needs_no_pair or lead in ("text", "input_ids")):
        pair = read_pair(cells)
    shape = _shape(lead, pair, cells)
    example = _chat(shape, cells, prompts, template, note) if isinstance(shape, _Turns) else shape
    _refuse_media(example, cells)
    if _has_reply(example) and is_rejected(cells, prompts, lead in _QUESTIONS[:3]):
        if not prompts:
            note("dropped, because they are the rejected replies of preference data")
            return None
        if example.columns.get("answer") is None:
            note("kept without their reply as `answer`, because preference data rejects it")
            return _without_reply(example)
    if isinstance(example, Chat) and not (prompts or example.trained):
        replies = [message for message in example.messages if message["role"] == "assistant"]
        if replies and not any(map(is_trained, replies)):
            note("dropped, because each of their replies is marked as not to be trained")
            return None
    if pair and not prompts:
        if not _has_reply(example):
            raise RowError("the row is preference data with no chosen reply. Give it `chosen`.")
        note("kept with only their chosen reply, because they are preference data")
    return example


def _shape(lead: str | None, pair: Pair | None, cells: RowColumns) -> _Turns | Text | Tokenised:
    chosen = pair.chosen if pair else None
    value = cells.take(lead) if lead else None
    if pair and isinstance(chosen, list) and _is_whole_chat(chosen, lead, value):
        return _chosen_chat(pair, lead, value)
    if lead is None:
        if pair and isinstance(chosen, str) and isinstance(pair.rejected, str):
            return Text(*split_shared_start(chosen, pair.rejected), cells.others())
        raise cells.unknown_shape()
    if lead == "input_ids":
        return _tokenised(value, cells)
    if lead == "text":
        return Text(None, as_text(value, lead), cells.others())
    if lead == "prompt":
        return _prompt_and_completion(value, chosen, cells)
    if lead == "input" and isinstance(value, dict) and "messages" in value:  # OpenAI's pairs.
        turns = _conversation(as_messages(value["messages"], "input.messages"), chosen)
        return replace(turns, tools=value.get("tools"))
    if lead in _QUESTIONS:
        return _question_and_answer(lead, value, chosen, cells)
    return _conversation(as_messages(value, lead), chosen)


def _conversation(messages: list[Message], chosen: Any) -> _Turns:
    has_reply = messages[-1]["role"] == "assistant"
    if chosen is not None:
        replies = as_turns(chosen, "chosen", "assistant")
        if not has_reply:
            return _Turns(messages, replies, len(replies))
        if messages[-1] != replies[-1]:  # The row's own reply may be the rejected one.
            return _Turns(messages[:-1], replies, len(replies))
    return _Turns([], messages, int(has_reply))


def _is_whole_chat(chosen: list[Any], lead: str | None, value: Any) -> bool:
    """Whether `chosen` begins with its own prompt, and the row has no other copy of it."""
    messages = as_messages(chosen, "chosen")
    if lead in _CHATS and as_messages(value, lead) == messages:
        return False
    return messages[0]["role"] in ("system", "developer", "user")


def _chosen_chat(pair: Pair, lead: str | None, value: Any) -> _Turns:
    """The turns that both chats of a pair begin with are the prompt."""
    chosen = as_messages(pair.chosen, "chosen")
    length = len(chosen) - 1
    if isinstance(pair.rejected, list):
        rejected = as_messages(pair.rejected, "rejected")
        while chosen[:length] != rejected[:length]:
            length -= 1
    given = chosen[:length]
    if lead and isinstance(value, list) and chosen[0]["role"] == "user":
        opening = as_messages(value, lead)[0]
        if opening["role"] in ("system", "developer"):
            given = [opening, *given]
    return _Turns(given, chosen[length:], 1)


def _prompt_and_completion(prompt: Any, chosen: Any, cells: RowColumns) -> _Turns | Text:
    cells.take("completion")
    completion = cells.read("completion", "response") if chosen is None else chosen
    # Even an empty history makes a chat, or a file's first turns would differ from its others.
    has_history = isinstance(parse_cell(cells.peek("history")), list)
    history = _history(cells.read("history")) if has_history else []
    if not (has_history or isinstance(prompt, list) or isinstance(completion, list | dict)):
        reply = None if completion is None else as_text(completion, "completion")
        return Text(as_text(prompt, "prompt"), reply, cells.others())
    replies = [] if completion is None else as_turns(completion, "completion", "assistant")
    # An assistant message that ends a `prompt` is a prefill. It stays, for the model to continue.
    return _exchange(history, as_turns(prompt, "prompt", "user"), replies, chosen is not None)


def _question_and_answer(lead: str, question: Any, chosen: Any, cells: RowColumns) -> _Turns:
    context = cells.read("context", "input") if lead == "instruction" else cells.read("context")
    if context is not None and as_text(context, "context").strip():
        parts = [as_text(question, lead), as_text(context, "context")]
        question = "\n\n".join(filter(None, parts))
    if not str(question).strip():
        raise RowError(f"the row asks nothing: its `{lead}` is blank. Fill it in.")
    history, asked = _history(cells.read("history")), as_turns(question, lead, "user")
    if chosen is not None:
        return _exchange(history, asked, as_turns(chosen, "chosen", "assistant"), is_pair=True)
    replies = ("answer", "output", "response")
    # Beside an instruction, `answer` is often the short form of `output`, meant for a reward.
    answer = cells.read(*(replies if lead == "question" else (*replies[1:], "answer")))
    if is_text(answer):
        return _exchange(history, asked, as_turns(answer, "answer", "assistant"))
    # An answer of another type, such as a list of accepted ones, is only for a reward.
    return _Turns(history + asked, [], int(asked[-1]["role"] == "assistant"))


def _exchange(
    history: list[Message], asked: list[Message], replies: list[Message], is_pair: bool = False
) -> _Turns:
    """The replies in `history` are trained, as they are in the same chat given as `messages`."""
    if history and replies and not is_pair:
        return _Turns([], history + asked + replies, len(replies))
    return _Turns(history + asked, replies, len(replies))


def _history(value: Any) -> list[Message]:
    pairs = parse_cell(value) or []
    if pairs and isinstance(pairs, list) and all(isinstance(item, dict) for item in pairs):
        return as_messages(pairs, "history")
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise RowError(f"`history` is {reprlib.repr(value)}. Make it [[question, answer], ...].")
    return [
        {"role": role, "content": as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(turns: _Turns, cells: RowColumns, prompts: bool, template: str, note: Note) -> Chat:
    tools = as_tools(cells.read("tools", "functions") or turns.tools)
    messages = turns.given + turns.taught
    if messages[0]["role"] != "system" and (system := cells.read("system", "system_prompt")):
        messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    messages, tools = without_tool_list(messages, tools, template, note)

    def untagged(last: int) -> list[Message]:
        return without_tags(messages[: max(len(messages) - last, 0)], bool(tools), template)

    # One message can hold several results, so the parts are measured once they are untagged.
    first_taught, prompt_length = len(untagged(len(turns.taught))), len(untagged(turns.held_back))
    if prompts:  # A reward gets the reply as text, with any calls that are written in it.
        messages = untagged(turns.held_back) + messages[len(messages) - turns.held_back :]
    else:
        messages = untagged(0)
    trained = [index for index in range(first_taught, len(messages)) if is_trained(messages[index])]
    arguments = parse_cell(cells.read("chat_template_kwargs")) or {}
    if not isinstance(arguments, dict):
        raise RowError(f"`chat_template_kwargs` is {reprlib.repr(arguments)}. Make it an object.")
    if not messages:
        raise RowError("the row has only a system message. Add a user message.")
    return Chat(messages, trained, prompt_length, tools or None, arguments, cells.others())


def _has_reply(example: Example) -> bool:
    if isinstance(example, Chat):
        return bool(example.trained)
    return isinstance(example, Text) and None not in (example.prompt, example.completion)


def _without_reply(example: Example) -> Example:
    if isinstance(example, Chat):
        return replace(example, messages=example.messages[: example.prompt_length], trained=[])
    assert isinstance(example, Text)
    return replace(example, completion=None)


def _refuse_media(example: Example, cells: RowColumns) -> None:
    """A row that comes with an image makes no sense without it."""
    for name, value in cells.spare().items():
        kind = "image" if name.startswith(("img", "picture", "photo")) else name
        if not kind.startswith((*MEDIA, "pixel_values")):
            continue
        if parse_cell(value) in ([], [None], [""]) or as_flag(value) is not None:
            continue
        # Beside a document, and under a name such as `image_url`, it is often only a reference.
        is_document = isinstance(example, Text) and example.prompt is None
        is_left_out = is_document or cells.is_named("messages", "prompt", "question")
        needed = name in (*MEDIA, "pixel_values") and not is_left_out
        if needed or kind.startswith(tuple(_MEDIA_TAG.findall(repr(example)))):
            raise RowError(
                f"the row has `{name}`, which is not text. {TEXT_ONLY}, so remove such rows. If "
                "the text does not need it, name the columns to train on in data.columns."
            )


def _tokenised(ids: Any, cells: RowColumns) -> Tokenised:
    keys = ("input_ids", "labels", "attention_mask")
    ids, labels, mask = lists = [parse_cell(value) for value in (ids, *map(cells.take, keys[1:]))]
    for key, value in zip(keys, lists, strict=True):
        if value is None:
            continue
        if not isinstance(value, list) or not set(map(type, value)) <= {int}:
            raise RowError(f"`{key}` is {reprlib.repr(value)}. Make it a flat list of integers.")
        if len(value) != len(ids):
            raise RowError(
                f"`{key}` has {len(value)} entries and `input_ids` has {len(ids)}. Give one for "
                f"each token; labels are unshifted, with {IGNORE} where nothing is trained."
            )
    if mask is not None:  # Samples are stored without padding.
        ids = [token for token, real in zip(ids, mask, strict=True) if real]
        labels = labels and [label for label, real in zip(labels, mask, strict=True) if real]
    if not ids:
        raise RowError("`input_ids` holds no token. Remove the row.")
    return Tokenised(ids, labels, cells.others())
