"""One TRL run, logging to metrics.jsonl under nemo-like's names. harness.py starts it."""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from rewards import dense, last_word

from nemo_like.engine.cpu_matmul import replace_kernels
from nemo_like.runtime.hardware import cpu_has_bf16


class StepLog(transformers.TrainerCallback):
    def __init__(self, path):
        self.path, self.tokens, self.started = path, 0, 0.0

    def on_train_begin(self, args, state, control, **_):
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs=None, **_):
        if "loss" not in logs:
            return
        now = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        row = {
            "step": state.global_step,
            "time/step_s": now - self.started,
            "train/tokens": logs["num_tokens"] - self.tokens,
            "train/loss": logs["loss"],
            "reward/mean": logs.get("reward"),
            "memory/peak_gb": (peak if args.use_cpu else torch.cuda.max_memory_allocated()) / 2**30,
        }
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        self.tokens, self.started = logs["num_tokens"], now


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--settings", type=json.loads, required=True, help="for TRL's config")
    args = parser.parse_args()

    reward = args.settings.pop("reward", None)
    rows = []
    for row in map(json.loads, args.data.read_text().splitlines()):
        reply = [{"role": "assistant", "content": row["answer"]}]
        rest = {"answer": row["answer"]} if reward else {"completion": reply}
        rows.append({"prompt": [{"role": "user", "content": row["question"]}], **rest})
    settings = {
        "output_dir": args.out,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        **args.settings,
    }
    if settings["bf16"] and settings["use_cpu"] and not cpu_has_bf16():
        replace_kernels(torch.bfloat16)  # Or autocast crawls.
    args.out.mkdir(parents=True, exist_ok=True)
    common = {
        "model": args.model,
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [StepLog(args.out / "metrics.jsonl")],
    }
    if reward:
        function = {"dense": dense, "last_word": last_word}[reward]
        trl.GRPOTrainer(reward_funcs=function, args=trl.GRPOConfig(**settings), **common).train()
    else:
        trl.SFTTrainer(args=trl.SFTConfig(**settings), **common).train()


if __name__ == "__main__":
    main()
