"""A reward that holds a run in its second step, so that a signal always finds it unfinished.

It is copied beside the run, and talks to the test through files there.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path


def _wait_for(condition):
    while not condition():
        time.sleep(0.05)


def score(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1 and not Path("gate-used").exists():
        rank, received = os.environ.get("SLURM_PROCID", "0"), []
        for number in (signal.SIGTERM, signal.SIGUSR1):

            def note(*arguments, handler=signal.getsignal(number)):  # noqa: B008
                handler(*arguments)
                received.append(True)

            signal.signal(number, note)
        Path(f"argv-{rank}.json").write_text(json.dumps(sys.argv[1:]))
        Path(f"held-{rank}").touch()
        _wait_for(lambda: received)
        Path(f"signalled-{rank}").touch()
        _wait_for(Path("gate-used").exists)
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]
