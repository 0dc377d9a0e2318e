"""Preference data, in which a row holds a rejected reply or is marked as one.

Such rows look like ordinary ones. Without these checks SFT would train on the rejected replies.
"""

import re
import reprlib
from dataclasses import dataclass
from operator import itemgetter
from os.path import commonprefix
from typing import Any

from nemo_like.data.chat.columns import RowColumns
from nemo_like.data.chat.messages import as_turns
from nemo_like.data.readers.rows import (
    CHOSEN_COLUMNS,
    RANKED_COLUMN,
    REJECTED_COLUMNS,
    RowError,
    as_flag,
    is_list_of_objects,
    parse_cell,
)

_NEGATIVE_LABELS = ("false", "0", "0.0", "-1", "rejected", "undesirable")
_UNSPACED_SCRIPTS = r"\u0e00-\u0eff\u2e80-\u9fff\uff00-\uffef"  # Thai, Lao, Chinese and Japanese.


@dataclass(frozen=True)
class PreferencePair:
    """Each side is text, a message or a list of messages. One of them may be None."""

    chosen: Any
    rejected: Any


def read_pair(columns: RowColumns) -> PreferencePair | None:
    """The row's pair. If only a rejected reply has a column, the row's own reply is the chosen."""
    rejected = _read_side(columns, REJECTED_COLUMNS)
    if rejected is None and not columns.is_named("chosen"):
        return _ranked_pair(columns)
    chosen = _read_side(columns, CHOSEN_COLUMNS)
    if chosen is None and (name := columns.first_present(CHOSEN_COLUMNS)):
        raise RowError(f"the row has no chosen reply in its `{name}`. Fill that in.")
    return PreferencePair(chosen, rejected)


def _read_side(columns: RowColumns, names: tuple[str, ...]) -> Any:
    """The first of the `names` is also the key of data.columns."""
    if columns.is_named(names[0]):
        value = columns.read(names[0])
        return None if value in ("", []) else _reply(value)
    spare = columns.spare()
    name = _side(spare, names)
    if name is None:
        return None
    columns.mark_read(name)
    return _reply(spare[name])


def _ranked_pair(columns: RowColumns) -> PreferencePair | None:
    """NeMo RL's rows have a `context` and its ranked completions. The lower rank is preferred."""
    spare = columns.spare()
    if columns.shape_column() or not {"context", RANKED_COLUMN} <= spare.keys():
        return None
    columns.mark_read("context")
    columns.mark_read(RANKED_COLUMN)
    entries = parse_cell(spare[RANKED_COLUMN])
    if not (is_list_of_objects(entries) and all(map(_is_ranked, entries))):
        raise RowError(
            f"`{RANKED_COLUMN}` is {reprlib.repr(entries)}. Make it a list such as "
            '[{"rank": 0, "completion": [message]}, {"rank": 1, "completion": [message]}].'
        )
    ranks = [entry["rank"] for entry in entries]
    if len(ranks) != 2 or ranks[0] == ranks[1]:
        raise RowError(
            f"`{RANKED_COLUMN}` has the ranks {reprlib.repr(ranks)}, and a pair needs two that "
            "differ. Give each pair a row of its own."
        )
    context = as_turns(_reply(spare["context"]), "context", "user")
    chats = []
    for entry in sorted(entries, key=itemgetter("rank")):
        chats.append(context + as_turns(entry["completion"], "completion", "assistant"))
    return PreferencePair(*chats)


def _is_ranked(entry: dict[str, Any]) -> bool:
    rank = entry.get("rank")
    return isinstance(rank, int | float) and rank == rank and "completion" in entry


def is_rejected(columns: RowColumns, prompts: bool, is_question: bool) -> bool:
    """Whether the row's reply is marked as a bad one, as for KTO."""
    spare = columns.spare()
    if as_flag(spare.get("kto_tag")) is False:
        return True
    label = str(spare.get("label")).strip().casefold()
    if label in _NEGATIVE_LABELS and not columns.is_named("answer"):
        if label == "false" and not is_question:
            return True
        # Otherwise the label is as often a class, or the right answer for a prompt's reward.
        if not prompts:
            raise RowError(
                f"its `label` is {label}, which marks a rejected reply in preference data and a "
                "class in other data. For a rejected reply, set `kto_tag` to false. For a class, "
                "rename `label`, or name the column to train on with data.columns.answer."
            )
    if _side(spare, CHOSEN_COLUMNS):
        return False
    return as_flag(spare.get("chosen")) is False or as_flag(spare.get("rejected")) is True


def split_shared_start(chosen: str, rejected: str) -> tuple[str, str]:
    """The prompt that two texts both begin with, up to a whole word, and the rest of `chosen`."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 (not paths)
    # Remove the last, partial word. Searching the reversed text from its start takes linear time.
    length = len(re.sub(rf"\A[^\s{_UNSPACED_SCRIPTS}]*\s*", "", shared[::-1]))
    return chosen[:length], chosen[length:]


def _side(spare: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The column that holds this side's reply. Alone, a true or false there is only a mark."""
    is_pair = "chosen" in spare and "rejected" in spare
    for name in names:
        value = spare.get(name)
        may_be_mark = name in ("chosen", "rejected") and not is_pair
        is_mark = type(value) is bool or (may_be_mark and as_flag(value) is not None)
        if value is not None and not is_mark:
            return name
    return None


def _reply(value: Any) -> Any:
    """A cell of a table can spell messages. Any other JSON in it is the reply's text."""
    parsed = parse_cell(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    keys = set(first) if isinstance(first, dict) else set()
    if "role" in keys and keys & {"content", "tool_calls", "function_call"}:
        return parsed
    if keys >= {"from", "value"}:
        return parsed
    return value
