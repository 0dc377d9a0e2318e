"""One TRL run, logging to metrics.jsonl under nemo-like's names. harness.py starts it."""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
import transformers
import trl
import varlen_attention
from datasets import Dataset
from rewards import dense, last_word
from torch._dynamo.utils import counters

from nemo_like.engine.cpu.matmul import replace_kernels
from nemo_like.runtime.hardware import cpu_has_bf16


class StepLog(transformers.TrainerCallback):
    def __init__(self, path):
        self.path, self.tokens, self.started = path, 0, 0.0
        self.graphs = 0

    def on_train_begin(self, args, state, control, **_):
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs=None, **_):
        if "loss" not in logs:
            return
        now = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        graphs = counters["stats"]["unique_graphs"]
        row = {
            "step": state.global_step,
            "time/step_s": now - self.started,
            "train/tokens": logs["num_tokens"] - self.tokens,
            "train/loss": logs["loss"],
            "compiled": graphs > self.graphs,
            "reward/mean": logs.get("reward"),
            "memory/peak_gb": (peak if args.use_cpu else torch.cuda.max_memory_allocated()) / 2**30,
        }
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        self.tokens, self.started = logs["num_tokens"], now
        self.graphs = graphs


def trl_row(row, reward):
    if "input_ids" in row:
        return row
    reply = [{"role": "assistant", "content": row["answer"]}]
    rest = {"answer": row["answer"]} if reward else {"completion": reply}
    if "rejected" in row:
        rest = {"chosen": reply, "rejected": [{"role": "assistant", "content": row["rejected"]}]}
    return {"prompt": [{"role": "user", "content": row["question"]}], **rest}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--settings", type=json.loads, required=True, help="for TRL's config")
    args = parser.parse_args()

    reward = args.settings.pop("reward", None)
    compile_layers = args.settings.pop("compile_layers", False)
    rows = [trl_row(json.loads(line), reward) for line in args.data.read_text().splitlines()]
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
    varlen_attention.register()
    args.out.mkdir(parents=True, exist_ok=True)
    common = {
        "model": args.model,
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [StepLog(args.out / "metrics.jsonl")],
    }
    if reward:
        function = {"dense": dense, "last_word": last_word}[reward]
        trl.GRPOTrainer(reward_funcs=function, args=trl.GRPOConfig(**settings), **common).train()
    elif "rejected" in rows[0]:
        trl.DPOTrainer(args=trl.DPOConfig(**settings), **common).train()
    else:
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), **common)
        if compile_layers:  # They share one graph. torch_compile=True would compile each anew.
            for layer in trainer.model.model.layers:
                layer.compile()
        trainer.train()


if __name__ == "__main__":
    main()
