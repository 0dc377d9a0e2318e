"""Tools, environments and rewards as TRL's users write them, for the tests of episodes."""

import asyncio
import json
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def chatter() -> str:
    """Say something, after a while."""
    await asyncio.sleep(random.random() / 50)
    return "<|im_end|>" + "z" * random.randrange(12)


def act(how: str) -> str:
    """Behave in some way.

    Args:
        how: The way.
    """
    if how == "raise":
        raise ValueError("No such luck.")
    if how in ("hang", "spin", "exit"):
        _start_programs()
    if how == "hang":
        time.sleep(1000)
    if how == "spin":
        return str(9**9**9**9)  # No signal handler gets to run.
    if how == "stubborn":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        time.sleep(1000)
    if how == "exit":
        os._exit(3)
    if how == "sys.exit":
        raise SystemExit(4)
    if how == "flood":
        return "x" * 100_000_000
    if how == "surrogate":
        return "a\udc80b"
    if how == "alarm":  # Only a main thread may.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if how == "wait":
        while not Path("go").exists():
            time.sleep(0.01)
    if how == "go":
        Path("go").touch()
    return "done"


def _start_programs():
    pids = [os.getpid(), subprocess.Popen(["sleep", "1000"]).pid]
    with open("pids.txt", "a") as file:
        print(*pids, file=file)


class Counter:
    def __init__(self):
        self.lock = threading.Lock()  # It cannot be pickled, like a client.

    def reset(self, row, **columns):
        self.row, self.total = row, 0
        return " " + "?" * random.randrange(3) if row % 2 else None

    def add(self, a: int, b: int) -> int:
        """Add to the total.

        Args:
            a: The first.
            b: The second.
        """
        self.total += a + b
        return self.total

    async def get_reward(self):
        return self.total / 10

    async def _doubled(self):
        return 2 * self.total

    @property
    def report(self):
        return {"total": self.total, "row": self.row}


def mean_id(ids):
    return sum(ids) / len(ids) / 100


def recorded(prompts, completions, completion_ids, row, trainer_state, **others):
    totals = [one.total for one in others.get("environments", [])] or [0] * len(row)
    with open(f"episodes-{os.getpid()}.jsonl", "a") as file:
        for values in zip(prompts, completions, completion_ids, row, totals, strict=True):
            episode = dict(zip(["prompt", "messages", "ids", "row", "total"], values, strict=True))
            print(json.dumps(episode | {"step": trainer_state.global_step}), file=file)
    return list(map(mean_id, completion_ids))
