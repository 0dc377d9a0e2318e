"""Completions as rows for people to read, in `completions/` and in wandb's table.

A group's owner writes its records. They travel to rank 0 only if they are to be shown.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nemo_like.collectives import gather_on_rank_0
from nemo_like.rewards.calling import Scored
from nemo_like.rollout.groups import Group, Scores

Record = dict[str, Any]

GROUPS_SHOWN = 2  # Of a training step.
# Validation and wandb's table add these later, so a reward's own columns must avoid them too.
_ADDED_COLUMNS = ("step", "decoding")


def make_records(
    row: int,
    columns: Mapping[str, Sequence[Any]],
    scores: Mapping[str, Scores],
    outcomes: Mapping[str, Scored],
) -> list[Record]:
    """One for each completion: the given columns, the scores, and what each reward has added."""
    size = len(columns["completion"])
    table: dict[str, Sequence[Any]] = {"row": [row] * size, **columns}
    for name, values in scores.items():
        table[name] = [None if np.isnan(value) else float(value) for value in values]
    for reward, outcome in outcomes.items():
        for key, details in outcome.details.items():
            table[f"rewards/{reward}/{key}"] = details
    reserved = {*table, *_ADDED_COLUMNS}
    for reward, outcome in outcomes.items():
        for name, extras in outcome.extras.items():
            column = f"logged/{name}" if name in reserved else name
            if column in table:  # Two rewards have logged columns of one name.
                column = f"logged/{reward}/{name}"
            table[column] = extras
    records: list[Record] = [{} for _ in range(size)]
    for name, cells in table.items():
        for record, cell in zip(records, cells, strict=False):  # A reward may log too few values.
            record[name] = cell
    return records


def gather_records(groups: Sequence[Group]) -> list[Record]:
    """On rank 0, the groups' records in order. The other ranks get none."""
    owned = {index: group.records for index, group in enumerate(groups) if group.records}
    by_index: dict[int, Sequence[Record]] = {}
    for share in gather_on_rank_0(owned):
        by_index |= share
    records: list[Record] = []
    for index in sorted(by_index):
        records += by_index[index]
    return records
