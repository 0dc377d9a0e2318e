"""The simulated timeline of one step under each partition.

A table says how large a pipeline's bubble is. The picture shows where it comes from.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_like.planning.pipeline import Pass
from nemo_like.planning.workload import Plan, Workload

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"forward": "#8fbbe8", "backward": "#1f5c99", "idle": "#f3e3d3"}
_ROWS = 16  # Devices in a panel, unless two DP ranks already have more.


def draw_timelines(path: Path, title: str, work: Workload, plans: Mapping[str, Plan]) -> None:
    # Importing matplotlib writes its cache, and fails as a write does where no folder can take it.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    pp, dp = work.pipeline.pp, len(next(iter(plans.values())))
    shown, ideal = min(dp, max(2, _ROWS // pp)), work.ideal_time(sum(work.costs), dp)
    height = 0.55 + shown * max(0.22, min(0.12 * pp + 0.06, 1.5))
    figure = Figure(figsize=(11, 0.9 + height * len(plans)), layout="constrained")
    panels = figure.subplots(len(plans), sharex=True, squeeze=False)[:, 0]
    for axes, (name, plan) in zip(panels, plans.items(), strict=True):
        timelines = [work.pipeline.timeline(rank) for rank in work.durations_by_rank(plan)]
        end = max(timeline[-1].end for timeline in timelines)
        by_time = sorted(range(dp), key=lambda rank: -timelines[rank][-1].end)
        ranks = sorted(by_time[: shown - 1] + by_time[-1:])
        for place, rank in enumerate(ranks):
            _draw_rank(axes, timelines[rank], place * (pp + 0.5), pp, end, ideal)
        middles = [place * (pp + 0.5) + pp / 2 for place in range(shown)]
        axes.set_yticks(middles, [f"DP rank {rank}" for rank in ranks])
        axes.set_ylim(shown * (pp + 0.5) - 0.5, 0)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_title(f"{name}: {end / ideal:.2f} x ideal", loc="left", fontsize=11)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlim(0, 1.01 * max(map(work.step_time, plans.values())) / ideal)
    note = "; one row for each pipeline stage, the first on top" if pp > 1 else ""
    note += f"; the fastest and the {shown - 1} slowest of {dp} ranks" if shown < dp else ""
    panels[-1].set_xlabel(f"Estimated time over the ideal (dashed){note}")
    figure.suptitle(title, x=0.01, horizontalalignment="left")
    handles = [Patch(color=colour, label=label) for label, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_rank(
    axes: "Axes", passes: list[Pass], top: float, pp: int, end: float, unit: float
) -> None:
    axes.broken_barh([(0, end / unit)], (top, pp), facecolors=_COLOURS["idle"])
    for device in range(pp):
        own = [item for item in passes if item.device == device]
        axes.broken_barh(
            [(item.start / unit, (item.end - item.start) / unit) for item in own],
            (top + device, 1),
            facecolors=[_COLOURS["backward" if item.backward else "forward"] for item in own],
            edgecolor="white",
            linewidth=0.3,
        )
