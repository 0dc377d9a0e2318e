"""Resuming a run of format 1 whose rows this release tokenises differently.

That format knows its data only by a hash of the tokens, which a corrected tokenisation changes. So
the rows are compared with those in the run's cache or, failing that, the files' times decide.
"""

import json
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_like.data.store.dataset import ENTRY, Dataset
from nemo_like.data.store.order import EpochOrder
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import STATE, RunState
from nemo_like.training.inputs import cache_folder
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

_ENTRY = np.dtype(ENTRY.descr[:7])  # The index of its caches had no later field.


def has_cached_rows(job: Job, saved: RunState) -> bool:
    """Whether the cache still has the run's samples, and they were made from the job's rows."""
    data = job.corpus.train
    for about in cache_folder(job.config.cache_dir).glob("data/*/about.json"):
        with suppress(OSError, ValueError, KeyError):
            if json.loads(about.read_bytes())["fingerprint"] == saved.data_fingerprint:
                origins = np.fromfile(about.with_name("index"), _ENTRY)["origin"]
                return np.array_equal(origins, data.index["origin"][_old_starts(data, saved)])
    return False


def may_have_moved(saved: RunState, fresh: RunState) -> bool:
    """Whether data.train may be the saved one under another path."""
    before = Path(str(saved.settings["data.train"]))
    now = Path(str(fresh.settings["data.train"]))
    if os.path.exists(before):  # Unlike Path.exists, it takes a name that is too long.
        return before.resolve() == now.resolve()
    return before.name == now.name


def is_respelled(key: str, saved: RunState, fresh: RunState) -> bool:
    r"""The same command now gives a new line, where format 1 recorded the two characters `\n`."""
    before = repr(saved.settings.get(key)).replace("\\\\", "\\")
    now = repr(fresh.settings[key]).replace("\\\\", "\\")
    return before == now


def require_older_files(job: Job, checkpoint: Path) -> None:
    """Refuse data files that were written after the checkpoint."""
    state = (checkpoint / STATE).stat()
    # A file that is moved into place keeps its mtime, but not its ctime. A copy of the run has a
    # later ctime too, and then only the mtimes can be compared.
    was_copied = state.st_ctime - state.st_mtime > 1
    for path in job.corpus.train_files:
        status = path.stat()
        changed_at = status.st_mtime
        if not was_copied:
            changed_at = max(changed_at, status.st_ctime)
        if changed_at > state.st_mtime:
            raise UserError(
                f"data.train is not the data that {checkpoint} was trained with: its tokens "
                f"differ, and {path} was written later. Restore it, or use a new run_dir. If it "
                f"was only copied or moved, say so with `touch {checkpoint / STATE}`."
            )


def with_new_samples(job: Job, saved: RunState) -> RunState:
    """The same place in the data, now that a row may make several samples."""
    logger.info("The run goes on with its rows as this release reads them; see CHANGELOG.md.")
    data = job.corpus.train
    starts = _old_starts(data, saved)
    epoch, taken = divmod(saved.position, len(starts))
    order = EpochOrder(epoch, saved.settings["data.shuffle"], saved.settings["seed"])
    pending = [row for row in saved.pending if row < len(starts)]
    if not taken:
        return replace(saved, position=epoch * len(data), pending=[])
    if len(starts) == len(data):
        return replace(saved, pending=pending[: len(data) - taken])
    # The rest of this epoch is spelled out as pending samples, in the order of the old rows.
    rows = pending + order.rows(len(starts))[taken + len(pending) :].tolist()
    ends = [*starts[1:], len(data)]
    samples: list[int] = []
    for row in rows:
        samples += range(starts[row], ends[row])
    return replace(saved, position=(epoch + 1) * len(data) - len(samples), pending=samples)


def _old_starts(data: Dataset, saved: RunState) -> list[int]:
    """For each sample of the saved run, the first of those that it has become."""
    if saved.settings["data.split_turns"]:
        return list(range(len(data)))
    # The samples of a row follow each other and share an origin. So do those of its copy.
    origins = np.array(data.index["origin"])
    contents = np.array(data.index["content"])
    starts = [0]
    for sample in range(1, len(data)):
        if origins[sample] != origins[starts[-1]] or contents[sample] == contents[starts[-1]]:
            starts.append(sample)
    return starts
