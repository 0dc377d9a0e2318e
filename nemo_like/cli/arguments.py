"""Quoting the values that Hydra's grammar would refuse, such as données.csv or ~/a=1.csv.

Users would otherwise need two layers of quotes, one for the shell and one for Hydra, around an
ordinary file name.
"""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from nemo_like.errors import UserError

_OVERRIDE = re.compile(r"([+~]*\w[\w./@-]*=)(.*)", re.DOTALL | re.ASCII)
# In a list, a mapping or a sweep: what needs no help, or else (as group 1) one bare item.
_ITEM = re.compile(r"""\s+|'[^']*'|"[^"]*"|\$\{[^}]*\}|([^\[\]{},'"]+)""")


def with_quotes(argument: str) -> str:
    """The argument as Hydra can parse it."""
    override = _OVERRIDE.fullmatch(argument)
    if not override or _parses(argument):
        return argument
    key, value = override.groups()
    if value.startswith(("[", "{", "'", '"')) or "," in value:
        quoted = _ITEM.sub(_quote_item, value)
    else:
        quoted = _quote(value)
    if not _parses(key + quoted):
        raise UserError(
            f"{argument} cannot be parsed. Close each bracket and quote, and put text in quotes "
            f"that the shell leaves in place: '{key}\"some, text\"'."
        )
    return key + quoted


def _quote_item(match: re.Match[str]) -> str:
    item = match[1]
    if item is None or _parses(f"key={item.strip()}"):
        return match[0]
    before = match.string[: match.start()]
    in_mapping = before.count("{") > before.count("}")
    if in_mapping and (entry := re.fullmatch(r"(\w+:)(.+)", item, re.DOTALL)):
        return entry[1] + _quote(entry[2].strip())
    return _quote(item.strip())


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return True
