"""Reward functions that the tests name. Workers import this file, so it imports little."""

import asyncio
import dataclasses
import json
import multiprocessing
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path


def mean_id(completion_ids):
    return sum(completion_ids) / len(completion_ids) / 100


def recorded(completion_ids, row, trainer_state, **_):
    """A dense reward that writes each rollout down, for the reference to replay."""
    with open(f"rollouts-{os.getpid()}.jsonl", "a") as file:
        for number, ids in zip(row, completion_ids, strict=True):
            print(
                json.dumps({"step": trainer_state.global_step, "row": number, "ids": ids}),
                file=file,
            )
    return [mean_id(ids) for ids in completion_ids]


def dense(completion_ids):
    return [mean_id(ids) for ids in completion_ids]


def too_few(completions, **_):
    return [1.0]


def noise(completions, **_):
    return [random.random() for _ in completions]


def numpy_noise(completions):
    import numpy as np

    return np.random.rand(len(completions))


def flat_for_early_rows(completion_ids, row):
    return [mean_id(ids) * (row[0] >= 3) for ids in completion_ids]


def constant(completions):
    return [0.35] * len(completions)


def always_one(completions):
    return [1.0] * len(completions)


def broken(completions):
    return [1 / 0]


def needs_a_column(completions, difficulty):
    return difficulty


def _texts(completions):
    return [completion[0]["content"] for completion in completions]


def returns_what_it_reads(completions):
    return eval(_texts(completions)[0])


def brevity(completions):
    return [-len(text) / 10 for text in _texts(completions)]


def raises_on_garbage(completions, answer):
    return [float(float(a) == float(b)) for a, b in zip(_texts(completions), answer, strict=True)]


def passes_over_garbage(completions):
    return [float(text) if re.fullmatch(r"-?\d", text) else None for text in _texts(completions)]


def down_in_the_first_step(completions, trainer_state):
    if trainer_state.global_step == 0:
        raise ConnectionError("the judge is down")
    return list(range(len(completions)))


def partial_scores(completions, trainer_state, log_metric, log_extra):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("note", ["a", "b", "c"])
    return [10, None, float("inf")]


def logs_our_names(completions, log_metric, log_extra):
    for name in ("step", "train/lr", "reward/failures", "val/reward", "reward/own"):
        log_metric(name, 0.5)
    for name in ("step", "reward", "completion", "own"):
        log_extra(name, [0.5, "unparsable"])
    return [1, 2]


def reads_the_state(completions, trainer_state, log_extra):
    state = pickle.loads(pickle.dumps(trainer_state))
    log_extra("state", [dataclasses.asdict(state)])
    return [1]


def shows_the_texts(completions, log_extra, **others):
    log_extra("given", _texts(completions))
    log_extra("whole", others.get("reply_texts", []))
    return [0] * len(completions)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info) == ("sums", {"index": 0})
    return float(ground_truth in solution_str)


async def score_with_details(solution_str, ground_truth, **_):
    is_right = solution_str == ground_truth
    return {"score": 1 if is_right else -1, "acc": is_right, "pred": solution_str}


def score_a_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": a == b} for a, b in zip(solution_strs, ground_truths, strict=True)]


def troubled(completions, **_):
    text = _texts(completions)[0]
    if text == "raise":
        raise KeyError("planted")
    if text == "exit":
        sys.exit(0)
    if text == "exit hard":
        os._exit(0)
    if text == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "compiled":
        sum(range(10**9))  # Many seconds in one call, which no signal handler interrupts.
    if text == "hang":
        time.sleep(100)
    return [1, 0]


async def troubled_async(completions, **_):
    await asyncio.sleep(100 if _texts(completions)[0] == "hang" else 0.01)
    return troubled(completions)


MEETING = asyncio.Barrier(2)


async def needs_company(completions):
    await MEETING.wait()
    return [1]


calls = []


def counts_calls(completions):
    calls.append(completions)
    return [len(calls)]


def reads_the_count(completions):
    return [len(calls)]


def math_in_a_thread(completions, answer):
    from nemo_like import rewards

    with ThreadPoolExecutor(1) as threads:
        return threads.submit(rewards.math, completions, answer).result()


def pool(completion_ids):
    with multiprocessing.Pool(2) as workers:
        workers.apply_async(time.sleep, [30])  # Leaving the block ends it with SIGTERM.
        return workers.map(mean_id, completion_ids)


def time_limited_check(completion_ids):
    check = multiprocessing.Process(target=time.sleep, args=(100,))
    check.start()
    check.join(0.1)
    check.terminate()
    check.join()
    return dense(completion_ids)


executors = []


def kept_executor(completion_ids):
    if not executors:
        executors.append(ProcessPoolExecutor(2))
    scores = list(executors[0].map(mean_id, completion_ids))
    _note_pids(os.getpid(), *(child.pid for child in multiprocessing.active_children()))
    return scores


def leaves_a_daemon_and_hangs(completions):
    command = ["sh", "-c", "sleep 1000 > /dev/null 2>&1 & echo $!"]
    daemon = subprocess.run(command, capture_output=True, start_new_session=True, check=True)
    _note_pids(os.getpid(), int(daemon.stdout))
    sum(range(10**13))


def waits_in_the_second_step(completion_ids, trainer_state):
    if trainer_state.global_step == 1 and not Path("pids").exists():
        child = subprocess.Popen(["sleep", "20"])
        _note_pids(os.getpid(), child.pid)
        assert child.wait() == 0
    return dense(completion_ids)


def _note_pids(*pids):
    with open("pids", "a") as file:
        print(*pids, file=file)
