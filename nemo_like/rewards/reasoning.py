"""Telling a reply's reasoning from what comes after it."""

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
    """None if the reasoning never ends."""
    rest = re.split(_CLOSER, reply)[-1]
    return None if re.search(_OPENER, rest) else rest


def marks_reasoning(token: str) -> bool:
    """Whether a special token opens or closes reasoning, alone or with others."""
    return any(token in tag for tags in _DELIMITERS.items() for tag in tags)


def opened_reasoning(prompt: str) -> str:
    """The opening tag with which `prompt` ends, with the space after it; or nothing."""
    found = re.search(rf"(?:{_OPENER})\s*\Z", prompt)
    return found[0] if found else ""
