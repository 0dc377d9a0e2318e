"""Peak memory in bf16: beside TRL's, over steps, sample lengths and vocabularies."""

import argparse
import random
import tempfile
from pathlib import Path

from harness import HERE, question_rows, run_ours, run_trl
from random_models import QWEN3_0_6B, TINY, write_model

BF16 = "precision=bf16"
TRL_ROWS = 4
VOCABULARIES, TAUGHT_TOKENS, STUDENT_WIDTH, TEACHER_WIDTH = (50_000, 150_000), 4096, 64, 128
GB = 2**30


def beside_trl(rows):
    """TRL keeps fp32 weights under autocast. Both may fill a microbatch with the longest row."""
    rows, ours = rows[:64], [BF16, "trainer.batch_size=32"]
    default = run_ours(rows, ours)
    tokens = TRL_ROWS * max(row["max_seq_in_batch/dp_rank_0"] for row in default)
    settings = {
        "per_device_train_batch_size": TRL_ROWS,
        "gradient_accumulation_steps": 32 // TRL_ROWS,
        "train_sampling_strategy": "group_by_length",
        "num_train_epochs": 1,
        "bf16": True,
        "model_init_kwargs": {"dtype": "float32"},
    }
    runs = {
        "nemo-like, by default": default,
        f"nemo-like, {tokens} tokens": run_ours(rows, [*ours, f"packing.max_tokens={tokens}"]),
        f"TRL, up to {tokens} tokens": run_trl(rows, settings),
    }
    for name, steps in runs.items():
        print(f"{name}: {steps[-1]['memory/peak_gb']:.2f} GB")


def over_steps(rows, options=("trainer.batch_size=3",)):
    """Steps are small, so that a CPU gets through 100 of them."""
    common = [BF16, "trainer.max_steps=100", "packing.max_tokens=512", "data.max_length=512"]
    steps = run_ours(rows[:300], [*common, *options])
    for step in (1, 10, 25, 50, 75, 100):
        print(f"step {step}: {steps[step - 1]['memory/peak_gb']:.2f} GB")


def over_grpo_steps(rows):
    options = ["algorithm=grpo", "trainer.batch_size=1", "algorithm.max_new_tokens=8"]
    over_steps(rows, [*options, f"algorithm.rewards=['{HERE / 'rewards.py'}:dense']"])


def over_lengths(_):
    for length in (800, 2000, 4000, 8000):
        ids = random.Random(0).choices(range(100, 40000), k=length)
        options = [BF16, "trainer.recompute=true", f"data.max_length={length}"]
        (step,) = run_ours([{"input_ids": ids, "labels": ids}], options)
        print(f"{length} tokens: {step['memory/peak_gb']:.2f} GB, {step['time/step_s']:.0f} s")


def over_vocabularies(_):
    """Distillation in one microbatch. The models are narrow, so that logits would stand out."""
    rng = random.Random(0)
    samples = [rng.choices(range(min(VOCABULARIES)), k=513) for _ in range(TAUGHT_TOKENS // 512)]
    rows = [{"input_ids": ids, "labels": ids} for ids in samples]
    options = [BF16, "algorithm=distill", "trainer.epochs=3", "packing.max_tokens=8192"]
    peaks = []
    for vocab in VOCABULARIES:
        shape = QWEN3_0_6B | TINY | {"vocab_size": vocab}
        with tempfile.TemporaryDirectory() as folder:
            student = write_model(shape | {"hidden_size": STUDENT_WIDTH}, Path(folder, "student"))
            teacher = write_model(shape | {"hidden_size": TEACHER_WIDTH}, Path(folder, "teacher"))
            steps = run_ours(rows, [*options, f"algorithm.teacher={teacher}"], student)
        peaks.append(steps[-1]["memory/peak_gb"])
        print(f"a vocabulary of {vocab:,}: {peaks[-1]:.3f} GB")
    # A student's weight takes 18 bytes with its gradient and optimizer state, and a teacher's 2.
    state = (VOCABULARIES[1] - VOCABULARIES[0]) * (18 * STUDENT_WIDTH + 2 * TEACHER_WIDTH) / GB
    rest = peaks[1] - peaks[0] - state
    logits = 2 * TAUGHT_TOKENS * VOCABULARIES[1] / GB
    print(f"weights, gradients and optimizer grow by {state:.3f} GB, and the rest by {rest:.3f} GB")
    print(f"that is {rest / logits:.1%} of one model's whole logits in bf16, {logits:.2f} GB")


if __name__ == "__main__":
    parts = {
        "trl": beside_trl,
        "steps": over_steps,
        "grpo_steps": over_grpo_steps,
        "lengths": over_lengths,
        "vocabularies": over_vocabularies,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", help="JSONL of question/answer rows; default: GSM8K from the hub")
    args = parser.parse_args()
    parts[args.part](args.part not in ("lengths", "vocabularies") and question_rows(args.data))
