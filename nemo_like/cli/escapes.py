r"""Backslashes in prompt text, where `\n` is a new line but `\neq` is LaTeX.

Prompts for maths hold both, and a wrong guess would silently change what the model is trained on.
So what could be either is refused, with both spellings.
"""

import re

from nemo_like.errors import UserError

# The last parts of the keys that hold prompt text. All the strings below such a key do.
PROMPT_KEYS = {"prompt_format", "prompt_suffix", "system_prompt", "template_args", "stop"}

# LaTeX's commands that begin as an escape does.
_LATEX = re.compile(
    r"""(
        n(abla|atural|e(?![.)])|earrow|eg|eq|ewcommand|ewline|ewpage|exists|cong|equiv|mid|sim
          |[gl]eq(slant)?|gtr|less|o(indent|limits|number|rmalsize|t|tag|tin)|parallel|u|warrow
          |su[bp]set(eq)?|[Ll]eft(right)?arrow|[Rr]ightarrow|[Vv][Dd]ash)
      | t(ag|anh?|au|binom|ext[a-z]*|frac|herefore|heta|ilde|imes|o|op|riangle[a-z]*)
      | r(angle|brace|ceil|floor|ho|ight[a-z]*|m|[Vv]ert)
    )(?![A-Za-z])""",
    re.VERBOSE,
)
_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t", "x0a": "\n", "x0d": "\r", "x09": "\t"}
_BACKSLASH = re.compile(r"\\\\(?=[nrt]|x0|[A-Za-z]{2})|\\(x0[ad9]|[nrt][A-Za-z]*)")


def unescape(text: str, where: str) -> str:
    """The meaning of text from the command line, or from YAML that has no escapes of its own."""

    def meaning(match: re.Match[str]) -> str:
        word = match[1]
        if word is None:
            return "\\"
        if word in _CHARACTERS:
            return _CHARACTERS[word]
        if _LATEX.match(text, match.start(1)):
            return match[0]
        if word[1].isupper():
            return _CHARACTERS[word[0]] + word[1:]
        raise _ambiguous(word, where)

    return _BACKSLASH.sub(meaning, text)


def check_double_quoted(source: str, where: str) -> None:
    r"""In double quotes, YAML would turn `\boxed` into a backspace and `\neq` into a new line."""
    for match in re.finditer(r"\\([A-Za-z]+|.)", source):
        word = match[1]
        if _LATEX.match(source, match.start(1)):
            raise _ambiguous(word, where)
        if re.match("[abefvLNP][a-z]", word):
            raise UserError(
                f"{where}: in double quotes, YAML reads \\{word} as a control character and "
                f"'{word[1:]}'. Write \\\\{word} to keep the backslash."
            )


def _ambiguous(word: str, where: str) -> UserError:
    name = {"n": "a new line", "r": "a carriage return", "t": "a tab"}[word[0]]
    code = ord(_CHARACTERS[word[0]])
    return UserError(
        f"{where}: \\{word} could be {name} and '{word[1:]}', or a LaTeX command. Inside quotes, "
        f"write \\x{code:02x}{word[1:]} for {name}, or \\\\{word} to keep the backslash."
    )
