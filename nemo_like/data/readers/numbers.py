"""Numbers that remember how the file wrote them.

A model should be trained on the user's text, and Python would print the number `1.10` as `1.1`.
Rewards still get these numbers as floats.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

# Python offers no way to choose how `json.dumps`, and so a template's `tojson`, prints a float.
# A number is therefore rendered as an unlikely one that holds its index, and then replaced.
_STAND_IN = "7.{:08d}3141e-271"
_STAND_INS = re.compile(r"7\.(\d{8})3141e-271")


class WrittenFloat(float):
    """A float that Python would print in another way than the file did."""

    text: str


def parse_float(text: str) -> float:
    return spelled_as(float(text), text)


def spelled_as(number: float, text: str) -> float:
    if repr(number) == text:
        return number
    written = WrittenFloat(number)
    written.text = text
    return written


def render_as_written(render: Callable[[Any], str], value: Any) -> str:
    """`render(value)`, with the numbers inside `value` as their file wrote them."""
    spellings: list[str] = []

    def with_stand_ins(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: with_stand_ins(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [with_stand_ins(inner) for inner in item]
        if isinstance(item, WrittenFloat):
            spellings.append(item.text)
            return float(_STAND_IN.format(len(spellings) - 1))
        return item

    def spelling(stand_in: re.Match[str]) -> str:
        return spellings[int(stand_in[1])]

    text = render(with_stand_ins(value))
    if not spellings:
        return text
    return _STAND_INS.sub(spelling, text)


def json_as_written(value: Any) -> str:
    return render_as_written(partial(json.dumps, ensure_ascii=False, default=str), value)
