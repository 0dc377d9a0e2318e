"""experiment=grpo_sums beside TRL's GRPO, and the picture in docs/grpo.md."""

import argparse
import tempfile
from itertools import accumulate
from pathlib import Path

import torch
from harness import HAS_BF16, MODEL, question_rows, run_ours, run_trl
from matplotlib.figure import Figure
from rewards import last_word
from transformers import AutoModelForCausalLM, AutoTokenizer

import nemo_like

DATA = Path(nemo_like.__file__).parent / "data" / "bundled"
RUNS = {
    "seed 0": ["seed=0"],
    "seed 1": ["seed=1"],
    "seed 2, PP=2 x DP=2": ["seed=2", "parallel.pp=2", "parallel.dp=2"],
}
TRL_SETTINGS = {
    "reward": "last_word",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 8,
    "num_generations": 8,
    "max_completion_length": 16,
    "max_steps": 24,
    "learning_rate": 2e-5,
    "bf16": HAS_BF16,
    "model_init_kwargs": {"dtype": "float32"},
}


def accuracy(model, rows):
    """Greedy, decoded by transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(chats, **options)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    outputs = network.generate(**inputs, max_new_tokens=16, do_sample=False)
    new = outputs[:, inputs["input_ids"].size(1) :]
    texts = tokenizer.batch_decode(new, skip_special_tokens=True)
    return sum(last_word(texts, [row["answer"] for row in rows])) / len(rows)


def draw(curves, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, steps in curves.items():
        rewards = [row["reward/mean"] for row in steps]
        style = {"color": "black", "linestyle": "--"} if name == "TRL" else {}
        by_step.plot(range(1, len(steps) + 1), rewards, **style)
        seconds = list(accumulate(row["time/step_s"] for row in steps))
        by_time.plot(seconds, rewards, label=name, **style)
    by_step.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    by_time.set(xlabel="seconds of training")
    by_time.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture = parser.parse_args().picture
    rows, unseen = (question_rows(DATA / f"sums_{part}.jsonl") for part in ("train", "validation"))
    print(f"before: {accuracy(MODEL, unseen):.3f} by transformers", flush=True)
    curves = {}
    for name, overrides in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            export = f"{folder}/hf"
            first, *steps = run_ours(
                rows, ["experiment=grpo_sums", f"export.dir={export}", *overrides]
            )
            print(
                f"{name}: {first['val/accuracy']:.3f} -> {steps[-1]['val/accuracy']:.3f}, "
                f"{accuracy(export, unseen):.3f} by transformers",
                flush=True,
            )
        curves[f"nemo-like, {name}"] = steps
    curves["TRL"] = run_trl(rows, TRL_SETTINGS)
    for name, steps in curves.items():
        reward = sum(row["reward/mean"] for row in steps[-4:]) / 4
        seconds = sum(row["time/step_s"] for row in steps)
        print(f"{name}: {seconds:.0f} s, reward {reward:.2f} over the last 4 steps")
    draw(curves, picture)


if __name__ == "__main__":
    main()
