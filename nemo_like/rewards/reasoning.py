"""Telling a reply's reasoning from what comes after it.

Rewards judge only what follows, or a model would be paid for a guess that it made along the way.
"""

import re

# How models' templates, and the prompts in common use, open and close reasoning.
_DELIMITERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_OPENER = "|".join(map(re.escape, _DELIMITERS))
_CLOSER = "|".join(map(re.escape, _DELIMITERS.values()))


def after_reasoning(reply: str) -> str | None:
    """The text after the last closing tag, or None if the reasoning never ends."""
    rest = re.split(_CLOSER, reply)[-1]
    return None if re.search(_OPENER, rest) else rest


def split_reasoning(reply: str) -> tuple[str, str]:
    """The reasoning with which a reply opens, and the text after it. That may mention any tag."""
    opening = re.match(rf"\s*({_OPENER})", reply)
    if opening is None:
        return "", reply
    reasoning, _, rest = reply[opening.end() :].partition(_DELIMITERS[opening[1]])
    return reasoning.strip(), rest.lstrip()


def marks_reasoning(token: str) -> bool:
    """Whether a special token opens or closes reasoning, alone or with others."""
    return any(token in opener or token in closer for opener, closer in _DELIMITERS.items())


def opened_reasoning(prompt: str) -> str:
    """The opening tag with which `prompt` ends, with the space after it; or nothing."""
    match = re.search(rf"(?:{_OPENER})\s*\Z", prompt)
    return match[0] if match else ""
