"""SIGKILL at any moment costs no more than the steps since the last checkpoint."""

import random
import time

import pytest

from nemo_like.runtime import checkpoints
from tests.harness import layout, wait_until
from tests.test_resume import assert_identical

pytestmark = pytest.mark.cluster


def _slow_saves():
    """A tiny model saves too fast to be hit in the act."""
    checksums = checkpoints._checksums

    def slow(folder, names):
        time.sleep(0.2 * folder.name.endswith(".draft"))
        return checksums(folder, names)

    checkpoints._checksums = slow


def test_twenty_kills(start, train):
    options = ["trainer.max_steps=200", "data.shuffle=true", "optim.schedule=cosine"]
    options += layout("pp=2 dp=2")
    rng, torn_saves = random.Random(0), 0
    for kill in range(20):
        run = start(*options, "checkpoint.every=2", "checkpoint.keep=1", prepare=_slow_saves)
        drafts = run.run_dir / "checkpoints"
        if kill % 5 == 4:  # While the ranks start or load.
            wait_until(lambda run=run: len(run.family()) >= 4)
        else:
            run.wait_for("tokens/s")
        if kill % 5 < 2:
            wait_until(lambda drafts=drafts: any(drafts.glob(".step-*.draft")))
            time.sleep(rng.uniform(0, 0.25))
        else:
            time.sleep(rng.uniform(0, 1))
        victim = rng.choice([run.process, run.process, *run.family()[:4]])
        victim.kill()
        run.finish(status=-9 if victim is run.process else 1)
        torn_saves += any(drafts.glob(".step-*.draft"))
    assert torn_saves >= 3
    resumed = train(*options)
    assert "Resuming from step" in resumed.output and "damaged" not in resumed.output
    assert_identical(resumed, train(*options, "run_dir=whole"))
