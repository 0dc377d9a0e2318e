"""One module for each value of `task`, each with a function `run(config)`.

A task only puts together the work of the packages below it. Its `run` returns the folders that it
wrote, or None if it wrote none on this rank.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TaskFolders:
    """Where a task has left its results, as absolute paths."""

    run_dir: Path | None
    model_dir: Path | None = None  # A Hugging Face folder with the weights that the task ended on.

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl, if the run directory has that file."""
        from nemo_like.runtime.metrics_file import MetricsFile  # It imports torch.

        if self.run_dir is None:
            return []
        return list(MetricsFile(self.run_dir).rows().values())
