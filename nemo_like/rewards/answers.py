"""Reading the final answer of a reply, and the answers that a row accepts.

Models mark their answers in several ways, and data sets store theirs as text, numbers or lists.
Both are reduced to plain text here, so that the rewards only have to compare.
"""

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
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s,$]|\\[()]|and|or|\\text\{\s*(?:and|or)\s*\})+")
_WORD = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2}")
_HEADING = re.compile(r"\d+[.)](\s|$)|\$.+\$|.*:")  # Numbered, a case, or with a colon.
_WITH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_NUMERAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,3})?")


class _NumericAnswer(str):
    """An answer that the row gives as a number, and not as text."""


def conclusion(reply: str) -> str:
    """What a reply says after its reasoning. One that is still reasoning has said nothing."""
    return _SPECIAL_TOKEN.sub("", after_reasoning(reply) or "").strip()


def marked_answer(text: str) -> str | None:
    r"""The last answer that is marked with <answer>, \boxed{} or GSM8K's ####."""
    if tagged := _TAGGED.findall(text):
        return final_answer(tagged[-1])
    marks = _boxes(text)[-1:]  # Each is a position and an answer.
    for match in _AFTER_HASHES.finditer(text):
        content = match[1]
        # Markdown has #### for headings, so words after it count only as a last resort.
        has_words = _WORD.search(content)
        ends_text = not text[match.end() :].strip()
        if ends_text:
            is_answer = not (has_words and marks)
        else:
            is_answer = not (has_words or _HEADING.match(content))
        if is_answer and not _BOX.search(content):
            marks.append((match.start(), content.strip()))
    if not marks:
        return None
    _, last_answer = max(marks)
    return last_answer


def final_answer(text: str) -> str:
    """The marked answer, or else all of the text."""
    marked = marked_answer(text)
    return text.strip() if marked is None else marked


def _boxes(text: str) -> list[tuple[int, str]]:
    """Each box's position and content. Boxes that are listed together are one answer."""
    boxes: list[tuple[int, list[str]]] = []
    previous_end = 0
    for match in _BOX.finditer(text):
        if match.start() < previous_end:  # It lies within the previous box.
            continue
        end = _closing_brace(text, match.end())
        if end is None:
            break
        content = text[match.end() : end].strip()
        continues_list = _BETWEEN_LISTED_BOXES.fullmatch(text, previous_end, match.start())
        if not (boxes and continues_list):
            boxes.append((match.start(), []))
        boxes[-1][1].append(content)
        previous_end = end + 1
    return [(start, ", ".join(dict.fromkeys(contents))) for start, contents in boxes]


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for match in _BRACE_OR_ESCAPE.finditer(text, start):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            return match.start()
    return None


def accepted_answers(answer: Any) -> list[str]:
    """The answers that a row accepts, as text. Empty if it has none that a reply can give."""
    if hasattr(answer, "tolist"):  # From numpy or pandas.
        answer = answer.tolist()
    if not isinstance(answer, list | tuple):
        answer = [answer]
    accepted = []
    for alternative in answer:
        for text in _spellings(alternative):
            if text and text not in accepted:
                accepted.append(text)
    return accepted


def _spellings(answer: Any) -> list[str]:
    """The ways in which a reply may write one value of a row."""
    if isinstance(answer, bool):
        return [str(answer), str(answer).lower()]
    if isinstance(answer, Real | Decimal):
        return _number_spellings(answer)
    if not isinstance(answer, str):
        return []
    if listed := _strings_listed_in(answer):
        return [answer, *listed]
    text = final_answer(conclusion(answer))
    if re.fullmatch(r"-?\d+\.0", text):  # As pandas writes 75 in a table.
        return [_NumericAnswer(text.removesuffix(".0"))]
    return [text]


def _number_spellings(value: Any) -> list[str]:
    if not isinstance(value, int | Decimal):
        value = float(value)
    number = Decimal(str(value))
    if not number.is_finite():
        return []
    return [_NumericAnswer(f"{number:f}".removesuffix(".0"))]


def _strings_listed_in(text: str) -> list[str]:
    """A table holds a list as JSON, or as Python prints it. Empty if `text` is no such list."""
    listed = []
    with suppress(ValueError, SyntaxError):
        if text.startswith('["'):
            listed = json.loads(text)
        elif text.startswith("['"):
            listed = ast.literal_eval(text.replace("' '", "', '"))  # numpy prints no commas.
    if all(isinstance(item, str) for item in listed):
        return listed
    return []


def is_same_answer(given: str, expected: str) -> bool:
    """Compare by value if the row gave a number, and else as text, since 1.10 may be a version.

    Commas between thousands never count, because GSM8K writes 1200 as 1,200.
    """
    if isinstance(expected, _NumericAnswer) and _NUMERAL.fullmatch(_without_thousands(given)):
        return Decimal(_without_thousands(given)) == Decimal(expected)
    return _without_thousands(given) == _without_thousands(expected)


def _without_thousands(text: str) -> str:
    return text.replace(",", "") if _WITH_THOUSANDS.fullmatch(text) else text
