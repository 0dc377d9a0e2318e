"""The rewards that have a name. All have TRL's signature, and none executes a completion."""

import re
from collections.abc import Callable, Sequence
from typing import Any

Scores = list[float | None]


def completion_text(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _against_answers(
    score: Callable[[str, str], float | None], completions: Sequence[Any], answers: Sequence[Any]
) -> Scores:
    return [
        None if answer is None else score(completion_text(completion).strip(), str(answer).strip())
        for completion, answer in zip(completions, answers, strict=True)
    ]


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    return _against_answers(lambda text, expected: float(text == expected), completions, answer)


def last_word(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    def score(text: str, expected: str) -> float:
        return float(text.removesuffix(".").split()[-1:] == [expected])

    return _against_answers(score, completions, answer)


def math(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> Scores:
    from math_verify import parse, verify  # It takes a second to import.

    def final_answer(text: str) -> str:
        """GSM8K puts it after the last ####, which Markdown uses for headings too."""
        marked = re.search(r"####([^\n#]*)\s*$", text)
        return marked[1].strip() if marked and "\\boxed" not in text else text

    def score(text: str, expected: str) -> float | None:
        expected = final_answer(expected)
        is_bare = not re.search(r"\\boxed|\$.+\$", expected)
        gold = parse(
            f"${expected.lstrip('$')}$" if is_bare else expected, fallback_mode="no_fallback"
        )
        return float(verify(gold, parse(final_answer(text)))) if gold else None

    return _against_answers(score, completions, answer)


def matches_format(completions: Sequence[Any], *, pattern: str, **_: Any) -> Scores:
    texts = (completion_text(completion).strip() for completion in completions)
    return [float(re.fullmatch(pattern, text, re.DOTALL) is not None) for text in texts]
