"""Ranking the parallel layouts of a number of GPUs by the estimated time of a whole step.

Each layout is resolved as a run with it would be, so it is judged with its own microbatch size.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import UserError
from nemo_like.estimate import overrides
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import rates_of, training_ranks
from nemo_like.estimate.memory import PlannedUpdate, estimate_memory, state_gb
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.resolve import resolve
from nemo_like.estimate.step_time import StepTime, time_step
from nemo_like.estimate.steps import DrawnStep, StepLengths
from nemo_like.estimate.updates import PlannedBatch, first_minibatch, plan_batch, sampled_updates
from nemo_like.estimate.worst_case import WorstCase
from nemo_like.models.layout import tp_sizes
from nemo_like.planning.pipeline import BACKWARD_COST, forget_schedules
from nemo_like.planning.planner import Planner

_SMALL_REPLICA = 4  # As a multiple of the smallest that fits.


@dataclass(frozen=True)
class LayoutEstimate:
    tp: int
    pp: int
    cp: int
    dp: int
    ep: int
    recompute: bool
    memory_gb: float  # Of the fullest stage.
    time_over_ideal: float  # The step, over its samples' forward and backward FLOPs as matmuls.
    time: StepTime  # Of a typical step.
    config: Config  # Resolved for this layout.
    requested: ParallelConfig  # The user's own layout.

    def figures(self, steps: StepLengths) -> dict[str, Any]:
        """As estimates.json has them."""
        names = "tp", "pp", "cp", "dp", "ep", "recompute", "memory_gb", "time_over_ideal"
        return {name: getattr(self, name) for name in names} | self.time.figures(steps)

    @property
    def overrides(self) -> str:
        return overrides.for_layout(self.requested, self.config)


class _Simulation(NamedTuple):
    minibatch: PlannedBatch  # The first of the typical step.
    updates: list[PlannedUpdate]  # Those that set the memory.


def rank_layouts(
    requested: Config, facts: Facts, steps: StepLengths, room_gb: float, only_small: bool = False
) -> list[LayoutEstimate]:
    """Layouts of the machine's ranks, with and without recomputation, the fastest first.

    Among them are all that fit in `room_gb`, and the smallest. `only_small` saves time: it leaves
    out those whose replicas are far larger than they need to be, which rarely train fastest.
    """
    candidates = sorted(
        _candidates(facts, requested.plan.node_gpus), key=attrgetter("replica_size")
    )
    layouts = []
    smallest_gb = largest_replica = math.inf
    simulations: dict[Planner, _Simulation] = {}
    for parallel in with_progress(candidates, "layouts"):
        if parallel.replica_size > largest_replica:
            break
        if parallel.ep == 1:  # Only the layouts that differ in EP alone can share a simulation.
            simulations.clear()
            forget_schedules()
        candidate = replace(requested, parallel=parallel)
        for config in _resolve_each(candidate, facts, max(room_gb, smallest_gb)):
            layouts.append(_estimate_layout(requested.parallel, config, facts, steps, simulations))
            smallest_gb = min(smallest_gb, layouts[-1].memory_gb)
        if only_small and smallest_gb <= room_gb:
            largest_replica = min(largest_replica, _SMALL_REPLICA * parallel.replica_size)
    # While servers set the pace, many layouts have the same step time.
    return sorted(layouts, key=attrgetter("time.step_s", "time.trainer_s"))


def fitting_layouts(ranked: list[LayoutEstimate], room_gb: float) -> list[LayoutEstimate]:
    """Each in its fastest form that fits, so it recomputes only if that is needed or faster."""
    fastest: dict[tuple[int, ...], LayoutEstimate] = {}
    for layout in ranked:
        if layout.memory_gb <= room_gb:
            fastest.setdefault((layout.tp, layout.pp, layout.cp, layout.ep), layout)
    return list(fastest.values())


def _candidates(facts: Facts, node_gpus: int) -> Iterator[ParallelConfig]:
    model, gpus = facts.model, facts.machine.ranks
    experts = model.experts or (facts.teacher.experts if facts.teacher else 0)
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    most_stages = 1 if model.pipeline_obstacle else model.layers
    for tp, pp, cp in product(tp_sizes(model), divisors, divisors):
        if max(tp, cp) > node_gpus or pp > most_stages or gpus % (tp * pp * cp):
            continue
        for ep in divisors:
            if (experts or 1) % ep == 0:
                yield ParallelConfig(tp=tp, pp=pp, cp=cp, dp=gpus // (tp * pp * cp), ep=ep)


def _resolve_each(requested: Config, facts: Facts, most_gb: float) -> Iterator[Config]:
    """Without recomputation and with it. Neither, if the model's state alone takes too much."""
    for recompute in (False, True):
        # The model may not split this way, or the layout's padding may break packing.max_tokens.
        with suppress(UserError):
            config = resolve(with_settings(requested, {"trainer.recompute": recompute}), facts)
            if state_gb(config, facts.model, facts.teacher) > most_gb:
                return
            yield config


def _estimate_layout(
    requested: ParallelConfig,
    config: Config,
    facts: Facts,
    steps: StepLengths,
    simulations: dict[Planner, _Simulation],
) -> LayoutEstimate:
    parallel, step = config.parallel, steps.typical
    planner = make_planner(config, facts.model)
    if planner not in simulations:
        simulations[planner] = _simulate(config, planner, step, steps.heaviest)
    minibatch, updates = simulations[planner]
    time = time_step(config, facts, step, minibatch)
    flops = (1 + BACKWARD_COST) * sum(map(planner.cost.sample, step.lengths, step.targets))
    ideal_s = flops / (training_ranks(config) * rates_of(config).matmul)
    rollouts = WorstCase.of(config.algorithm.needs, facts.data).rollouts
    stages = estimate_memory(config, facts.model, planner, updates, rollouts, facts.teacher)
    return LayoutEstimate(
        tp=parallel.tp,
        pp=parallel.pp,
        cp=parallel.cp,
        dp=planner.dp,
        ep=parallel.ep,
        recompute=bool(config.trainer.recompute),
        memory_gb=max(stage.total for stage in stages),
        time_over_ideal=time.step_s / ideal_s,
        time=time,
        config=config,
        requested=requested,
    )


def _simulate(
    config: Config, planner: Planner, step: DrawnStep, heaviest: DrawnStep
) -> _Simulation:
    needs = config.algorithm.needs
    minibatch = plan_batch(config, planner, first_minibatch(needs, step))
    if needs.sampling:
        return _Simulation(minibatch, sampled_updates(config, planner, heaviest))
    with_longest = plan_batch(config, planner, heaviest)
    return _Simulation(minibatch, [minibatch.as_update, with_longest.as_update])
