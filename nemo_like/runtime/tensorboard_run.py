"""The run's TensorBoard events, in run_dir/tensorboard.

Events cannot be taken back, as a resume takes back the steps since its checkpoint. So each job
replaces the run's one file, and begins it with what metrics.jsonl holds.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from nemo_like.config import Config
from nemo_like.runtime.other_loggers import StepValues

_SUFFIX = ".nemo-like"  # The folder may hold the user's own events too.


class TensorBoardRun:
    def __init__(self, config: Config, run_dir: Path, history: Sequence[StepValues]) -> None:
        folder = run_dir / "tensorboard"
        for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            path.unlink()
        self._writer = EventFileWriter(str(folder), filename_suffix=_SUFFIX)
        # This has a running TensorBoard forget what it has read from the earlier file.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=0, session_log=restart))
        self.write(history)

    def write(self, steps: Sequence[StepValues]) -> None:
        for step, values, wall_time in steps:
            scalars = [Summary.Value(tag=name, simple_value=values[name]) for name in values]
            event = Event(wall_time=wall_time, step=step, summary=Summary(value=scalars))
            self._writer.add_event(event)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()
