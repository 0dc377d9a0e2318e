"""A row of preference data as two samples that differ only in their replies.

Each side is read and tokenised as SFT's rows are. What this adds is that both must follow the very
same prompt, or their logprobs could not be compared.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_like.data.chat.chat_encoder import EMPTY_REPLY
from nemo_like.data.chat.columns import RowColumns
from nemo_like.data.chat.example_encoder import ExampleEncoder
from nemo_like.data.chat.examples import Chat, Example, PlainText, TokenIds, content_text
from nemo_like.data.chat.messages import Message, as_turns, is_text, is_trained
from nemo_like.data.chat.preferences import PreferencePair, read_pair
from nemo_like.data.chat.row_shapes import read_example, require_integers
from nemo_like.data.readers.rows import PAIR_ID_COLUMNS, Note, RowError, parse_cell
from nemo_like.sample import IGNORE, Pair, Sample

_SIDES = ("chosen", "rejected")
_SAME = "the chosen and the rejected reply are the same, so neither is preferred. Remove the row."
_NO_PROMPT = (
    "the pair has no prompt that both replies follow. Give it a `prompt`, or name that column with "
    "data.columns.question=NAME."
)


def recognise_pair(columns: RowColumns, note: Note, template: str) -> Sequence[Example]:
    """The chosen side and the rejected one. `template` is the chat template's source."""
    if not columns.spare().keys().isdisjoint(PAIR_ID_COLUMNS[1:]):
        return _token_sides(columns)
    pair = read_pair(columns)
    if pair is None or pair.rejected is None:
        raise _lacks("rejected", columns)
    lead = columns.shape_column()
    if lead in ("text", "input_ids"):  # These have no reply.
        lead = None
    if lead is None and pair.chosen is None:
        raise _lacks("chosen", columns)
    chosen, rejected = _in_one_form(pair)
    sides = []
    for side in (PreferencePair(chosen, rejected), PreferencePair(rejected, chosen)):
        sides.append(read_example(lead, side, columns, note, prompts=False, template=template))
    first, second = sides
    if isinstance(first, PlainText) and first.completion is None:
        raise _lacks("chosen", columns)
    if content_text(first) == content_text(second):
        raise RowError(_SAME)
    if isinstance(first, Chat) and isinstance(second, Chat):
        return _after_shared_messages([first, second], columns)
    if not (isinstance(first, PlainText) and isinstance(second, PlainText)):
        raise RowError("one reply is text and the other is messages. Give both in the same form.")
    if not (first.prompt and first.prompt.strip()):
        raise RowError(_NO_PROMPT)
    if first.is_implicit:
        note("have no prompt of their own, so it is the words that both replies begin with")
    return sides


def _lacks(side: str, columns: RowColumns) -> RowError:
    return RowError(
        f"the row has no {side} reply: its keys are {columns.describe_keys()}. A pair needs both "
        f"`chosen` and `rejected`. For another name, set data.columns.{side}=NAME."
    )


def _token_sides(columns: RowColumns) -> list[TokenIds]:
    spare = columns.spare()
    parts = []
    for name in PAIR_ID_COLUMNS:
        ids = parse_cell(spare.get(name))
        if ids is None or ids == []:
            raise RowError(
                f"`{name}` is missing or empty. Give tokens in each of "
                f"{', '.join(PAIR_ID_COLUMNS)}."
            )
        require_integers(ids, name)
        columns.mark_read(name)
        parts.append(ids)
    prompt, chosen, rejected = parts
    if chosen == rejected:
        raise RowError(_SAME)
    return [TokenIds(prompt + ids, [IGNORE] * len(prompt) + ids, {}) for ids in (chosen, rejected)]


def _in_one_form(pair: PreferencePair) -> list[object]:
    """Beside a side that is messages, text is one message. It would otherwise get no template."""
    sides = [pair.chosen, pair.rejected]
    if any(isinstance(side, list | dict) for side in sides):
        for index, side in enumerate(sides):
            if is_text(side):
                sides[index] = as_turns(side, _SIDES[index], "assistant")
    return sides


def _after_shared_messages(chats: Sequence[Chat], columns: RowColumns) -> list[Chat]:
    """The messages that both begin with are the prompt, and the later replies are trained."""
    for name, chat in zip(_SIDES, chats, strict=True):
        if not chat.trained:
            raise _lacks(name, columns)
    chosen, rejected = (chat.messages for chat in chats)
    if chosen == rejected:
        raise RowError(_SAME)
    start = _shared_messages(chosen, rejected)
    while start and chosen[start]["role"] == rejected[start]["role"] == "tool":
        start -= 1  # The same call gave other results, and is part of both replies.
    if chosen[start]["role"] != "assistant" or rejected[start]["role"] != "assistant":
        raise RowError(
            f"the chosen and the rejected chat part at message {start + 1}, which is not the "
            "assistant's in both. Give two replies to the same prompt."
        )
    if not start:
        raise RowError(_NO_PROMPT)
    sides = []
    for name, chat in zip(_SIDES, chats, strict=True):
        replies = range(start, len(chat.messages))
        trained = [index for index in replies if is_trained(chat.messages[index])]
        if not trained:
            raise _lacks(name, columns)
        sides.append(replace(chat, trained=trained, prompt_length=start))
    return sides


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Each chat keeps at least its last message."""
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)


def prompt_text(side: Example) -> str:
    """Like `content_text`, but without the reply."""
    if isinstance(side, Chat):
        return content_text(replace(side, messages=side.messages[: side.prompt_length], trained=[]))
    if isinstance(side, PlainText):
        return content_text(replace(side, completion=None))
    assert side.labels is not None
    return content_text(TokenIds(side.input_ids[: side.labels.count(IGNORE)], None, {}))


def encode_pair(
    encoder: ExampleEncoder, sides: Sequence[Example], note: Note, max_tokens: int
) -> Pair:
    """A longer sample is cut to `max_tokens + 1`, unless it was given as token ids."""

    def note_of_side(remark: str) -> None:
        note("kept with an empty reply on one side" if remark == EMPTY_REPLY else remark)

    samples = []
    for name, side in zip(_SIDES, sides, strict=True):
        sample, *others = encoder.samples(side, note_of_side, max_tokens)
        if others and len(sample) <= max_tokens:
            raise RowError(
                f"the {name} side has several assistant turns, and the chat template rewrites the "
                "earlier ones, so they are not one sequence. Give each side a single turn, or "
                "set data.template to one that keeps them."
            )
        samples.append(sample)
    if isinstance(sides[0], PlainText):
        samples = _from_the_same_token(samples)
    if len(samples[0]) <= max_tokens and are_same(*samples):  # A template may trim the difference.
        raise RowError(_SAME)
    return Pair(*samples)


def _from_the_same_token(samples: list[Sample]) -> list[Sample]:
    """The prompt's last token may merge with one reply's first. It is then a target in both."""
    start = min(int(np.count_nonzero(sample.labels == IGNORE)) for sample in samples)
    if not start:
        raise RowError(_NO_PROMPT)
    for sample in samples:
        sample.labels[start:] = sample.input_ids[start:]
    return samples


def are_same(chosen: Sample, rejected: Sample) -> bool:
    return np.array_equal(chosen.input_ids, rejected.input_ids)
