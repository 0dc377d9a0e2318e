"""Preference data, in which a row holds a rejected reply or is marked as one.

Such rows look like ordinary ones. Without these checks the rejected replies would be trained on.
"""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from nemo_like.data.chat.columns import RowColumns
from nemo_like.data.readers.rows import (
    CHOSEN_COLUMNS,
    REJECTED_COLUMNS,
    RowError,
    as_flag,
    parse_cell,
)

_NEGATIVE_LABELS = ("false", "0", "0.0", "-1", "rejected", "undesirable")


@dataclass(frozen=True)
class PreferencePair:
    """Each side is text, a message or a list of messages. `chosen` may be None."""

    chosen: Any
    rejected: Any


def read_pair(columns: RowColumns) -> PreferencePair | None:
    """The row's pair. If only a rejected reply has a column, the row's own reply is the chosen."""
    spare = columns.spare()
    rejected = _side(spare, REJECTED_COLUMNS)
    if rejected is None:
        return None
    columns.mark_read(rejected)
    chosen = _side(spare, CHOSEN_COLUMNS)
    if chosen is None:
        return PreferencePair(None, _reply(spare[rejected]))
    columns.mark_read(chosen)
    return PreferencePair(_reply(spare[chosen]), _reply(spare[rejected]))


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
    length = len(re.sub(r"\A\S*\s*", "", shared[::-1]))
    return chosen[:length], chosen[length:]


def _side(spare: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The column that holds this side's reply. Alone, a true or false there is only a mark."""
    is_pair = "chosen" in spare and "rejected" in spare
    for name in names:
        value = spare.get(name)
        if value is not None and type(value) is not bool and (is_pair or as_flag(value) is None):
            return name
    return None


def _reply(value: Any) -> Any:
    """A cell of a table can spell messages. Any other JSON in it is the reply's text."""
    parsed = parse_cell(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if isinstance(first, dict) and set(first) >= {"role", "content"}:
        return parsed
    if isinstance(first, dict) and set(first) >= {"from", "value"}:
        return parsed
    return value
