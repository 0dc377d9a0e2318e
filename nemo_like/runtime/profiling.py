"""A torch profiler trace of one step, for `trainer.profile_step`.

It shows where a step's time goes on each rank, which the metrics only give in total.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nemo_like.collectives import own_rank
from nemo_like.runtime.durable import writing

logger = logging.getLogger(__name__)


@contextmanager
def profiled(folder: Path, step: int, on_gpu: bool) -> Iterator[None]:
    """Each rank writes its trace, and a table of its operators sorted by self time."""
    with torch.profiler.profile() as profile:
        yield
    stem = folder / f"step-{step:06}-rank-{own_rank()}"
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    with writing(folder):
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(f"{stem}.json.gz")
        stem.with_suffix(".txt").write_text(profile.key_averages().table(order, row_limit=40))
    logger.info("The profile of step %d is in %s", step, folder)
