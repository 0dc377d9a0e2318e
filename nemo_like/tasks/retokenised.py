"""Resuming a run of format 1 whose rows this release tokenises differently.

That format knows its data only by a hash of the tokens, which a corrected tokenisation changes. So
the files count as the same if none was written after the checkpoint.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_like.data.dataset import Dataset
from nemo_like.data.order import EpochOrder
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import STATE, RunState
from nemo_like.tasks.job import Job

logger = logging.getLogger(__name__)


def with_new_samples(job: Job, saved: RunState, checkpoint: Path) -> RunState:
    """The same place in the data, now that a row may make several samples."""
    saved_at = (checkpoint / STATE).stat().st_mtime
    for path in job.corpus.train_files:
        if path.stat().st_mtime > saved_at:
            raise UserError(
                f"data.train is not the data that {checkpoint} was trained with: its tokens "
                f"differ, and {path} was written later. Restore it, or use a new run_dir. If it "
                f"was only copied, say so with `touch {checkpoint / STATE}`."
            )
    logger.info("The run goes on with its rows as this release reads them; see CHANGELOG.md.")
    data = job.corpus.train
    starts = list(range(len(data))) if saved.settings["data.split_turns"] else _row_starts(data)
    epoch, taken = divmod(saved.position, len(starts))
    order = EpochOrder(epoch, saved.settings["data.shuffle"], saved.settings["seed"])
    pending = [row for row in saved.pending if row < len(starts)]
    if not taken:
        return replace(saved, position=epoch * len(data), pending=[])
    if len(starts) == len(data):
        return replace(saved, pending=pending[: len(data) - taken])
    rows = pending + order.rows(len(starts))[taken + len(pending) :].tolist()
    ends = [*starts[1:], len(data)]
    samples = [sample for row in rows for sample in range(starts[row], ends[row])]
    return replace(saved, position=(epoch + 1) * len(data) - len(samples), pending=samples)


def _row_starts(data: Dataset) -> list[int]:
    """The samples of a row follow each other and share an origin. So do those of its copy."""
    origins, contents = np.array(data.index["origin"]), np.array(data.index["content"])
    starts = [0]
    for sample in range(1, len(data)):
        if origins[sample] != origins[starts[-1]] or contents[sample] == contents[starts[-1]]:
            starts.append(sample)
    return starts
