"""The `partition` and `plan` settings. docs/planning.md explains each key."""

from dataclasses import dataclass

from nemo_like.config.fields import bounded, one_of


@dataclass
class PartitionConfig:
    name: str = one_of("balanced", "longest_first", "round_robin")
    lookahead: int = bounded(1, 1)
    budget: float | None = bounded(None, 0)
    overhead_tokens: int = bounded(128, 0)
    floor_tokens: int | None = bounded(None, 0)


@dataclass
class PlanConfig:
    lengths: str | None = None
    steps: int = bounded(32, 1)
    gpus: int | None = bounded(None, 1)
    memory_gb: float | None = bounded(None, 0.001)
