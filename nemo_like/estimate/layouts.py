"""Ranking the parallel layouts of a number of GPUs by their estimated step time.

Each layout is resolved as a run with it would be, so it is judged with its own microbatch size.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import NamedTuple

from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import UserError
from nemo_like.estimate.communication import NODE_GPUS, communication_time
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.memory import PlannedUpdate, estimate_memory, state_gb
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.repeated_work import repeated_share
from nemo_like.estimate.resolve import resolve
from nemo_like.estimate.steps import StepLengths
from nemo_like.estimate.updates import as_items, on_fewer_ranks, sampled_updates
from nemo_like.estimate.worst_case import WorstCase
from nemo_like.models.layout import tp_sizes
from nemo_like.planning.pipeline import forget_schedules
from nemo_like.planning.planner import Planner

_SEARCH_BUDGET = 0.05  # It is small because there are many layouts.
_SEARCHED_IN_FULL = 1024  # In samples x stages. A larger step gets no more search than this.
_RECOMPUTE_SLOWDOWN = 4 / 3


@dataclass(frozen=True)
class LayoutEstimate:
    tp: int
    pp: int
    cp: int
    dp: int
    ep: int
    recompute: bool
    memory_gb: float  # Of the fullest stage.
    time_over_ideal: float

    @property
    def overrides(self) -> str:
        return (
            f"parallel.tp={self.tp} parallel.pp={self.pp} parallel.cp={self.cp} "
            f"parallel.dp={self.dp} parallel.ep={self.ep} "
            f"trainer.recompute={str(self.recompute).lower()}"
        )


class _Simulation(NamedTuple):
    time_over_ideal: float  # Of computing.
    updates: list[PlannedUpdate]  # Those that set the memory.


def rank_layouts(
    requested: Config, facts: Facts, steps: StepLengths, room_gb: float
) -> list[LayoutEstimate]:
    """Layouts of the machine's ranks, with and without recomputation, the fastest first.

    Among them are all that fit in `room_gb`, and the smallest.
    """
    candidates = list(_candidates(facts))
    layouts = []
    smallest_gb = math.inf
    simulations: dict[Planner, _Simulation] = {}
    for parallel in with_progress(candidates, "layouts"):
        if parallel.ep == 1:  # Only the layouts that differ in EP alone can share a simulation.
            simulations.clear()
            forget_schedules()
        candidate = replace(requested, parallel=parallel)
        for config in _resolve_each(candidate, facts, max(room_gb, smallest_gb)):
            layouts.append(_estimate_layout(config, facts, steps, simulations))
            smallest_gb = min(smallest_gb, layouts[-1].memory_gb)
    return sorted(layouts, key=attrgetter("time_over_ideal"))


def _candidates(facts: Facts) -> Iterator[ParallelConfig]:
    model, gpus = facts.model, facts.machine.ranks
    experts = model.experts or (facts.teacher.experts if facts.teacher else 0)
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    most_stages = 1 if model.pipeline_obstacle else model.layers
    for tp, pp, cp in product(tp_sizes(model), divisors, divisors):
        if max(tp, cp) > NODE_GPUS or pp > most_stages or gpus % (tp * pp * cp):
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
    config: Config, facts: Facts, steps: StepLengths, simulations: dict[Planner, _Simulation]
) -> LayoutEstimate:
    parallel = config.parallel
    planner = make_planner(config, facts.model)
    if planner not in simulations:
        simulations[planner] = _simulate(config, planner, steps)
    time, updates = simulations[planner]
    _, first_step = as_items(config, planner, steps.first_steps[0])
    time *= 1 + repeated_share(facts.model, parallel, planner.cost, first_step)
    if config.trainer.recompute:
        time *= _RECOMPUTE_SLOWDOWN
    time += communication_time(config, facts.model, planner, first_step)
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
        time_over_ideal=time,
    )


def _simulate(config: Config, planner: Planner, steps: StepLengths) -> _Simulation:
    """The first step stands for the usual ones, beside the one with the longest sample."""
    needs = config.algorithm.needs
    time = ideal_time = 0.0
    updates = []
    for whole_step in (steps.first_steps[0], steps.heaviest):
        stand_in, samples = on_fewer_ranks(needs, planner, whole_step)
        stand_in, step = as_items(config, stand_in, samples)
        size = len(step.lengths) * planner.pipeline.pp
        budget = min(planner.budget, _SEARCH_BUDGET, _SEARCH_BUDGET * _SEARCHED_IN_FULL / size)
        plan = replace(stand_in, budget=budget).plan(*step)
        work = stand_in.workload(*step)
        time += work.step_time(plan)
        ideal_time += work.ideal_time(sum(work.costs), stand_in.dp)
        updates.append(PlannedUpdate(step, plan, samples.lengths))
    if needs.sampling:
        updates = sampled_updates(config, planner, steps.heaviest)
    return _Simulation(time / ideal_time, updates)
