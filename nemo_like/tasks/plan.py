"""`task=plan`: what a run would do on any number of GPUs, from the data and config.json alone."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table

from nemo_like.config import Config
from nemo_like.errors import RunError, UserError
from nemo_like.estimate.layouts import ASSUMED_MEMORY_GB, Layout, rank_layouts, settle
from nemo_like.estimate.memory import StageMemory, Update, estimate_memory
from nemo_like.estimate.picture import draw_timelines
from nemo_like.estimate.progress import with_progress
from nemo_like.estimate.sizing import Demand, memory_advice
from nemo_like.estimate.steps import Steps, load_steps
from nemo_like.estimate.updates import grpo_updates
from nemo_like.planning.partitions import BY_COUNT
from nemo_like.planning.planner import Planner
from nemo_like.planning.workload import BatchLengths, Plan
from nemo_like.runtime.hardware import choose_precision
from nemo_like.runtime.run_dir import enter_run_dir
from nemo_like.runtime.world import find_world
from nemo_like.storage import replace_text
from nemo_like.tasks import TaskFolders
from nemo_like.training.job import load_source

_USABLE = 0.9  # The rest of a GPU is for CUDA, NCCL and fragmentation.
_LAYOUTS_SHOWN, _RANKS_SHOWN = 8, 16


def run(config: Config) -> TaskFolders | None:
    if (world := find_world()) and world.rank:
        return None
    config = _for_the_target(config)
    source = load_source(config, weights=False)
    model, steps = source.architecture, load_steps(config, source)
    unsettled, parallel = copy.deepcopy(config), config.parallel
    planner = settle(config, model, steps)
    run_dir = enter_run_dir(config.run_dir)
    sizes = {name: getattr(parallel, name) for name in ("dp", "pp", "vpp", "tp", "cp", "ep")}
    layout = ", ".join(f"{k.upper()}={v}" for k, v in sizes.items() if v > 1 or k in ("dp", "pp"))
    print(
        f"Planning {len(steps.planned)} of {steps.in_run} steps (plan.steps) at {layout}, with up "
        f"to {planner.packing.max_tokens:,} tokens a microbatch"
        + (" and recomputation." if config.trainer.recompute else "."),
        flush=True,
    )
    plans: dict[str, list[Plan]] = {name: [] for name in [*reversed(BY_COUNT), "balanced"]}
    for step in with_progress(steps.planned, "steps"):
        for name in plans:
            plans[name].append(replace(planner, partition=name).plan(*step))
    chosen = plans[planner.partition]
    partitions = {name: _summarise(planner, steps.planned, plans[name]) for name in plans}
    _show_partitions(partitions, planner.partition)
    updates = _updates(config, planner, steps, chosen)
    memory = estimate_memory(config, model, planner, updates, steps.demand.rollouts)
    _show_memory(config, memory, steps.demand)
    estimates: dict[str, Any] = {
        "partitions": partitions,
        "memory_gb": [asdict(stage) | {"total": stage.total} for stage in memory],
    }
    if config.plan.gpus and config.plan.memory_gb:
        layouts = rank_layouts(unsettled, model, steps, config.plan.gpus)
        fitting = _fitting(layouts, config.plan.gpus, config.plan.memory_gb)
        estimates["layouts"] = [asdict(layout) for layout in fitting]
    lengths = [
        [[[step.lengths[index] for index in members] for members in rank] for rank in plan]
        for step, plan in zip(steps.planned, chosen, strict=True)
    ]
    first = steps.planned[0]
    try:
        replace_text(run_dir / "plan.json", json.dumps({"steps": lengths}))
        replace_text(run_dir / "estimates.json", json.dumps(estimates, indent=2))
        draw_timelines(
            run_dir / "timeline.png",
            f"Step 1, simulated: {len(first.lengths):,} samples at {layout}",
            planner.workload(*first),
            {name: plans[name][0] for name in plans},
        )
    except OSError as error:
        raise RunError(
            f"Could not write the plan's files in {run_dir} ({error}). If the disk is full or "
            "read-only, make room or choose another run_dir."
        ) from None
    print(f"\nWrote plan.json, estimates.json and timeline.png in {run_dir}")
    return TaskFolders(run_dir)


def _updates(config: Config, planner: Planner, steps: Steps, plans: Sequence[Plan]) -> list[Update]:
    """Those that may set the peak of memory."""
    if config.new_tokens:
        return grpo_updates(config, planner, steps.heaviest)
    pairs = list(zip(steps.planned, plans, strict=True))
    if steps.heaviest not in steps.planned:
        pairs.append((steps.heaviest, planner.plan(*steps.heaviest)))
    return [Update(step, plan, step.lengths) for step, plan in pairs]


def _for_the_target(config: Config) -> Config:
    """Automatic values are those of the GPUs to be booked, not of this machine."""
    config = copy.deepcopy(config)
    gpus, parallel = config.plan.gpus, config.parallel
    if (gpus is None) != (config.plan.memory_gb is None):
        raise UserError("plan.gpus and plan.memory_gb rank the layouts together. Set both.")
    parallel.dp = parallel.dp or max(1, (gpus or 1) // parallel.replica_size)
    if config.device == "cpu":
        config.precision = choose_precision(config.precision, "cpu")
    else:
        config.device = "cuda"
        config.precision = "bf16" if config.precision == "auto" else config.precision
    return config


def _summarise(
    planner: Planner, steps: Sequence[BatchLengths], plans: Sequence[Plan]
) -> dict[str, Any]:
    """Means over the steps. Times are summed first, so that a long step counts for more."""
    rows, longest, ideals = [], [], []
    for step, plan in zip(steps, plans, strict=True):
        rows.append(planner.metrics(plan, *step))
        ideals.append(sum(map(planner.cost.sample, *step)))
        samples = ([step.lengths[index] for part in rank for index in part] for rank in plan)
        longest.append([max(lengths, default=0) for lengths in samples])
    summary: dict[str, Any] = {
        name.removeprefix("plan/"): fmean(row[name] for row in rows) for name in rows[0]
    }
    summary["time_over_ideal"] = fmean([row["plan/time_over_ideal"] for row in rows], ideals)
    summary["max_seq_in_batch"] = [fmean(rank) for rank in zip(*longest, strict=True)]
    return summary


def _show_partitions(partitions: dict[str, dict[str, Any]], chosen: str) -> None:
    found = list(partitions.values())
    rows = [
        ["time over ideal", *(f"{one['time_over_ideal']:.3f}" for one in found)],
        ["imbalance", *(f"{one['imbalance']:.3f}" for one in found)],
        ["padding", *(f"{1 - one['packing_efficiency']:.1%}" for one in found)],
        ["bubble", *(f"{one['bubble']:.1%}" for one in found)],
        ["microbatches", *(f"{one['microbatches']:.1f}" for one in found)],
    ]
    ranks = list(zip(*(one["max_seq_in_batch"] for one in found), strict=True))
    for rank, lengths in enumerate(ranks[:_RANKS_SHOWN]):
        rows.append([f"max_seq_in_batch, rank {rank}", *(f"{n:,.0f}" for n in lengths)])
    header = ["", *(name + " *" * (name == chosen) for name in partitions)]
    _show("Partitions: estimates, as means over the steps (* is in plan.json)", header, rows)
    if len(ranks) > _RANKS_SHOWN:
        print(f"estimates.json has all {len(ranks)} ranks.")


def _show_memory(config: Config, memory: Sequence[StageMemory], demand: Demand) -> None:
    layers, pp = config.parallel.stage_layers or [], config.parallel.pp
    rows = (
        [device, sum(layers[device::pp]), *(f"{gb:.2f}" for gb in (*vars(s).values(), s.total))]
        for device, s in enumerate(memory)
    )
    title = f"Memory of one rank: estimates in GB, for {config.precision} on {config.device}"
    _show(title, ["stage", "layers", *vars(memory[0]), "total"], rows)
    memory_gb = config.plan.memory_gb or ASSUMED_MEMORY_GB
    if config.device == "cuda" and max(stage.total for stage in memory) > _USABLE * memory_gb:
        print(f"This does not fit in {_USABLE:.0%} of {memory_gb:g} GB (plan.memory_gb).")
        print(memory_advice(config, demand))


def _fitting(layouts: Sequence[Layout], gpus: int, memory_gb: float) -> list[Layout]:
    """Also shows them. A layout recomputes only if it has to."""
    fastest: dict[tuple[int, ...], Layout] = {}
    for layout in layouts:
        if layout.memory_gb <= _USABLE * memory_gb:
            fastest.setdefault((layout.tp, layout.pp, layout.cp, layout.ep), layout)
    fitting, room = list(fastest.values()), f"{_USABLE:.0%} of {gpus} x {memory_gb:g} GB"
    if not fitting:
        least = min(layouts, key=lambda layout: layout.memory_gb, default=None)
        print(f"\nNo layout is estimated to fit in {room}.")
        if least:
            print(f"The smallest needs {least.memory_gb:.2f} GB a GPU: {least.overrides}")
        print("Use more GPUs, set lora.rank, or shorten the longest samples with data.max_length.")
        return []
    rows = (
        [
            *(one.tp, one.pp, one.cp, one.dp, one.ep, "yes" if one.recompute else "no"),
            *(f"{one.memory_gb:.1f}", f"{one.time_over_ideal:.2f}"),
        ]
        for one in fitting[:_LAYOUTS_SHOWN]
    )
    header = ["tp", "pp", "cp", "dp", "ep", "recompute", "peak GB", "time over ideal"]
    _show(f"The fastest of {len(fitting)} layouts that fit in {room}: estimates", header, rows)
    print(f"For the first: {fitting[0].overrides}")
    return fitting


def _show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(name, justify="right" if name else "left")
    for row in rows:
        table.add_row(*map(str, row))
    print(f"\n{title}")
    Console(width=200).print(table)  # A narrow terminal must not cut the figures short.
