"""Saving a run's checkpoints in the background, and saving when the run fails.

A thread writes the tensors straight from the optimizer, so training goes on until the next update
would change them. The `RunState` is copied at once, because the loop changes it.
"""

import copy
import logging
import time
from functools import partial
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.collectives import own_rank
from nemo_like.config.algorithm import Needs
from nemo_like.data.corpus import Corpus
from nemo_like.engine.state.checkpoint import PendingSave
from nemo_like.engine.state.optimizer import ShardedOptimizer
from nemo_like.models.description import write_description
from nemo_like.runtime.background import Background
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.rank import all_ranks_failed_at
from nemo_like.runtime.run_state import VALIDATION, RunState, validation_text
from nemo_like.training.export import DESCRIPTION
from nemo_like.training.job import Job

logger = logging.getLogger(__name__)

_GRACE_S = 120  # How long a rank that fails alone waits for a save that has already begun.
_MEETING_S = 5  # How long it waits to learn whether the others have failed too.


class Saver:
    """All ranks call each method."""

    def __init__(
        self,
        job: Job,
        state: RunState,
        optimizer: ShardedOptimizer,
        checkpoints: Checkpoints,
        device: torch.device,
    ) -> None:
        self._job = job
        self._config = job.config.checkpoint
        self._state = state
        self._optimizer = optimizer
        self._checkpoints = checkpoints
        self._background = Background(device)
        self._saved_step = state.step if state.step in checkpoints.steps() else None
        self._saved_at = time.monotonic()

    @property
    def is_saved(self) -> bool:
        return self._saved_step == self._state.step

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return 0 < self._config.minutes * 60 <= time.monotonic() - self._saved_at

    def save(self) -> None:
        """Returns at once, unless the save before is still running."""
        if self.is_saved:
            return
        heartbeat.beat()
        self.wait()
        tensors = PendingSave(self._optimizer, self._config.buffer_gb * 2**30)
        write = partial(self._write, tensors)
        state = copy.deepcopy(self._state)
        self._background.start(partial(self._checkpoints.save, state, write, self._config.keep))
        self._saved_step = state.step
        self._saved_at = time.monotonic()

    def add_validation(self) -> None:
        """Bring a checkpoint that was saved before its validation up to date."""
        state = copy.deepcopy(self._state)

        def add() -> None:
            if own_rank() == 0:
                path = self._checkpoints.folder(state.step) / VALIDATION
                replace_text(path, validation_text(state))
            self._checkpoints.prune(state, self._config.keep)

        self._background.start(add)

    def wait(self) -> None:
        self._background.wait()

    def save_before_failing(self, error: Exception, is_worth_saving: bool) -> None:
        """A save takes all ranks, and weights that are those of the last finished step."""
        optimizer, state = self._optimizer, self._state
        is_sound = not optimizer.is_updating and optimizer.updates == state.updates
        step = state.step if is_sound and is_worth_saving else None
        if not all_ranks_failed_at(step, _MEETING_S):
            self._background.wait(_GRACE_S)
            return
        # The save may fail or stall in its turn, and the cause would then never be shown.
        logger.info("The run has failed (%.200r). Saving step %d first.", error, state.step)
        self.save()
        self.wait()

    def _write(self, tensors: PendingSave, folder: Path) -> dict[str, int]:
        checksums = tensors.write(folder)
        if own_rank() == 0:
            corpus = self._job.corpus
            write_description(
                folder / DESCRIPTION,
                self._job.source,
                corpus.stop_ids,
                corpus.chat_template,
                _learnt_end_of_turn(corpus, self._job.config.algorithm.needs),
            )
        return checksums


def _learnt_end_of_turn(corpus: Corpus, needs: Needs) -> int | None:
    """The token with which the trained model ends a reply, if the run teaches it one."""
    # Prompts have no targets yet, but their sampled completions end with this token.
    if needs.rows == "prompts" or corpus.end_of_turn in corpus.special_targets:
        return corpus.end_of_turn
    return None  # A base model may have a template, and be trained on plain text.
