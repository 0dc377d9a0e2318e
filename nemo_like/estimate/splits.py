"""Ranking the ways to divide each node's GPUs between training and inference servers.

Too few servers leave the trainer waiting for rollouts, and too many leave it short of memory and
FLOPs. Each split gets the fastest layout that fits its training GPUs, and the fastest server size.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_like.config import Config
from nemo_like.config.algorithm import algorithm_keys
from nemo_like.config.sampler import SamplerConfig
from nemo_like.errors import UserError
from nemo_like.estimate import overrides
from nemo_like.estimate.decoders import decoders_of
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import target_machine
from nemo_like.estimate.layouts import LayoutEstimate, fitting_layouts, rank_layouts
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.step_time import StepTime, with_generation
from nemo_like.estimate.steps import StepLengths
from nemo_like.models.layout import tp_sizes


@dataclass(frozen=True)
class SplitEstimate:
    layout: LayoutEstimate
    servers: int  # On each node. With 0, the built-in sampler decodes on the training GPUs.
    server_tp: int
    in_turns: StepTime
    overlapped: StepTime | None  # None without servers, or if rollouts may not be stale.

    @property
    def best(self) -> StepTime:
        return self.overlapped or self.in_turns

    def figures(self, steps: StepLengths) -> dict[str, Any]:
        """As estimates.json has them."""
        return {
            "servers": self.servers,
            "server_tp": self.server_tp,
            "layout": self.layout.overrides,
            "in_turns": self.in_turns.figures(steps),
            "overlapped": self.overlapped.figures(steps) if self.overlapped else None,
        }

    def overrides(self, requested: Config, time: StepTime) -> str:
        """For one of its two times."""
        if self.servers:
            sampler = overrides.for_servers(requested, self.servers, self.server_tp, time.staleness)
        else:
            sampler = overrides.for_built_in_sampler(requested)
        return f"{sampler} {self.layout.overrides}"


def rank_splits(
    requested: Config,
    facts: Facts,
    steps: StepLengths,
    room_gb: float,
    own_layouts: list[LayoutEstimate],
) -> list[SplitEstimate]:
    """Those that fit, in the order of their servers' GPUs. The first may have no servers.

    `own_layouts` are those that fit with the requested sampler, the fastest first.
    """
    gpus = requested.plan.gpus
    assert gpus
    on_a_node = min(gpus, requested.plan.node_gpus)

    def fastest_layout(rollout: SamplerConfig) -> LayoutEstimate | None:
        if rollout == requested.rollout:
            return next(iter(own_layouts), None)
        config = replace(requested, rollout=rollout)
        on_ranks = replace(facts, machine=target_machine(config))
        layouts = rank_layouts(config, on_ranks, steps, room_gb, only_small=rollout.uses_servers)
        return next(iter(fitting_layouts(layouts, room_gb)), None)

    splits = []
    if layout := fastest_layout(SamplerConfig()):
        splits.append(SplitEstimate(layout, 0, 1, layout.time, overlapped=None))
    if gpus % on_a_node:  # Every node would start the same servers.
        return splits
    for server_gpus in with_progress(range(1, on_a_node), "splits"):
        rollout = SamplerConfig("sglang", servers=server_gpus, options=requested.rollout.options)
        if layout := fastest_layout(rollout):
            sizes = list(_with_each_server_size(layout, facts, steps, _staleness(requested)))
            splits += _fastest_sizes(sizes)
    return splits


def _fastest_sizes(sizes: list[SplitEstimate]) -> list[SplitEstimate]:
    """Overlap can hide a slower server, so the fastest size in turns may be a second one."""
    if not sizes:
        return []
    best = min(sizes, key=lambda split: split.best.step_s)
    in_turns = min(sizes, key=lambda split: split.in_turns.step_s)
    return [best] if in_turns is best else [best, in_turns]


def _with_each_server_size(
    layout: LayoutEstimate, facts: Facts, steps: StepLengths, staleness: int
) -> Iterator[SplitEstimate]:
    """Those sizes that have room for the model and the longest sample."""
    rollout = layout.config.rollout
    for tp in tp_sizes(facts.model):
        servers, spare = divmod(rollout.gpus_per_node, tp)
        if spare:
            continue
        config = replace(layout.config, rollout=replace(rollout, servers=servers, tp=tp))
        if decoders_of(config, facts).has_room:
            in_turns = with_generation(layout.time, config, facts, steps.typical)
            overlapped = replace(in_turns, staleness=staleness) if staleness else None
            yield SplitEstimate(layout, servers, tp, in_turns, overlapped)


def _staleness(config: Config) -> int:
    """The value of rollout.max_staleness to advise, or 0 if the algorithm allows none."""
    with suppress(UserError):
        config.algorithm.for_stale_rollouts(algorithm_keys(config.given))
        return config.rollout.max_staleness or 1
    return 0
