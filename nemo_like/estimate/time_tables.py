"""The tables of times and GPU-hours that task=plan prints. estimates.json has their figures."""

import textwrap
from collections.abc import Sequence

from nemo_like.config import Config
from nemo_like.estimate.assumptions import gpu_name
from nemo_like.estimate.decoders import decoders_of
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import training_ranks
from nemo_like.estimate.layouts import LayoutEstimate
from nemo_like.estimate.memory import GB
from nemo_like.estimate.splits import SplitEstimate
from nemo_like.estimate.step_time import StepTime
from nemo_like.estimate.steps import StepLengths
from nemo_like.estimate.tables import show_table

_LAYOUTS_SHOWN = 8
_LAYOUT_HEADER = ("tp", "pp", "cp", "dp", "ep", "recompute")
_LINE_WIDTH = 100


def show_time(config: Config, facts: Facts, time: StepTime, steps: StepLengths) -> None:
    parts = {
        "sending weights to the servers": time.weight_update_s,
        "generation": time.generation_s,
        "old and reference logprobs": time.logprobs_s,
        "teacher": time.teacher_s,
        "forward and backward": time.training_s,
        "optimizer": time.optimizer_s,
        "whole step, with overlap" if time.staleness else "whole step": time.step_s,
        "reference, once for each step's pairs": time.reference_s,
    }
    rows = [(name, _number(seconds)) for name, seconds in parts.items() if seconds]
    title = f"Time on {time.gpus:,} x {gpu_name(config.plan)}: estimates, as means over the steps"
    show_table(title, ["", "seconds"], rows)
    hours = time.hours(steps)
    print(
        f"The run's {steps.steps_in_run:,} step(s) take about {_number(hours)} hours, or "
        f"{_number(hours * time.gpus)} GPU-hours."
    )
    step_rows = len(facts.data.longest_rows)
    if step_rows < config.trainer.batch_size:
        print(
            f"A step has only the {step_rows:,} row(s) that there are, and not "
            f"trainer.batch_size={config.trainer.batch_size}. Plan with all of the job's rows."
        )
    if config.plan.gpus and training_ranks(config) != facts.machine.ranks:
        print(
            f"This layout trains on {training_ranks(config):,} GPU(s), while plan.gpus has "
            f"{facts.machine.ranks:,} for training."
        )
    if config.algorithm.needs.sampling:
        _show_decoding(config, facts, time)


def _show_decoding(config: Config, facts: Facts, time: StepTime) -> None:
    decoders = decoders_of(config, facts)
    if not decoders.has_room:
        print(
            "The model with the KV cache of the longest sample does not fit on a server's GPUs, "
            "so these times fail. Raise rollout.tp."
        )
        return
    kind = "server(s)" if config.rollout.uses_servers else "replica(s)"
    print(
        f"The busiest of {decoders.count:,} {kind} decodes about {time.decoding_at_once:,} of its "
        f"{time.completions_per_decoder:,} sequences at once, with up to "
        f"{decoders.cache_bytes / GB:.1f} GB of KV cache on each GPU."
    )


def show_layouts(fitting: Sequence[LayoutEstimate], room: str, steps: StepLengths) -> None:
    header = [*_LAYOUT_HEADER, "peak GB", "step s", "hours", "GPU-hours"]
    samples = fitting[0].time.generation_s > 0
    if samples:
        header += ["generation s", "at once"]
    rows = []
    for layout in fitting[:_LAYOUTS_SHOWN]:
        time = layout.time
        hours = time.hours(steps)
        row = [*_layout_cells(layout), f"{layout.memory_gb:.1f}"]
        row += map(_number, (time.step_s, hours, hours * time.gpus))
        if samples:
            row += [_number(time.generation_s), str(time.decoding_at_once)]
        rows.append(row)
    title = f"The fastest of {len(fitting)} layouts that fit in {room}: estimates of a typical step"
    show_table(title, header, rows)
    print(f"For the first: {fitting[0].overrides}")


def show_splits(requested: Config, splits: Sequence[SplitEstimate], steps: StepLengths) -> None:
    gpus, node_gpus = requested.plan.gpus, requested.plan.node_gpus
    assert gpus
    if gpus > node_gpus and gpus % node_gpus:
        print(f"\nServers are compared only on whole nodes, of plan.node_gpus={node_gpus}.")
        return
    if not any(split.servers for split in splits):
        print("\nNo split of these GPUs between training and servers is estimated to fit.")
        return
    header = ["servers a node", *_LAYOUT_HEADER, "training s", "generation s", "at once"]
    header += ["step s", "overlapped", "GPU-hours"]
    rows = []
    for split in splits:
        time = split.in_turns
        row = [f"{split.servers} x {split.server_tp} GPU" if split.servers else "none"]
        row += [*_layout_cells(split.layout), _number(time.trainer_s), _number(time.generation_s)]
        row += [str(time.decoding_at_once), _number(time.step_s)]
        row.append(_number(split.overlapped.step_s) if split.overlapped else "")
        row.append(_number(split.best.hours(steps) * time.gpus))
        rows.append(row)
    title = "Dividing the GPUs between training and servers: estimates of a typical step"
    show_table(title, header, rows)
    fresh = min(splits, key=lambda split: split.in_turns.step_s)
    _advise(requested, "with fresh rollouts", fresh, fresh.in_turns)
    fastest = min(splits, key=lambda split: split.best.step_s)
    if fastest.overlapped:
        _advise(requested, "with overlap", fastest, fastest.overlapped)
    elif any(split.overlapped for split in splits):
        print("Servers that overlap with training would be no faster.")


def _advise(requested: Config, kind: str, split: SplitEstimate, time: StepTime) -> None:
    overrides = split.overrides(requested, time)
    print(f"The fastest {kind}, at {_number(time.step_s)} s a step: {overrides}")


def show_assumptions(assumptions: Sequence[str]) -> None:
    print("\nAll figures are estimates, so time a few steps before you book much. They assume:")
    for text in assumptions:
        print(textwrap.fill(text, _LINE_WIDTH, initial_indent="- ", subsequent_indent="  "))


def _layout_cells(layout: LayoutEstimate) -> list[str]:
    sizes = layout.tp, layout.pp, layout.cp, layout.dp, layout.ep
    return [*map(str, sizes), "yes" if layout.recompute else "no"]


def _number(value: float) -> str:
    """Three digits are already more than an estimate knows."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
