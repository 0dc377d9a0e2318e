"""Dataclass fields that carry their own limits."""

import math
from collections.abc import Iterator
from dataclasses import field, fields, is_dataclass
from typing import Any


def one_of(default: str, *others: str) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


def bounded(default: float | None, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"bounds": (low, high)})


def settings(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf under `node`, as (dotted key, value, the field's limits)."""
    for item in fields(node):
        value = getattr(node, item.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, value, item.metadata
