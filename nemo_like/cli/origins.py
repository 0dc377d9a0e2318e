"""The record of where a composed config's values came from, which Hydra does not keep.

A resumed run keeps its old defaults but obeys the user, so it has to tell the two apart.
"""

from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig


@dataclass
class Origins:
    algorithm: str = ""  # Whose schema the `algorithm` keys follow: a built-in name, or a spec.
    given: set[str] = field(default_factory=set)  # The keys that the user set.
    model_is_preset: bool = True
    replacing: list[Path] = field(default_factory=list)  # Users' files with a built-in's name.
    swept: dict[str, str] = field(default_factory=dict)  # In a sweep, what this job's choices are.
    derived_direction: str | None = None  # The sweeper's direction, if the user left it to us.


def origins_of(composed: DictConfig) -> Origins:
    """They are kept in the config's metadata, which is copied with it but never printed."""
    return vars(composed._metadata).setdefault("origins", Origins())
