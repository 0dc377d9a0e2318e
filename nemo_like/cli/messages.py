"""Hydra's complaints speak of structs and schemas. This words them for users, with a cure."""

import difflib
import re

from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from nemo_like.algorithms.table import ALGORITHMS
from nemo_like.cli.schemas import job_keys


def explain(error: BaseException, algorithm: str | None = None) -> str:
    """`algorithm` is the job's, if the composition came far enough to know it."""
    cause = error.__cause__ or error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        cause = error
    text = str(cause)
    if unknown_group := re.search(r"Could not override '([\w/]+)'\. No match", text):
        return _explain_unknown_key(unknown_group[1], algorithm)
    key = getattr(cause, "full_key", None)
    if not key:
        text = text.split("Config search path")[0].strip()
        if "Available options in 'algorithm'" in text:
            text += "\n\tpath/file.py:Class or module:Class, for your own"
        return text
    if isinstance(cause, MissingMandatoryValue):
        return f"{key} has no default. Give it a value."
    if "is not a ListConfig" in text:
        return f"{key} takes a list. Put even a single item in brackets: '{key}=[ITEM]'."
    if " not in " in text:
        return _explain_unknown_key(key, algorithm)
    return f"{key}: {text.splitlines()[0]}. See docs/keys.md."


def _explain_unknown_key(key: str, algorithm: str | None) -> str:
    known = job_keys(algorithm)
    owners = []
    for name in ALGORITHMS:
        if key in job_keys(name):
            owners.append(name)
    if owners:
        choices = " or algorithm=".join(owners)
        return f"{key} is a setting of another algorithm. Add algorithm={choices}, or remove it."
    if not _is_misspelling(key, known):  # It may be a misspelt key of another algorithm.
        for name in ALGORITHMS:
            known += job_keys(name)
    similar = _similar_keys(key, list(dict.fromkeys(known)))
    if not similar:
        return f"{key} is not a setting. --help lists them."
    return f"{key} is not a setting. Did you mean {' or '.join(similar)}?"


def _is_misspelling(key: str, known: list[str]) -> bool:
    return bool(difflib.get_close_matches(key, known, cutoff=0.9))


def _similar_keys(key: str, known: list[str]) -> list[str]:
    """Those that are spelt much like it, and then those of the same name in another section."""
    similar = difflib.get_close_matches(key, known)
    ending = "." + key.rpartition(".")[2]
    for candidate in known:
        if candidate.endswith(ending) and candidate not in similar:
            similar.append(candidate)
    return similar
