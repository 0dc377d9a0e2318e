"""The rewards that `algorithm.rewards` can give by name.

All have TRL's signature, so they are called like a user's own. None of them executes a completion.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from nemo_like.rewards.answers import (
    accepted_answers,
    conclusion,
    final_answer,
    is_same_answer,
    marked_answer,
)

Scores = list[float | None]


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """1 if the reply's final answer, or all that follows its reasoning, is the row's answer."""

    def matches(text: str, expected: str) -> bool:
        return is_same_answer(final_answer(text), expected)

    return _against_answers(matches, completions, answer)


def last_word(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """1 if the last word of the reply's final answer, less a full stop, is the row's answer."""

    def matches(text: str, expected: str) -> bool:
        words = (marked_answer(text) or text).removesuffix(".").split()
        return bool(words) and is_same_answer(words[-1], expected)

    return _against_answers(matches, completions, answer)


def math(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    """1 if the reply's final answer is mathematically equal to the row's."""
    from nemo_like.rewards.equivalence import is_equivalent  # It takes a second to import.

    return _against_answers(is_equivalent, completions, answer)


def matches_format(completions: Sequence[Any], *, pattern: str, **_: Any) -> Scores:
    """1 if the whole reply, reasoning included, matches the regular expression."""
    scores: Scores = []
    for completion in completions:
        match = re.fullmatch(pattern, _text(completion).strip(), re.DOTALL)
        scores.append(float(match is not None))
    return scores


BUILT_IN: dict[str, Callable[..., Scores]] = {
    "exact_match": exact_match,
    "last_word": last_word,
    "math": math,
    "format": matches_format,
}


def _text(completion: str | list[dict[str, str]]) -> str:
    if isinstance(completion, str):
        return completion
    return completion[-1]["content"] or ""


def _against_answers(
    matches: Callable[[str, str], bool], completions: Sequence[Any], answers: Sequence[Any]
) -> Scores:
    """1 where a reply matches any of its row's answers, else 0. A row without one gives None."""
    if isinstance(completions, str) or isinstance(answers, str):
        raise TypeError("Give lists, as in math(completions=[text], answer=[value]).")
    scores: Scores = []
    for completion, answer in zip(completions, answers, strict=True):
        text = conclusion(_text(completion))
        accepted = accepted_answers(answer)
        if accepted:
            scores.append(float(any(matches(text, expected) for expected in accepted)))
        else:
            scores.append(None)
    return scores
