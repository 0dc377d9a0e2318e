"""One module for each value of `task`, each with a function `run(config)`.

It returns the folders that the task wrote, or None if it wrote none on this rank.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TaskFolders:
    """Where a task has left its results, as absolute paths."""

    run_dir: Path | None
    model_dir: Path | None = None  # A Hugging Face folder with the weights that the task ended on.
