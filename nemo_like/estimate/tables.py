"""The tables of partitions and memory that task=plan prints. estimates.json has their figures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, fields
from operator import attrgetter
from typing import Any

from rich.console import Console
from rich.table import Table

from nemo_like.config import Config
from nemo_like.estimate.layouts import LayoutEstimate
from nemo_like.estimate.memory import StageMemory

_RANKS_SHOWN = 16


def show_partitions(summaries: Mapping[str, Mapping[str, Any]], chosen: str) -> None:
    """A column for each partition."""
    ranks = len(summaries[chosen]["max_seq_in_batch"])
    labels = ["time over ideal", "imbalance", "padding", "bubble", "microbatches"]
    labels += [f"max_seq_in_batch, rank {rank}" for rank in range(min(ranks, _RANKS_SHOWN))]
    header = [""]
    columns = [labels]
    for name, summary in summaries.items():
        header.append(f"{name} *" if name == chosen else name)
        column = [
            f"{summary['time_over_ideal']:.3f}",
            f"{summary['imbalance']:.3f}",
            f"{1 - summary['packing_efficiency']:.1%}",
            f"{summary['bubble']:.1%}",
            f"{summary['microbatches']:.1f}",
        ]
        for length in summary["max_seq_in_batch"][:_RANKS_SHOWN]:
            column.append(f"{length:,.0f}")
        columns.append(column)
    title = "Partitions: estimates, as means over the steps (* is in plan.json)"
    show_table(title, header, zip(*columns, strict=True))
    if ranks > _RANKS_SHOWN:
        print(f"estimates.json has all {ranks} ranks.")


def show_memory(config: Config, stages: Sequence[StageMemory]) -> None:
    assert config.parallel.stage_layers
    rows = []
    for stage, memory in enumerate(stages):
        row: list[object] = [stage, sum(config.parallel.stage_layers[stage :: config.parallel.pp])]
        for gb in (*astuple(memory), memory.total):
            row.append(f"{gb:.2f}")
        rows.append(row)
    title = f"Memory of one rank: estimates in GB, for {config.precision} on {config.device}"
    parts = [part.name for part in fields(StageMemory)]
    show_table(title, ["stage", "layers", *parts, "total"], rows)


def show_that_none_fits(layouts: Sequence[LayoutEstimate], room: str) -> None:
    print(f"\nNo layout is estimated to fit in {room}.")
    if layouts:
        smallest = min(layouts, key=attrgetter("memory_gb"))
        print(f"The smallest needs {smallest.memory_gb:.2f} GB a GPU: {smallest.overrides}")
    print("Use more GPUs, set lora.rank, or shorten the longest samples with data.max_length.")


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(name, justify="right" if name else "left")
    for row in rows:
        table.add_row(*map(str, row))
    print(f"\n{title}")
    Console(width=200).print(table)  # A narrow terminal must not cut the figures short.
