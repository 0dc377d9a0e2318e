r"""Whether a reply's final answer is mathematically the expected one.

math-verify parses and compares. This file hands it only the final answer, with bare LaTeX put in
delimiters (or it would read 5\sqrt{3} as 5), and checks words and small numbers, which it confuses.
"""

import logging
import re
import threading
from functools import partial
from itertools import groupby
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from nemo_like.rewards.answers import marked_answer

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It quotes each reply that times out.

_DELIMITED = re.compile(
    r"(\$\$.+?\$\$|\\\[.+?\\\]|\\\([^\n]+?\\\)|(?<![\\\d])\$[^$\n]+\$(?!\d))", re.DOTALL
)
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox|operatorname|begin|end)\{([^{}]*)\}")
_COMMAND = re.compile(r"\\[A-Za-z]+|(?:sqrt|sin|cos|tan|log|ln|exp|pi)(?![A-Za-z])")
_NEEDS_LATEX = re.compile(r"[\\^{=]|\d[A-Za-z]|\d!\W|[(\[][^,(\[]*,")
# What models write, and the LaTeX that math-verify needs for it.
_REWRITES = [
    (r"(?<![\w)])\*\*(\S[^*]*)\*\*", r"\1"),  # Markdown's bold.
    (r"(?<=[\w)])\*\*(\d+)", r"^{\1}"),  # Python's power.
    (r"\\text\{(\s*-?\d[^{}]*)\}", r"\1"),
    (r"\\\$|[€£¥₹°]|(?<=\d) k?m/[hs]\b", ""),
    (r"\$([\d.]+)\s*\\?%\$", r"\1%"),
    (
        r"(?<![\w^}.])(\d+) +(?!\d{3}\b|\d+/)(?=\d)",
        r"\1, ",
    ),  # Or "48 24" would be read as their sum.
    (r"(?<=\d)[eE]\+?(-?)0*(\d+)\b", r"\\times 10^{\1\2}"),
    (r"√\s*(\d+|[A-Za-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
    ("π", r"\\pi "),
    ("\N{MINUS SIGN}", "-"),
    ("[\N{MULTIPLICATION SIGN}·]", r"\\times "),
    ("²", "^2"),
    ("³", "^3"),
]
_SUFFIXED = re.compile(r"-?\d[\d.:]*([A-Za-z]|\s*[AaPp]\.?[Mm]\.?)?")
_LIMIT_S = 5
_SMALL = 0.01


def is_equivalent(text: str, expected: str) -> bool:
    """`text` is what a reply says after its reasoning."""
    marked = marked_answer(text)
    given = text if marked is None else marked
    if _is_words(expected):  # As maths, they are products, and "sey" equals "yes".
        return _ends_in_words(given, expected)
    is_letter = len(expected) == 1 and expected.isalpha()
    if is_letter and not given.endswith("!") and _ends_in_words(given, expected):
        return True
    if _without_spaces(given) == _without_spaces(expected):  # Also where neither can be parsed.
        return True
    if _suffixes_differ(given, expected):
        return False
    gold, found = _parse(expected, is_marked=True), _parse(given, is_marked=marked is not None)
    if not verify(gold, found, timeout_seconds=_time_limit()):
        return False
    return _small_numbers_agree(gold[0], found[0])


def _without_spaces(text: str) -> str:
    """One between digits stays, as 3 1/2 is not 31/2."""
    return re.sub(r"(?<!\d) +| +(?![\d ])", "", text)


def _suffixes_differ(given: str, expected: str) -> bool:
    """math-verify takes the t of 3t, or the p.m. of a time, for a unit, and drops it."""
    ours, theirs = (_SUFFIXED.fullmatch(_TEXT.sub(r"\1", text)) for text in (given, expected))
    if not (ours and theirs):
        return False
    first, second = (re.sub(r"\W", "", found[1] or "").lower() for found in (ours, theirs))
    if first and second:
        return first != second
    return first + second not in ("", "am", "pm", "m", "g", "s", "h", "l")


def _time_limit() -> Any:
    """math-verify's limit is a signal, which only the main thread can use."""
    return _LIMIT_S if threading.current_thread() is threading.main_thread() else None


def _plain(text: str) -> str:
    return " ".join(_TEXT.sub(r"\1", text).strip(" \n.!*$\"'()").split())


def _is_words(answer: str) -> bool:
    words = _plain(answer)
    is_product = set(words) <= set("xyz ") or set(words) <= set("abc ")
    is_product = is_product or bool(re.fullmatch("[b-df-hj-np-tv-xz]{2,3}", words))  # No vowel.
    has_word = re.search(r"[^\W\d_]{2}", words) and not is_product
    return bool(has_word) and not re.search(r"[\d\\+*/^=<>_(]", words)


def _ends_in_words(text: str, expected: str) -> bool:
    words = re.escape(_plain(expected))
    flags = re.IGNORECASE if _is_words(expected) else re.NOFLAG
    return bool(re.search(rf"(?:^|\bis |:)[ *$\"'(]*{words}$", _plain(text), flags))


def _parse(text: str, is_marked: bool) -> list[Any]:
    read = partial(parse, fallback_mode="no_fallback", parsing_timeout=_time_limit())
    text = _as_latex(text)
    listed = re.sub(r",? (and|or) |\\text\{\s*(and|or)\s*\}", ", ", text)
    if is_marked and not _DELIMITED.search(text) and not _has_word(listed, 3):
        # All of it is the answer. If it cannot be read, no number within it may stand for it.
        formula = _delimited(listed.strip("*$ ").rstrip(".,"))
        return list(read(formula, [LatexExtractionConfig()], extraction_mode="first_match"))
    parts = _DELIMITED.split(text)
    parts[::2] = map(_delimit_maths, parts[::2])
    # math-verify prefers any number soon after this word, as in "To answer, add 3 and 4".
    return list(read(re.sub(r"(?i)answer(?!\W*(is\b|:))", "reply", "".join(parts))))


def _as_latex(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _has_word(text: str, letters: int) -> bool:
    """Letters that follow a digit, as in 2xyz, are no word."""
    return bool(re.search(rf"\b[^\W\d_]{{{letters}}}", _COMMAND.sub(" ", _TEXT.sub(" ", text))))


def _is_maths(token: str) -> bool:
    if token in ("a", "I") or "$" in token or re.search(r"\d(st|nd|rd|th)\b", token):
        return False
    return not _has_word(token, 3 if re.search(r"[\d\\]", token) else 2)


def _delimit_maths(prose: str) -> str:
    """Put delimiters around each formula that stands bare among words."""
    sentences = re.split(r"(\n|[.:;]\s+)", prose)
    for index in range(0, len(sentences), 2):
        runs = []
        for is_maths, tokens in groupby(sentences[index].split(" "), _is_maths):
            run = " ".join(tokens)
            formula = run.strip(" *.,")
            if is_maths and _NEEDS_LATEX.search(formula):
                run = _delimited(_without_working(formula))
            runs.append(run)
        sentences[index] = " ".join(runs)
    return "".join(sentences)


def _without_working(formula: str) -> str:
    """Of "3 x 4 = 12", the result is what counts. An equation in unknowns stays whole."""
    left, _, right = formula.rpartition("=")
    has_unknown = re.search(r"[A-Za-z<>]", _COMMAND.sub("", left).replace(" x ", ""))
    return formula if has_unknown else right


def _delimited(formula: str) -> str:
    """math-verify reads a per cent sign only after the delimiter."""
    number, *per_cent = re.split(r"\s*\\?%$", formula)
    return rf"\[{number}\]" + "%" * len(per_cent)


def _small_numbers_agree(gold: Any, found: Any) -> bool:
    """math-verify rounds to six decimals, which makes all small numbers equal."""
    ours, theirs = sorted(_numbers(gold)), sorted(_numbers(found))
    if len(ours) != len(theirs):
        return True
    for first, second in zip(ours, theirs, strict=True):
        size = max(abs(first), abs(second))
        if size < _SMALL and abs(first - second) > 1e-5 * size:
            return False
    return True


def _numbers(parsed: Any) -> list[Any]:
    """Its value, or the values in a set, tuple, interval, matrix or equation."""
    if isinstance(parsed, sympy.MatrixBase):
        parts = parsed.flat()
    elif isinstance(parsed, sympy.Expr):
        value = parsed.doit().evalf() if parsed.is_number else None
        return [value] if isinstance(value, sympy.Number) and value.is_finite else []
    else:
        parts = getattr(parsed, "args", [])
    return [number for part in parts for number in _numbers(part)]
