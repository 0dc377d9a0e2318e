"""Scoring a job's pairs with the starting model, before the first step.

It is about a quarter of the job's work, so the results are saved in the run directory as they come.
A job that is started again then loses none of it, and gets the very same values in any layout.
"""

import io
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from nemo_like import heartbeat, storage
from nemo_like.algorithms.reference import ReferenceLogprobs
from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.data.cache import digest
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Model
from nemo_like.metrics import Metrics
from nemo_like.runtime.durable import writing
from nemo_like.runtime.run_state import RunState
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

_FILE = "reference_logprobs.npz"
_SAVE_EVERY_S = 60


class ReferencePass:
    """All ranks call each method. For an algorithm that needs no such pass, they do nothing."""

    def __init__(
        self, job: Job, logprobs: ReferenceLogprobs, run_dir: Path, state: RunState
    ) -> None:
        self.is_complete = not job.config.algorithm.needs.reference_logprobs
        self.scored_pairs = 0  # By this job.
        self._corpus = job.corpus
        self._logprobs = logprobs
        self._path = run_dir / _FILE
        self._metrics: Metrics = {}
        # A table's name in the file stands for all that its values depend on.
        self._datasets: dict[str, Dataset] = {}
        for dataset in (job.corpus.train, job.corpus.validation):
            if dataset is not None:
                inputs = [state.model_fingerprint, job.config.precision, dataset.fingerprint]
                self._datasets[digest(inputs)] = dataset

    def run(self, model: Model, rows_of_steps: Iterable[Sequence[int]]) -> None:
        if self.is_complete:
            return
        logger.info("Scoring the pairs with the starting model.")
        started = saved_at = time.perf_counter()
        self._load()
        try:
            with heartbeat.interruptible():
                for dataset, rows in self._batches(rows_of_steps):
                    self.scored_pairs += self._logprobs.score(model, dataset, rows)
                    heartbeat.beat()
                    if time.perf_counter() - saved_at > _SAVE_EVERY_S:
                        logger.info("  %s pairs are scored.", f"{self.scored_pairs:,}")
                        self._save()
                        saved_at = time.perf_counter()
        finally:
            self._save()
        self.is_complete = True
        self._metrics = {"time/reference_s": time.perf_counter() - started}

    def take_metrics(self) -> Metrics:
        """They go into the line of the job's first step."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _batches(
        self, rows_of_steps: Iterable[Sequence[int]]
    ) -> Iterator[tuple[Dataset, Sequence[int]]]:
        """Step by step, so that even the rounding does not depend on where a job was stopped."""
        if (validation := self._corpus.validation) is not None:
            for part in validation.row_ranges(VALIDATION_ROWS):
                yield validation, part
        for rows in rows_of_steps:
            yield self._corpus.train, rows

    def _load(self) -> None:
        saved = {}
        if own_rank() == 0:
            # A file that is missing or damaged only has to be computed again.
            with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(self._path) as file:
                saved = {name: file[name] for name in self._datasets if name in file}
        for name, values in from_all_ranks(saved)[0].items():
            self._logprobs.table(self._datasets[name])[:] = values

    def _save(self) -> None:
        if own_rank() > 0 or not self.scored_pairs:
            return
        tables = {name: self._logprobs.table(data) for name, data in self._datasets.items()}
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, **tables)
        with writing(self._path):
            storage.replace_bytes(self._path, content.getvalue())
