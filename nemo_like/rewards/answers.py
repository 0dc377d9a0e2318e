"""Reading the final answer of a reply, and the answers that a row accepts."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

from nemo_like.rewards.reasoning import after_reasoning

_SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]+\|>")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*)", re.DOTALL)
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S[^\n#]*)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s,$]|\\[()]|and|or|\\text\{\s*(?:and|or)\s*\})+")
_WORD = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2}")
_HEADING = re.compile(r"\d+[.)](\s|$)|\$.+\$|.*:")  # Numbered, a case, or with a colon.
_WITH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_NUMERAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,3})?")


class _Number(str):
    """An answer that the row gives as a number, and not as text."""


def conclusion(reply: str) -> str:
    """What a reply says after its reasoning. One that is still reasoning has said nothing."""
    return _SPECIAL_TOKEN.sub("", after_reasoning(reply) or "").strip()


def marked_answer(text: str) -> str | None:
    r"""The last answer that is marked with <answer>, \boxed{} or GSM8K's ####."""
    if tagged := _TAGGED.findall(text):
        return final_answer(tagged[-1])
    marks = _boxes(text)[-1:]
    for found in _AFTER_HASHES.finditer(text):
        # Markdown has #### for headings, so words after it count only as a last resort.
        ends_text = not text[found.end() :].strip()
        if ends_text:
            is_answer = not (_WORD.search(found[1]) and marks)
        else:
            is_answer = not (_WORD.search(found[1]) or _HEADING.match(found[1]))
        if is_answer and not _BOX.search(found[1]):
            marks.append((found.start(), found[1].strip()))
    return max(marks)[1] if marks else None


def final_answer(text: str) -> str:
    """The marked answer, or else all of the text."""
    marked = marked_answer(text)
    return text.strip() if marked is None else marked


def _boxes(text: str) -> list[tuple[int, str]]:
    """Each box's position and content. Boxes that are listed together are one answer."""
    boxes: list[tuple[int, list[str]]] = []
    previous_end = 0
    for found in _BOX.finditer(text):
        if found.start() < previous_end:
            continue
        end = _closing_brace(text, found.end())
        if end is None:
            break
        content = text[found.end() : end].strip()
        if not (boxes and _BETWEEN_LISTED_BOXES.fullmatch(text, previous_end, found.start())):
            boxes.append((found.start(), []))
        boxes[-1][1].append(content)
        previous_end = end + 1
    return [(start, ", ".join(dict.fromkeys(contents))) for start, contents in boxes]


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for found in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0:
            return found.start()
    return None


def accepted_answers(answer: Any) -> list[str]:
    """The answers that a row accepts, as text. Empty if it has none that a reply can give."""
    if hasattr(answer, "tolist"):  # From numpy or pandas.
        answer = answer.tolist()
    alternatives = answer if isinstance(answer, list | tuple) else [answer]
    spellings = [text for one in alternatives for text in _spellings(one)]
    return [text for text in dict.fromkeys(spellings) if text]


def _spellings(answer: Any) -> list[str]:
    if isinstance(answer, bool):
        return [str(answer), str(answer).lower()]
    if isinstance(answer, Real | Decimal):
        number = Decimal(str(answer if isinstance(answer, int | Decimal) else float(answer)))
        return [_Number(f"{number:f}".removesuffix(".0"))] if number.is_finite() else []
    if not isinstance(answer, str):
        return []
    with suppress(ValueError, SyntaxError):  # A table holds a list as JSON, or as Python prints it.
        listed = json.loads(answer) if answer.startswith('["') else None
        if answer.startswith("['"):
            listed = ast.literal_eval(answer.replace("' '", "', '"))  # numpy has no commas.
        if listed and all(isinstance(one, str) for one in listed):
            return [answer, *listed]
    text = final_answer(conclusion(answer))
    if re.fullmatch(r"-?\d+\.0", text):  # As pandas writes 75 in a table.
        return [_Number(text.removesuffix(".0"))]
    return [text]


def is_spelled(given: str, expected: str) -> bool:
    """Text must be the same, since 1.10 may be a version. GSM8K writes 1200 as 1,200."""
    if isinstance(expected, _Number) and _NUMERAL.fullmatch(_without_thousands(given)):
        return Decimal(_without_thousands(given)) == Decimal(expected)
    return _without_thousands(given) == _without_thousands(expected)


def _without_thousands(text: str) -> str:
    return text.replace(",", "") if _WITH_THOUSANDS.fullmatch(text) else text
