"""Deriving one config from another by dotted keys, as users and checkpoints write them.

Configs are frozen, and nested calls of `dataclasses.replace` would hide what is being changed.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

Section = TypeVar("Section")


def with_settings(config: Section, values: Mapping[str, Any]) -> Section:
    """A copy that has these values, such as {"optim.lr": 1e-5}."""
    for key, value in values.items():
        config = _with_setting(config, key, value)
    return config


def _with_setting(section: Any, key: str, value: Any) -> Any:
    name, _, inner_key = key.partition(".")
    if inner_key:
        value = _with_setting(getattr(section, name), inner_key, value)
    return replace(section, **{name: value})
