"""Starting a job's ranks, and what each of them builds."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from nemo_like import heartbeat
from nemo_like.algorithms.base import Algorithm
from nemo_like.algorithms.grpo import Grpo
from nemo_like.algorithms.sft import Sft
from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import GrpoConfig
from nemo_like.engine.cpu import adapt_to_cpu
from nemo_like.engine.policy import MegatronPolicy
from nemo_like.errors import RunError, UserError
from nemo_like.estimate.sizing import largest_microbatches, memory_advice
from nemo_like.models.adapters import InitialAdapters
from nemo_like.rollout.rollouts import Rollouts
from nemo_like.runtime.hardware import cpu_has_bf16, peak_memory_gb
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.training.job import Job
from nemo_like.user_code.worker import close_workers

logger = logging.getLogger(__name__)


def on_all_ranks(job: Job, function: Callable[[torch.device], None]) -> None:
    work = Work(partial(_on_rank, job, function), job.config.device, job.config.trainer.timeout_s)
    run_ranks(work, job.world_size)


def _on_rank(job: Job, function: Callable[[torch.device], None], device: torch.device) -> None:
    _check_agreement(job)
    try:
        function(device)
    except heartbeat.Interrupted:  # Only training has something to save.
        raise RunError(f"A signal stopped task={job.config.task} before it had a result.") from None
    except torch.OutOfMemoryError as error:
        details = " ".join([*getattr(error, "__notes__", []), *str(error).split(" Of the")[:1]])
        raise RunError(
            f"Rank {own_rank()} ran out of GPU memory. {details}\n"
            + memory_advice(job.config, job.demand)
        ) from None
    finally:
        close_workers()


def _check_agreement(job: Job) -> None:
    """Each node chooses these for its own GPUs. Ranks that differed would run different plans."""
    chosen = {
        "precision": job.config.precision,
        "packing.max_tokens": job.config.packing.max_tokens,
        "trainer.recompute": job.config.trainer.recompute,
    }
    first, *others = from_all_ranks(chosen)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in chosen if other[key] != first[key]]:
            key = differing[0]
            raise UserError(
                f"The nodes' hardware differs: rank 0 chose {key}={first[key]}, and rank {rank} "
                f"chose {other[key]}. Set {' and '.join(differing)} to suit the smallest GPU."
            )


def make_algorithm(job: Job, total_steps: int) -> Algorithm:
    config = job.config.algorithm
    if isinstance(config, GrpoConfig):
        tokenizer = job.source.tokenizer()
        answer_is_named = any("answer" in one.columns for one in job.config.data.sources("train"))
        rollouts = Rollouts(
            config, job.corpus, tokenizer, job.config.seed, total_steps, answer_is_named
        )
        return Grpo(config, rollouts)
    return Sft(job.corpus)


def make_policy(
    job: Job, device: torch.device, adapters: InitialAdapters | None = None
) -> MegatronPolicy:
    if device.type == "cpu":
        adapt_to_cpu(job.config.precision, cpu_has_bf16())
    return MegatronPolicy(job.config, job.source, job.planner, device, adapters)


def try_largest_microbatch(job: Job, policy: MegatronPolicy) -> None:
    """So that a GPU that is too small says so now, and not hours into the run."""
    config, microbatches = job.config, largest_microbatches(job.config, job.demand)
    tokens = sum(microbatches[0])
    try:
        policy.try_microbatches(microbatches)
    except torch.OutOfMemoryError as error:
        error.add_note(f"It was trying the job's largest microbatch, of {tokens:,} tokens.")
        raise
    logger.info(
        "The largest microbatch, of %s tokens, fits in %.1f GB (packing.max_tokens=%d, "
        "trainer.recompute=%s).",
        f"{tokens:,}",
        max(from_all_ranks(peak_memory_gb("cuda"))),
        config.packing.max_tokens,
        str(config.trainer.recompute).lower(),
    )
    torch.cuda.reset_peak_memory_stats()  # memory/peak_gb is of the real steps.
