"""The sizes of the GPU benchmarks' jobs, and their random rows."""

import math
import random
import string
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from harness import HERE
from random_models import LLAMA3_8B, QWEN3_0_6B, TINY

Row = dict[str, Any]


@dataclass(frozen=True)
class SftWorkload:
    shape: dict[str, Any]
    batch_size: int
    median_length: int
    max_length: int
    length_sigma: float  # Of the log-normal lengths. At 0 every row has the median length.
    timed_steps: int
    warmup_steps: int = 2  # torch.compile compiles again when it meets a second shape.

    def tiny(self) -> "SftWorkload":
        median = 128 * self.median_length // self.max_length
        shape = self.shape | TINY
        return replace(self, shape=shape, median_length=median, max_length=128, timed_steps=2)

    def rows(self) -> list[Row]:
        """Every token is a target."""
        rng, rows = random.Random(0), []
        for _ in range(self.warmup_steps + self.timed_steps):
            for length in self._lengths_of_a_step(rng):
                ids = rng.choices(range(self.shape["vocab_size"]), k=length)
                rows.append({"input_ids": ids, "labels": ids})
        return rows

    def _lengths_of_a_step(self, rng: random.Random) -> list[int]:
        """One from each quantile, so that steps hold about the same work in different shapes."""
        lengths = []
        for quantile in range(self.batch_size):
            deviation = NormalDist().inv_cdf((quantile + rng.random()) / self.batch_size)
            length = round(self.median_length * math.exp(self.length_sigma * deviation))
            lengths.append(min(max(length, 8), self.max_length))
        rng.shuffle(lengths)
        return lengths

    def overrides(self) -> list[str]:
        return [f"trainer.batch_size={self.batch_size}", f"data.max_length={self.max_length}"]

    def __str__(self) -> str:
        if not self.length_sigma:
            return f"{self.batch_size} rows of {self.median_length:,} tokens a step"
        return (
            f"{self.batch_size} rows a step, of log-normal lengths with a median of "
            f"{self.median_length:,} tokens and at most {self.max_length:,}"
        )


@dataclass(frozen=True)
class GrpoWorkload:
    shape: dict[str, Any]
    prompts: int
    group_size: int
    question_length: int
    new_tokens: int
    timed_steps: int
    warmup_steps: int = 2

    def tiny(self) -> "GrpoWorkload":
        return replace(self, shape=self.shape | TINY, question_length=8, new_tokens=4)

    def rows(self) -> list[Row]:
        """Each letter is a token. A random model hardly ever stops before its last new token."""
        rng, rows = random.Random(0), []
        for _ in range((self.warmup_steps + self.timed_steps) * self.prompts):
            letters = rng.choices(string.ascii_letters, k=self.question_length)
            rows.append({"question": "".join(letters), "answer": "unused"})
        return rows

    def overrides(self) -> list[str]:
        return [
            "algorithm=grpo",
            f"trainer.batch_size={self.prompts}",
            f"algorithm.group_size={self.group_size}",
            f"algorithm.max_new_tokens={self.new_tokens}",
            "algorithm.average=token",  # As in TRL.
            f"algorithm.rewards=['{HERE / 'rewards.py'}:dense']",
        ]

    def __str__(self) -> str:
        return (
            f"{self.prompts} questions of {self.question_length} tokens a step, each with "
            f"{self.group_size} completions of up to {self.new_tokens} tokens"
        )


Workload = SftWorkload | GrpoWorkload

SFT = SftWorkload(
    QWEN3_0_6B, batch_size=32, median_length=2048, max_length=8192, length_sigma=0.8, timed_steps=5
)
LORA = SftWorkload(
    LLAMA3_8B, batch_size=8, median_length=4096, max_length=4096, length_sigma=0, timed_steps=5
)
GRPO = GrpoWorkload(
    QWEN3_0_6B, prompts=8, group_size=8, question_length=200, new_tokens=256, timed_steps=2
)
DECODE = replace(GRPO, shape=LLAMA3_8B)  # decoding.py has its own prompts.
# These two are small, because the reference of task=verify runs on the CPU.
VERIFY_SFT = replace(SFT, batch_size=4, median_length=256, max_length=512, timed_steps=1)
VERIFY_GRPO = replace(GRPO, prompts=2, group_size=4, question_length=40, new_tokens=24)
