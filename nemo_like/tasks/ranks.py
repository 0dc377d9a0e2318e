"""Starting a job's ranks, and what each of them builds."""

from collections.abc import Callable

import torch

from nemo_like.algorithms.base import Algorithm
from nemo_like.algorithms.grpo import Grpo
from nemo_like.algorithms.rollouts import Rollouts
from nemo_like.algorithms.sft import Sft
from nemo_like.config import GrpoConfig
from nemo_like.engine.cpu_matmul import replace_kernels
from nemo_like.engine.policy import MegatronPolicy
from nemo_like.runtime.hardware import cpu_has_bf16
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.tasks.job import Job


def on_all_ranks(job: Job, function: Callable[[torch.device], None]) -> None:
    run_ranks(Work(function, job.config.device, job.config.trainer.timeout_s), job.world_size)


def make_algorithm(job: Job, total_steps: int) -> Algorithm:
    config = job.config.algorithm
    if isinstance(config, GrpoConfig):
        tokenizer = job.source.tokenizer()
        return Grpo(config, Rollouts(config, job.corpus, tokenizer, job.config.seed, total_steps))
    return Sft(job.corpus)


def make_policy(job: Job, device: torch.device) -> MegatronPolicy:
    in_bf16 = job.config.precision == "bf16"
    if device.type == "cpu" and not (in_bf16 and cpu_has_bf16()):
        replace_kernels(torch.bfloat16 if in_bf16 else torch.float32)
    return MegatronPolicy(job.config, job.source, job.planner, device)
