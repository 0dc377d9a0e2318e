"""What a run would do on GPUs that are yet to be booked: the work of task=plan.

It plans the run's first steps with each partition, estimates their time and memory, and ranks the
other layouts and the splits between training and servers. The results are printed as they come, and
then written to the run directory.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from nemo_like.config import Config
from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import RunError
from nemo_like.estimate import tables, time_tables
from nemo_like.estimate.assumptions import assumptions
from nemo_like.estimate.decoders import check_server_size
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import gpu_memory_gb
from nemo_like.estimate.layouts import LayoutEstimate, fitting_layouts, rank_layouts
from nemo_like.estimate.memory import PlannedUpdate, estimate_memory
from nemo_like.estimate.picture import draw_timelines
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.resolve import resolve
from nemo_like.estimate.sizing import memory_advice
from nemo_like.estimate.splits import rank_splits
from nemo_like.estimate.step_time import StepTime, time_step
from nemo_like.estimate.steps import (
    DrawnStep,
    PairLengths,
    StepLengths,
    with_expected_completions,
)
from nemo_like.estimate.updates import as_items, first_minibatch, plan_batch, sampled_updates
from nemo_like.estimate.worst_case import WorstCase
from nemo_like.planning.partitions import BY_COUNT
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths, Plan
from nemo_like.storage import replace_text

_USABLE = 0.9  # The rest of a GPU is for CUDA, NCCL and fragmentation.
_PARTITIONS = (*reversed(BY_COUNT), "balanced")  # From the simplest to the best.


class Forecast:
    """Making one refuses the settings that a run would refuse. `report` does the slow work."""

    def __init__(self, requested: Config, facts: Facts, steps: StepLengths) -> None:
        check_server_size(requested, facts.model)
        self._requested = requested
        self._facts = facts
        self._steps = steps
        self._expected_steps = with_expected_completions(requested, steps)
        self._room_gb = _USABLE * gpu_memory_gb(requested.plan)
        self._config = resolve(requested, facts)
        planner = make_planner(self._config, facts.model)
        self._planner, self._heaviest = as_items(self._config, planner, steps.heaviest)
        self._items = [as_items(self._config, planner, step)[1] for step in steps.first_steps]

    def report(self, run_dir: Path) -> None:
        self._announce()
        plans = self._plan_with_each_partition()
        estimates: dict[str, Any] = {
            "partitions": self._compare_partitions(plans),
            "memory_gb": self._estimate_memory(plans[self._planner.partition]),
            "time": self._estimate_time(),
        }
        if self._config.plan.gpus:
            layouts = self._rank_layouts()
            estimates["layouts"] = [layout.figures(self._expected_steps) for layout in layouts]
            if self._config.algorithm.needs.sampling and not self._config.rollout.urls:
                estimates["splits"] = self._rank_splits(layouts)
        estimates["assumptions"] = assumptions(self._config, self._facts)
        time_tables.show_assumptions(estimates["assumptions"])
        try:
            self._write(run_dir, plans, estimates)
        except OSError as error:
            raise RunError(
                f"Could not write the plan's files in {run_dir} ({error}). If the disk is full or "
                "read-only, make room or choose another run_dir."
            ) from None
        print(f"\nWrote plan.json, estimates.json and timeline.png in {run_dir}")

    def _announce(self) -> None:
        text = (
            f"Planning {len(self._steps.first_steps)} of {self._steps.steps_in_run} steps "
            f"(plan.steps) at {_layout_name(self._config.parallel)}, with up to "
            f"{self._planner.packing.max_tokens:,} tokens a microbatch"
        )
        if self._config.trainer.recompute:
            text += " and recomputation"
        print(f"{text}.", flush=True)

    def _plan_with_each_partition(self) -> dict[str, list[Plan]]:
        plans: dict[str, list[Plan]] = {name: [] for name in _PARTITIONS}
        for step in with_progress(self._items, "steps"):
            for name in _PARTITIONS:
                plans[name].append(replace(self._planner, partition=name).plan(*step))
        return plans

    def _compare_partitions(self, plans: dict[str, list[Plan]]) -> dict[str, dict[str, Any]]:
        summaries = {}
        for name in _PARTITIONS:
            summaries[name] = _summarise(
                self._planner, self._steps.first_steps, self._items, plans[name]
            )
        tables.show_partitions(summaries, self._planner.partition)
        return summaries

    def _estimate_memory(self, plans: Sequence[Plan]) -> list[dict[str, float]]:
        config, facts = self._config, self._facts
        worst_case = WorstCase.of(config.algorithm.needs, facts.data)
        updates = self._heaviest_updates(plans)
        stages = estimate_memory(
            config, facts.model, self._planner, updates, worst_case.rollouts, facts.teacher
        )
        tables.show_memory(config, stages)
        memory_gb = facts.machine.memory_gb
        if memory_gb and max(stage.total for stage in stages) > _USABLE * memory_gb:
            print(f"This does not fit in {_USABLE:.0%} of {memory_gb:g} GB (plan.memory_gb).")
            print(memory_advice(config, facts.model, worst_case))
        return [asdict(stage) | {"total": stage.total} for stage in stages]

    def _heaviest_updates(self, plans: Sequence[Plan]) -> list[PlannedUpdate]:
        """Those that may set the peak of memory."""
        heaviest = self._steps.heaviest
        if self._config.algorithm.needs.sampling:
            return sampled_updates(self._config, self._planner, heaviest)
        updates = []
        for step, items, plan in zip(self._steps.first_steps, self._items, plans, strict=True):
            updates.append(PlannedUpdate(items, plan, step.lengths))
        if heaviest not in self._steps.first_steps:
            plan = self._planner.plan(*self._heaviest)
            updates.append(PlannedUpdate(self._heaviest, plan, heaviest.lengths))
        return updates

    def _estimate_time(self) -> dict[str, float]:
        """The mean over the planned steps."""
        config, facts, steps = self._config, self._facts, self._expected_steps
        planner = make_planner(config, facts.model)
        times = []
        for step in with_progress(steps.first_steps, "steps' times"):
            minibatch = plan_batch(config, planner, first_minibatch(config.algorithm.needs, step))
            times.append(time_step(config, facts, step, minibatch))
        time = StepTime.mean(times)
        time_tables.show_time(config, facts, time, steps)
        return {"steps": steps.steps_in_run, **time.figures(steps)}

    def _rank_layouts(self) -> list[LayoutEstimate]:
        """Those that fit, the fastest first."""
        steps = self._expected_steps
        layouts = rank_layouts(self._requested, self._facts, steps, self._room_gb)
        fitting = fitting_layouts(layouts, self._room_gb)
        memory_gb = gpu_memory_gb(self._config.plan)
        room = f"{_USABLE:.0%} of {self._facts.machine.ranks} x {memory_gb:g} GB"
        if fitting:
            time_tables.show_layouts(fitting, room, steps)
        else:
            tables.show_that_none_fits(layouts, room)
        return fitting

    def _rank_splits(self, layouts: list[LayoutEstimate]) -> list[dict[str, Any]]:
        steps = self._expected_steps
        splits = rank_splits(self._requested, self._facts, steps, self._room_gb, layouts)
        time_tables.show_splits(self._requested, splits, steps)
        return [split.figures(steps) for split in splits]

    def _write(
        self, run_dir: Path, plans: dict[str, list[Plan]], estimates: dict[str, Any]
    ) -> None:
        steps = self._steps.first_steps
        lengths = list(map(_as_lengths, steps, plans[self._planner.partition]))
        replace_text(run_dir / "plan.json", json.dumps({"steps": lengths}))
        replace_text(run_dir / "estimates.json", json.dumps(estimates, indent=2))
        layout = _layout_name(self._config.parallel)
        draw_timelines(
            run_dir / "timeline.png",
            f"Step 1, simulated: {len(steps[0].lengths):,} samples at {layout}",
            self._planner.workload(*self._items[0]),
            {name: plans[name][0] for name in plans},
        )


def _layout_name(parallel: ParallelConfig) -> str:
    words = [f"DP={parallel.dp}", f"PP={parallel.pp}"]
    others = {"VPP": parallel.vpp, "TP": parallel.tp, "CP": parallel.cp, "EP": parallel.ep}
    for name, size in others.items():
        if size > 1:
            words.append(f"{name}={size}")
    return ", ".join(words)


def _as_lengths(step: DrawnStep, plan: Plan) -> list[list[list[int]]]:
    """The plan with each sample's length in place of its index, and with a pair's two lengths."""
    size = 2 if isinstance(step, PairLengths) else 1
    ranks = []
    for rank in plan:
        microbatches = []
        for microbatch in rank:
            by_item = [step.lengths[size * index : size * (index + 1)] for index in microbatch]
            microbatches.append(list(chain.from_iterable(by_item)))
        ranks.append(microbatches)
    return ranks


def _summarise(
    planner: Planner,
    steps: Sequence[DrawnStep],
    items_by_step: Sequence[BatchLengths],
    plans: Sequence[Plan],
) -> dict[str, Any]:
    """The means of the plans' metrics over the steps."""
    values: dict[str, list[float]] = {}
    step_costs = []
    longest_by_rank: dict[int, list[int]] = {}
    for step, items, plan in zip(steps, items_by_step, plans, strict=True):
        for name, value in planner.metrics(plan, *items).items():
            values.setdefault(name.removeprefix("plan/"), []).append(value)
        step_costs.append(sum(planner.workload(*items).costs))
        for rank, microbatches in enumerate(_as_lengths(step, plan)):
            longest = max(chain.from_iterable(microbatches), default=0)
            longest_by_rank.setdefault(rank, []).append(longest)
    summary: dict[str, Any] = {name: fmean(values[name]) for name in values}
    # This mean is weighted, so that a long step counts for more.
    summary["time_over_ideal"] = fmean(values["time_over_ideal"], step_costs)
    summary["max_seq_in_batch"] = list(map(fmean, longest_by_rank.values()))
    return summary
