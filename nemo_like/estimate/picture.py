"""timeline.png: one step as it is simulated under each partition.

A figure for imbalance says how much time is lost. The picture shows which ranks wait, and when.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_like.planning.pipeline import Pass
from nemo_like.planning.workload import Plan, Workload

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"forward": "#8fbbe8", "backward": "#1f5c99", "idle": "#f3e3d3"}
_MOST_ROWS = 16  # Pipeline stages in a panel, unless two DP ranks already have more.
_GAP = 0.5  # Between DP ranks, in rows.


def draw_timelines(path: Path, title: str, work: Workload, plans: Mapping[str, Plan]) -> None:
    """One panel for each plan."""
    # Importing matplotlib writes its cache, and fails as a write does where no folder can take it.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    pp = work.pipeline.pp
    dp = len(next(iter(plans.values())))
    ranks_shown = min(dp, max(2, _MOST_ROWS // pp))
    ideal_time = work.ideal_time(sum(work.costs), dp)
    panel_inches = 0.55 + ranks_shown * max(0.22, min(0.12 * pp + 0.06, 1.5))
    figure = Figure(figsize=(11, 0.9 + panel_inches * len(plans)), layout="constrained")
    panels = figure.subplots(len(plans), sharex=True, squeeze=False)[:, 0]
    for axes, (name, plan) in zip(panels, plans.items(), strict=True):
        timelines = list(map(work.pipeline.timeline, work.durations_by_rank(plan)))
        _draw_panel(axes, name, timelines, ranks_shown, pp, ideal_time)

    label = "Estimated time over the ideal (dashed)"
    if pp > 1:
        label += "; one row for each pipeline stage, the first on top"
    if ranks_shown < dp:
        label += f"; the fastest and the {ranks_shown - 1} slowest of {dp} ranks"
    panels[-1].set_xlabel(label)
    panels[-1].set_xlim(0, 1.01 * max(map(work.step_time, plans.values())) / ideal_time)
    figure.suptitle(title, x=0.01, horizontalalignment="left")
    handles = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_panel(
    axes: "Axes",
    name: str,
    timelines: list[list[Pass]],
    ranks_shown: int,
    pp: int,
    ideal_time: float,
) -> None:
    """The slowest DP ranks, and the fastest one."""
    ends = [timeline[-1].end for timeline in timelines]
    slowest_first = sorted(range(len(ends)), key=ends.__getitem__, reverse=True)
    ranks = sorted([*slowest_first[: ranks_shown - 1], slowest_first[-1]])
    step_time = max(ends) / ideal_time
    middles = []
    for position, rank in enumerate(ranks):
        top = position * (pp + _GAP)
        middles.append(top + pp / 2)
        axes.broken_barh([(0, step_time)], (top, pp), facecolors=_COLOURS["idle"])
        for stage in range(pp):
            passes = [item for item in timelines[rank] if item.device == stage]
            _draw_passes(axes, passes, top + stage, ideal_time)
    axes.set_yticks(middles, [f"DP rank {rank}" for rank in ranks])
    axes.set_ylim(ranks_shown * (pp + _GAP) - _GAP, 0)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set_title(f"{name}: {step_time:.2f} x ideal", loc="left", fontsize=11)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _draw_passes(axes: "Axes", passes: list[Pass], top: float, ideal_time: float) -> None:
    spans = []
    colours = []
    for item in passes:
        spans.append((item.start / ideal_time, (item.end - item.start) / ideal_time))
        colours.append(_COLOURS["backward" if item.backward else "forward"])
    axes.broken_barh(spans, (top, 1), facecolors=colours, edgecolor="white", linewidth=0.3)
