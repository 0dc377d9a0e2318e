"""Ranking the parallel layouts of a number of GPUs by estimated step time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from nemo_like.config import Config
from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import UserError
from nemo_like.estimate.memory import Update, estimate_memory, stage_parameters
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.sizing import choose_sizes
from nemo_like.estimate.steps import Steps
from nemo_like.estimate.updates import grpo_updates, on_fewer_ranks
from nemo_like.models.families import Architecture
from nemo_like.models.layout import check_expert_layout, check_layout, split_layers, tp_sizes
from nemo_like.planning.pipeline import forget_schedules
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths

# Sending a byte takes as long as this many FLOPs: 400 TFLOP/s against 200 GB/s and 40 GB/s.
_IN_NODE, _BETWEEN_NODES, _NODE_GPUS = 2_000, 10_000, 8
ASSUMED_MEMORY_GB = 80
_BUDGET = 0.05  # Of the search: there are many layouts.
_SEARCHED_IN_FULL = 1024  # In samples x stages. A larger step gets no more search than this.


@dataclass(frozen=True)
class Layout:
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
        sizes = {name: getattr(self, name) for name in ("tp", "pp", "cp", "dp", "ep")}
        words = [f"parallel.{name}={size}" for name, size in sizes.items()]
        return " ".join([*words, f"trainer.recompute={str(self.recompute).lower()}"])


def settle(config: Config, model: Architecture, steps: Steps) -> Planner:
    """Check the layout, and fill in what training would."""
    check_layout(config.parallel, model)
    check_expert_layout(config.parallel, model)
    config.parallel.stage_layers = split_layers(config.parallel, model, steps.target_share)
    memory_gb = config.plan.memory_gb or ASSUMED_MEMORY_GB
    choose_sizes(config, model, steps.demand, memory_gb if config.device == "cuda" else None)
    return make_planner(config, model, steps.demand.longest)


def rank_layouts(config: Config, model: Architecture, steps: Steps, gpus: int) -> list[Layout]:
    """Every layout, with and without recomputation, the fastest first."""
    layouts = []
    for parallel in with_progress(list(_candidates(model, gpus)), "layouts"):
        simulated: dict[int, tuple[float, list[Update]]] = {}
        for recompute in (False, True):
            trial = copy.deepcopy(config)
            trial.parallel, trial.trainer.recompute = parallel, recompute
            try:
                planner = settle(trial, model, steps)
            except UserError:  # The model does not split this way, or its padding breaks the cap.
                continue
            max_tokens = planner.packing.max_tokens  # Recomputation may allow a larger microbatch.
            if max_tokens not in simulated:
                simulated[max_tokens] = _simulate(trial, planner, steps)
            compute, updates = simulated[max_tokens]
            time = compute * (4 / 3 if recompute else 1) + _sending_time(
                trial, model, planner, steps
            )
            stages = estimate_memory(trial, model, planner, updates, steps.demand.rollouts)
            sizes = parallel.tp, parallel.pp, parallel.cp, planner.dp, parallel.ep
            layouts.append(Layout(*sizes, recompute, max(stage.total for stage in stages), time))
        forget_schedules()
    return sorted(layouts, key=lambda layout: layout.time_over_ideal)


def _simulate(config: Config, planner: Planner, steps: Steps) -> tuple[float, list[Update]]:
    """The time of computing over the ideal, and the updates that set the memory.

    The first step stands for the usual ones, beside the one with the longest sample.
    """
    compute, ideal, updates = 0.0, 0.0, []
    for whole in (steps.planned[0], steps.heaviest):
        fewer, step = on_fewer_ranks(config, planner, whole)
        size = len(step.lengths) * planner.pipeline.pp
        budget = min(planner.budget, _BUDGET, _BUDGET * _SEARCHED_IN_FULL / size)
        plan, work = replace(fewer, budget=budget).plan(*step), fewer.workload(*step)
        compute += work.step_time(plan)
        ideal += work.ideal_time(sum(work.costs), fewer.dp)
        updates.append(Update(step, plan, step.lengths))
    if config.new_tokens:
        updates = grpo_updates(config, planner, steps.heaviest)
    return compute / ideal, updates


def _sending_time(config: Config, model: Architecture, planner: Planner, steps: Steps) -> float:
    """Over the ideal time of a step."""
    step, parallel = steps.planned[0], config.parallel
    cost = sum(map(planner.cost.sample, *step))
    split = parallel.tp * parallel.cp  # The planner's times are those of unsplit layers.
    return (
        split
        * _sending(config, model, step)
        / planner.workload([], []).ideal_time(cost, planner.dp)
    )


def _candidates(model: Architecture, gpus: int) -> Iterator[ParallelConfig]:
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    in_node = [size for size in divisors if size <= _NODE_GPUS]
    stages = [size for size in divisors if size <= model.layers]
    experts = [size for size in divisors if (model.experts or 1) % size == 0]
    for tp, pp, cp, ep in product(in_node, stages, in_node, experts):
        if tp in tp_sizes(model) and gpus % (tp * pp * cp) == 0:
            yield ParallelConfig(tp=tp, pp=pp, cp=cp, dp=gpus // (tp * pp * cp), ep=ep)


def _sending(config: Config, model: Architecture, step: BatchLengths) -> float:
    """One rank's communication in a step, in FLOPs of the same duration. None is overlapped."""
    parallel, size = config.parallel, 4 if config.precision == "fp32" else 2
    tp, pp, cp, dp, ep = parallel.tp, parallel.pp, parallel.cp, parallel.dp or 1, parallel.ep

    def gather(amount: float, ranks: int, span: int) -> float:
        """`span` is the number of neighbouring GPUs over which the group is spread."""
        return amount * (ranks - 1) / ranks * (_IN_NODE if span <= _NODE_GPUS else _BETWEEN_NODES)

    tokens = sum(step.lengths) / dp
    hidden = size * tokens * model.hidden / cp
    keys = size * tokens * model.head_dim * max(1, model.kv_heads // tp)
    layer = gather(8 * hidden, tp, tp) + gather(4 * keys, cp, tp * cp)
    layer += gather(4 * model.experts_per_token * hidden / tp, ep, ep)
    trained = max(stage_parameters(config, model, device).trained for device in (0, pp - 1))
    between_stages = gather(2 * hidden / tp, pp, tp * cp * dp * pp)
    update = gather((4 + size) * trained, cp * dp, tp * cp * dp)
    return layer * model.layers / pp + between_stages + update
