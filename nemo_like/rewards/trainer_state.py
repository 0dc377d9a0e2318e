"""The `trainer_state` argument that TRL gives to reward functions.

This is a stand-in for transformers' own class, which would import torch into every worker.
"""

import dataclasses
import json
import sys
from functools import cache
from pathlib import Path
from typing import Any


def trainer_state(values: dict[str, Any]) -> Any:
    """A dataclass with these fields, which passes for transformers' TrainerState."""
    return _dataclass(tuple(values))(**values)


@cache
def _dataclass(fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("TrainerState", fields, bases=(_StandIn,))


class _StandIn:
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks. Code that can name the real class has imported it already."""
        real = sys.modules.get("transformers.trainer_callback")
        return type(self) if real is None else real.TrainerState

    def __reduce__(self) -> tuple[Any, ...]:
        return trainer_state, (vars(self),)

    def save_to_json(self, json_path: str) -> None:
        Path(json_path).write_text(json.dumps(vars(self), indent=2, sort_keys=True) + "\n")
