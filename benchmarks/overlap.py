"""How much of a slow reward's wait rollout.max_staleness=1 hides, on an SGLang server.

The reward waits as long as a first run, without any wait, took to train.
"""

import argparse
import os
from pathlib import Path
from statistics import mean

from harness import HERE, question_rows, run_ours

import nemo_like

SUMS = Path(nemo_like.__file__).parent / "data" / "bundled" / "sums_train.jsonl"
WARM_UP_STEPS = 2
LAST_STEPS = 1  # Nothing is sampled beside the last step, which would flatter the overlap.
TIMES = ("step_s", "generate_s", "reward_s", "train_s", "weight_update_s")
IDLE_TIMES = ("trainer_idle_s", "sampler_idle_s")


def mean_times(args, staleness, wait_s):
    rows = [row | {"wait_s": wait_s} for row in question_rows(SUMS)]
    overrides = [
        *("algorithm=grpo", "algorithm.max_new_tokens=16", "trainer.batch_size=4"),
        f"algorithm.rewards=[{HERE / 'rewards.py'}:waiting]",
        f"trainer.max_steps={WARM_UP_STEPS + args.steps + LAST_STEPS}",
        *("rollout=sglang", f"rollout.program={args.program}"),
        f"rollout.max_staleness={staleness}",
    ]
    steps = run_ours(rows, overrides)[WARM_UP_STEPS:-LAST_STEPS]
    times = {name: mean(row[f"time/{name}"] for row in steps) for name in (*TIMES, *IDLE_TIMES)}
    figures = "  ".join(f"{name} {seconds:.2f}" for name, seconds in times.items())
    print(f"staleness {staleness}, wait {wait_s:.2f} s:  {figures}", flush=True)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="sglang", help="as rollout.program")
    parser.add_argument("--steps", type=int, default=4, help="how many are timed")
    args = parser.parse_args()
    # On a CPU, the trainer and the server each get their own half of the cores.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // 2)))
    wait_s = mean_times(args, staleness=0, wait_s=0.0)["train_s"]
    in_turn, overlapped = (mean_times(args, staleness, wait_s)["step_s"] for staleness in (0, 1))
    saved_s = in_turn - overlapped
    print(f"Staleness 1 saves {saved_s:.2f} s a step, which is {saved_s / wait_s:.0%} of the wait.")


if __name__ == "__main__":
    main()
