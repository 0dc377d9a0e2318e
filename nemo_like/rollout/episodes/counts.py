"""The few numbers about an episode that every rank gets, and the metrics that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from nemo_like.metrics import Metrics


@dataclass
class EpisodeCounts:
    turns: int = 0
    calls: int = 0
    failures: int = 0
    timeouts: int = 0  # These are failures too.
    cut_replies: int = 0
    is_out_of_turns: bool = False  # Its last turn's calls were not made.
    has_lost_environment: bool = False  # It went on in a new one.
    tool_s: float = 0.0
    slowest_call_s: float = 0.0
    # For each tool that has raised, exited or timed out: how it first did.
    causes: dict[str, str] = field(default_factory=dict)


def training_metrics(episodes: Sequence[EpisodeCounts]) -> Metrics:
    if not episodes:
        return {}

    def total(name: str) -> float:
        return sum(getattr(episode, name) for episode in episodes)

    return {
        "rollout/turns_mean": total("turns") / len(episodes),
        "rollout/turns_max": max(episode.turns for episode in episodes),
        "rollout/out_of_turns": total("is_out_of_turns") / len(episodes),
        "tools/calls": total("calls"),
        "tools/failures": total("failures"),
        "tools/timeouts": total("timeouts"),
        "tools/cut_replies": total("cut_replies"),
        "time/tools_s": total("tool_s") / len(episodes),
        "time/slowest_tool_s": max(episode.slowest_call_s for episode in episodes),
    }


def validation_values(episodes: Sequence[EpisodeCounts]) -> dict[str, NDArray[np.float64]]:
    """Each metric's value for each episode."""
    if not episodes:
        return {}
    names = {"val/turns": "turns", "val/tool_calls": "calls", "val/tool_failures": "failures"}
    values = {}
    for metric, name in names.items():
        values[metric] = np.array([getattr(episode, name) for episode in episodes], np.float64)
    return values
