"""The built-in sampler's speed by itself, on random prompts whose completions never stop early.

It runs as the validation of `task=eval`, which builds no optimizer. docs/speed.md gives the method.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import nemo_like
from nemo_like.algorithms.base import Validation
from nemo_like.algorithms.grpo.algorithm import Grpo
from nemo_like.interfaces import Request, Sampling

ALGORITHM = f"algorithm={Path(__file__).absolute()}:TimedDecoding"
LOWEST_VOCABULARY = 1000


def cases(on_gpu):
    """By name: the lengths of the prompts, the completions of each, and their new tokens."""
    short, long, new_tokens = [30] * 63, [4000 if on_gpu else 2000], 64
    mixed = {
        "Short prompts": (short, 1, new_tokens),
        "A long prompt": (long, 1, new_tokens),
        "Both together": (short + long, 1, new_tokens),
    }
    if not on_gpu:
        return {"A small batch": ([100] * 4, 8, 64), **mixed}
    return {
        "One completion": ([200], 1, 256),
        "A small batch": ([200] * 8, 8, 256),
        "A large batch": ([200] * 64, 8, 256),
        **mixed,
    }


def seconds_to_sample(sampler, lengths, group, new_tokens):
    random = np.random.default_rng(0)
    requests = []
    for row, length in enumerate(lengths):
        requests.append(
            Request(random.integers(LOWEST_VOCABULARY, size=length, dtype=np.int32), (row,))
        )
    started = time.perf_counter()
    sampler.sample(requests, group, Sampling(new_tokens, temperature=1.0, stop_ids=frozenset()))
    return time.perf_counter() - started


class TimedDecoding(Grpo):
    def validate(self, dataset, step, models):
        print("| Case | Completions | Longest prompt | New tokens | Seconds | New tokens/s |")
        print("|---|---|---|---|---|---|")
        for name, (lengths, group, new_tokens) in cases(torch.cuda.is_initialized()).items():
            seconds_to_sample(models.sampler, lengths, group, 2)  # Kernels load and compile.
            seconds = seconds_to_sample(models.sampler, lengths, group, new_tokens)
            count = len(lengths) * group
            sizes = f"{count} | {max(lengths):,} | {new_tokens}"
            print(f"| {name} | {sizes} | {seconds:.2f} | {count * new_tokens / seconds:,.0f} |")
        return Validation({})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "unused.jsonl")
        data.write_text(json.dumps({"question": "unused", "answer": "unused"}))
        files = [f"model.name={args.model}", f"data.validation={data}", f"run_dir={folder}/run"]
        options = ["task=eval", ALGORITHM, "parallel.dp=1", "logger=none"]
        nemo_like.run(*files, *options, *args.overrides)


if __name__ == "__main__":
    main()
