"""Dataclass fields that carry their own limits."""

import math
from collections.abc import Iterator
from dataclasses import Field, asdict, field, fields, is_dataclass
from typing import Any

_HIDDEN = "omegaconf_ignore"  # OmegaConf leaves a field with this mark out of the schema.


def one_of(default: str, *others: str) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


def bounded(default: float | None, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"bounds": (low, high)})


def not_a_setting(default: Any) -> Any:
    """A field that users can neither set nor see, and that no saved config holds."""
    return field(default=default, compare=False, metadata={_HIDDEN: True})


def is_setting(item: Field[Any]) -> bool:
    return _HIDDEN not in item.metadata


def as_tree(node: Any) -> dict[str, Any]:
    """The settings of a config, as nested dicts."""
    tree = asdict(node)
    for item in fields(node):
        if not is_setting(item):
            del tree[item.name]
    return tree


def settings(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf under `node`, as (dotted key, value, the field's limits)."""
    for item in filter(is_setting, fields(node)):
        value = getattr(node, item.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, value, item.metadata
