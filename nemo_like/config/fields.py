"""How a key is declared: its default, its meaning and its limits stand together in one field.

The checks and docs/keys.md are both made from these fields, so neither can drift from the schema.
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass
from typing import Any

_SPEC = "nemo_like"
_HIDDEN = "omegaconf_ignore"  # OmegaConf leaves a field with this mark out of the schema.


@dataclass(frozen=True)
class KeySpec:
    """What `setting` was told about a key. A plain dataclass field has the empty spec."""

    meaning: str = ""
    low: float = -math.inf
    high: float = math.inf
    choices: Sequence[Any] = ()
    automatic: str = ""

    @property
    def is_bounded(self) -> bool:
        return self.low > -math.inf or self.high < math.inf


def setting(
    default: Any,
    meaning: str = "",
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Sequence[Any] = (),
    automatic: str = "",
) -> Any:
    """A dataclass field for one key.

    A job is refused if the value is outside `low` to `high`, both included, or is not among the
    `choices`. These limits apply to each item of a list, and never to None. `automatic` says what
    the default becomes, where the job works it out.
    """
    metadata = {_SPEC: KeySpec(meaning, low, high, choices, automatic)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def not_a_setting(default: Any) -> Any:
    """A field that users can neither set nor see, and that no saved config holds."""
    return field(default=default, compare=False, metadata={_HIDDEN: True})


def is_setting(item: Field[Any]) -> bool:
    return _HIDDEN not in item.metadata


def spec_of(item: Field[Any]) -> KeySpec:
    return item.metadata.get(_SPEC, KeySpec())


def as_tree(node: Any) -> dict[str, Any]:
    """The settings of a config, as nested dicts."""
    tree = asdict(node)
    for item in fields(node):
        if not is_setting(item):
            del tree[item.name]
        elif is_dataclass(section := getattr(node, item.name)):
            tree[item.name] = as_tree(section)
    return tree


def settings(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, KeySpec]]:
    """Each leaf under `node`, as its dotted key, its value and its spec."""
    for item in filter(is_setting, fields(node)):
        value = getattr(node, item.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, value, spec_of(item)
