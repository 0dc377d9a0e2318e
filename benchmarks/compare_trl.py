"""nemo-like and TRL in turn on the same question/answer rows. docs/speed.md gives the method."""

import argparse
import time
from dataclasses import dataclass
from statistics import median

import torch
from harness import HAS_BF16, HERE, MODEL, ON_GPU, question_rows, run_ours, run_trl
from transformers import AutoTokenizer

SFT_BATCH, PROMPTS, GROUP, LONG_PROMPT = 32, 4, 8, 600
PAIRS, PAIR_PART = 8, 256  # Pairs a step, and the tokens of a pair's prompt and of each reply.
FASTEST, DTYPE = ("bf16", "bfloat16") if HAS_BF16 else ("fp32", "float32")
GROUPED_ROWS = 50 * SFT_BATCH  # How many transformers' group_by_length sorts at a time.


@dataclass(frozen=True)
class Workload:
    rows: list[dict]
    ours: list[str]
    trl: dict
    pairs: int = 0  # In a step. If there are any, speeds are in pairs and not in tokens.


def trl_batch(samples, at_once, args):
    at_once = args.trl_rows or (samples if ON_GPU else at_once)
    return {
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": samples // at_once,
        "num_train_epochs": 1,
        "learning_rate": 1e-6,
        "model_init_kwargs": {"dtype": DTYPE},
    }


def sft(rows, args):
    """Typical batches of group_by_length, which a run this short would not get from it."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = sorted(
        rows[:GROUPED_ROWS], key=lambda row: -len(tokenizer.encode(row["question"] + row["answer"]))
    )
    room = len(rows) - SFT_BATCH
    starts = [room * (2 * step + 1) // (2 * args.steps) for step in range(args.steps)]
    starts = starts[:1] * args.warmup + starts
    trl = trl_batch(SFT_BATCH, 4 if HAS_BF16 else 8, args)
    return Workload(
        [row for start in starts for row in rows[start : start + SFT_BATCH]],
        [f"trainer.batch_size={SFT_BATCH}"],
        trl | {"train_sampling_strategy": "sequential"},
    )


def grpo(rows, args, new_tokens=128):
    ours = ["algorithm=grpo", f"trainer.batch_size={PROMPTS}", f"algorithm.group_size={GROUP}"]
    ours += [f"algorithm.max_new_tokens={new_tokens}", "algorithm.average=token"]
    ours += [f"algorithm.rewards=['{HERE / 'rewards.py'}:dense']"]
    trl = trl_batch(PROMPTS * GROUP, 1, args)
    trl |= {"reward": "dense", "num_generations": GROUP, "max_completion_length": new_tokens}
    count = (args.warmup + args.steps) * PROMPTS
    return Workload(rows[:count], ours, trl | {"shuffle_dataset": False})


def with_long_prompts(rows, count, tokens, tokenizer):
    """Each question follows worked examples of its own, cut to give a prompt of so many tokens."""
    long_rows = []
    for number, row in enumerate(rows[:count]):
        chat = [{"role": "user", "content": "\n\n" + row["question"]}]
        used = len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
        others = rows[count + number :: count][:16]
        examples = "\n\n".join(f"{other['question']}\n{other['answer']}" for other in others)
        context = tokenizer.decode(tokenizer.encode(examples)[: max(tokens - used, 0)])
        long_rows.append(row | {"question": context + chat[0]["content"]})
    return long_rows


def grpo_long(rows, args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    count = (args.warmup + args.steps) * PROMPTS
    return grpo(with_long_prompts(rows, count, LONG_PROMPT, tokenizer), args, new_tokens=32)


def dpo(rows, args):
    """Replies are worked answers, cut to the prompts' length. So TRL has nothing to pad."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    count = (args.warmup + args.steps) * PAIRS
    pairs = with_long_prompts(rows, count, PAIR_PART, tokenizer)
    for number, pair in enumerate(pairs):
        for side, first in (("answer", number), ("rejected", count + number)):
            answers = "\n\n".join(row["answer"] for row in rows[first :: 2 * count][:16])
            pair[side] = tokenizer.decode(tokenizer.encode(answers)[:PAIR_PART])
    trl = trl_batch(PAIRS, 1, args) | {"train_sampling_strategy": "sequential"}
    return Workload(pairs, ["algorithm=dpo", f"trainer.batch_size={PAIRS}"], trl, PAIRS)


WORKLOADS = {"sft": sft, "grpo": grpo, "grpo_long": grpo_long, "dpo": dpo}


def matmul_peak():
    """The best FLOP/s of a large matmul."""
    dtype = getattr(torch, DTYPE)
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if ON_GPU else "cpu")
    seconds = []
    for _ in range(12):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def total(steps, name):
    return sum(row[name] for row in steps)


def with_reference_pass(steps):
    """We score all pairs before step 1, and TRL in each step. So each of ours is given a share."""
    share = steps[0].get("time/reference_s", 0) / len(steps)
    if not share:
        return steps
    return [
        row | {"time/reference_s": share, "time/step_s": row["time/step_s"] + share}
        for row in steps
    ]


def compare(name, workload, args):
    overrides = ["optim.lr=1e-6", "data.shuffle=false", *workload.ours]
    ours, theirs, peaks = {precision: [] for precision in args.precisions}, [], []
    for _ in range(args.repeats):
        peaks.append(matmul_peak())
        for precision, runs in ours.items():
            options = [f"precision={precision}", *overrides, *args.set]
            steps = with_reference_pass(run_ours(workload.rows, options, args.model))
            runs.append(steps[args.warmup :])
        theirs.append(run_trl(workload.rows, workload.trl, args.model)[args.warmup :])
    print(name)
    trl_speed, peak = report(f"TRL, {FASTEST}", theirs, workload.pairs), max(peaks)
    for precision, runs in ours.items():
        speed = report(f"nemo-like, {precision}", runs, workload.pairs)
        print(f"    ratio {speed / trl_speed:.2f}")
        steps = [row for run in runs for row in run]
        phases = {key: total(steps, key) for key in steps[0] if key.startswith("time/")}
        print("   ", *(f"{key} {value / len(steps):.3f}" for key, value in phases.items()))
        flops = total(steps, "train/flops") / phases.get("time/train_s", phases["time/step_s"])
        print(f"    trains at {flops / peak:.0%} of {peak / 1e9:,.0f} GFLOP/s", flush=True)


def report(trainer, runs, pairs=0):
    """Print one trainer's medians, and return that of its speed."""
    unit, digits = ("pairs", 3) if pairs else ("tokens", 0)
    speeds = []
    for steps in runs:
        work = pairs * len(steps) if pairs else total(steps, "train/tokens")
        speeds.append(work / total(steps, "time/step_s"))
    tokens = median(total(steps, "train/tokens") / len(steps) for steps in runs)
    memory = median(steps[-1]["memory/peak_gb"] for steps in runs)
    each = " ".join(f"{speed:,.{digits}f}" for speed in speeds)
    print(
        f"  {trainer}: {median(speeds):,.{digits}f} {unit}/s, from {each}; "
        f"{tokens:,.0f} tokens a step; peak {memory:.2f} GB"
    )
    return median(speeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", help="JSONL of question/answer rows; default: GSM8K from the hub")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precisions", nargs="+", default=[FASTEST], help="for nemo-like")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a run")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trl-rows", type=int, help="TRL's micro-batch size")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for nemo-like")
    args = parser.parse_args()
    rows = question_rows(args.data)
    for name in args.only:
        compare(name, WORKLOADS[name](rows, args), args)


if __name__ == "__main__":
    main()
