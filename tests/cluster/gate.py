"""A reward that holds a run in its second step, so that a signal always finds it unfinished.

It is copied beside the run, and talks to the test through files there.
"""

import json
import os
import sys
import time
from pathlib import Path


def score(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1 and not Path("gate-used").exists():
        rank = os.environ.get("SLURM_PROCID", "0")
        Path(f"argv-{rank}.json").write_text(json.dumps(sys.argv[1:]))
        Path(f"held-{rank}").touch()
        while not Path("gate-used").exists():
            time.sleep(0.05)
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]
