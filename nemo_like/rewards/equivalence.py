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
    # Without a comma, "48 24" would be read as the sum of the two.
    (r"(?<![\w^}.])(\d+) +(?!\d{3}\b|\d+/)(?=\d)", r"\1, "),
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
_UNITS = ("am", "pm", "m", "g", "s", "h", "l")  # Suffixes that one side may leave out.
_LIMIT_S = 5
_SMALL = 0.01  # Numbers below this are compared by their relative difference.


def is_equivalent(text: str, expected: str) -> bool:
    """`text` is what a reply says after its reasoning."""
    marked = marked_answer(text)
    given = text if marked is None else marked
    if _is_words(expected):  # math-verify reads a word as a product, so "sey" equals "yes".
        return _ends_in_words(given, expected)
    is_letter = len(expected) == 1 and expected.isalpha()
    if is_letter and not given.endswith("!") and _ends_in_words(given, expected):
        return True
    if _without_spaces(given) == _without_spaces(expected):  # Also where neither can be parsed.
        return True
    if _suffixes_differ(given, expected):
        return False
    parsed_expected = _parse(expected, is_marked=True)
    parsed_given = _parse(given, is_marked=marked is not None)
    if not verify(parsed_expected, parsed_given, timeout_seconds=_time_limit()):
        return False
    return _small_numbers_agree(parsed_expected[0], parsed_given[0])


def _without_spaces(text: str) -> str:
    """A space between digits stays, as 3 1/2 is not 31/2."""
    return re.sub(r"(?<!\d) +| +(?![\d ])", "", text)


def _suffixes_differ(given: str, expected: str) -> bool:
    """math-verify takes the t of 3t, or the p.m. of a time, for a unit, and drops it."""
    given_suffix = _suffix(given)
    expected_suffix = _suffix(expected)
    if given_suffix is None or expected_suffix is None:
        return False
    if given_suffix and expected_suffix:
        return given_suffix != expected_suffix
    lone_suffix = given_suffix or expected_suffix
    return bool(lone_suffix) and lone_suffix not in _UNITS


def _suffix(text: str) -> str | None:
    """The letters after a number, which may be none. None if the text is not such a number."""
    match = _SUFFIXED.fullmatch(_TEXT.sub(r"\1", text))
    if match is None:
        return None
    return re.sub(r"\W", "", match[1] or "").lower()


def _time_limit() -> Any:
    """math-verify's limit is a signal, which only the main thread can use."""
    return _LIMIT_S if threading.current_thread() is threading.main_thread() else None


def _plain(text: str) -> str:
    """The text without LaTeX's text commands, extra spaces and the punctuation around it."""
    return " ".join(_TEXT.sub(r"\1", text).strip(" \n.!*$\"'()").split())


def _is_words(answer: str) -> bool:
    """Whether the answer is text, such as "yes", and not a product of unknowns, such as "xy"."""
    words = _plain(answer)
    is_product = set(words) <= set("xyz ") or set(words) <= set("abc ")
    is_product = is_product or bool(re.fullmatch("[b-df-hj-np-tv-xz]{2,3}", words))  # No vowel.
    has_word = re.search(r"[^\W\d_]{2}", words) and not is_product
    return bool(has_word) and not re.search(r"[\d\\+*/^=<>_(]", words)


def _ends_in_words(text: str, expected: str) -> bool:
    """Whether `expected` is all of the text, or ends it after "is" or a colon."""
    words = re.escape(_plain(expected))
    flags = re.IGNORECASE if _is_words(expected) else re.NOFLAG
    return bool(re.search(rf"(?:^|\bis |:)[ *$\"'(]*{words}$", _plain(text), flags))


def _parse(text: str, is_marked: bool) -> list[Any]:
    """math-verify's reading of an answer if it `is_marked` as one, and else of running text."""
    read = partial(parse, fallback_mode="no_fallback", parsing_timeout=_time_limit())
    text = _as_latex(text)
    listed = re.sub(r",? (and|or) |\\text\{\s*(and|or)\s*\}", ", ", text)
    if is_marked and not _DELIMITED.search(text) and not _has_word(listed, letters=3):
        # All of it is the answer. If it cannot be read, no number within it may stand for it.
        formula = _delimited(listed.strip("*$ ").rstrip(".,"))
        return list(read(formula, [LatexExtractionConfig()], extraction_mode="first_match"))
    parts = _DELIMITED.split(text)
    for index in range(0, len(parts), 2):  # The parts between these have delimiters already.
        parts[index] = _delimit_maths(parts[index])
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
    if re.search(r"[\d\\]", token):  # Beside a digit or a command, two letters may be unknowns.
        return not _has_word(token, letters=3)
    return not _has_word(token, letters=2)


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
    if per_cent := re.search(r"\s*\\?%$", formula):
        return rf"\[{formula[: per_cent.start()]}\]%"
    return rf"\[{formula}\]"


def _small_numbers_agree(expected: Any, given: Any) -> bool:
    """math-verify rounds to six decimals, which makes all small numbers equal."""
    expected_numbers = sorted(_numbers(expected))
    given_numbers = sorted(_numbers(given))
    if len(expected_numbers) != len(given_numbers):
        return True
    for first, second in zip(expected_numbers, given_numbers, strict=True):
        size = max(abs(first), abs(second))
        if size < _SMALL and abs(first - second) > 1e-5 * size:
            return False
    return True


def _numbers(parsed: Any) -> list[Any]:
    """Its value, or the values in a set, tuple, interval, matrix or equation."""
    if isinstance(parsed, sympy.MatrixBase):
        parts = parsed.flat()
    elif isinstance(parsed, sympy.Expr):
        if parsed.is_number:
            value = parsed.doit().evalf()
            if isinstance(value, sympy.Number) and value.is_finite:
                return [value]
        return []
    else:
        parts = getattr(parsed, "args", [])
    numbers = []
    for part in parts:
        numbers += _numbers(part)
    return numbers
