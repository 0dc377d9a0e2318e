"""`python -m tests.simulated_gpu OVERRIDES` is train.py on simulated GPUs, then the replay."""

import os
import sys
import tempfile
from pathlib import Path

from nemo_like import cli
from nemo_like.runtime import console
from nemo_like.runtime.world import find_world
from tests import simulated_gpu
from tests.simulated_gpu import replay, state

console.configure()
simulated_gpu.install()
sys.modules["__main__"].__spec__ = None  # Hydra would look for its configs in this package.
if find_world():  # No one rank of torchrun or srun sees all the traces.
    sys.exit(cli.main())
with tempfile.TemporaryDirectory() as folder:
    os.environ[state.TRACE_FOLDER] = folder
    cli.main()
    traces = state.read_traces(Path(folder))
if problem := replay.find_deadlock(traces):
    sys.exit(problem)
print(f"The replay of {sum(map(len, traces.values())):,} events found no deadlock.")
