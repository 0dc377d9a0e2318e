"""Starting a job's ranks, and what each of them builds.

This is where the algorithm and the engine are put together, so that neither imports the other.
Training, evaluation and verification all build their parts here, and so run the same code.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.algorithms.base import Algorithm, RunContext
from nemo_like.algorithms.table import load_algorithm
from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.config import Config
from nemo_like.config.algorithm import REFERENCE
from nemo_like.config.lora import LoraConfig
from nemo_like.engine.cpu import adapt_to_cpu
from nemo_like.engine.decoding.sampler import NativeSampler
from nemo_like.engine.layers.kernel_check import check_divergence_kernels, check_fast_kernels
from nemo_like.engine.model import MegatronModel, ModelSetup
from nemo_like.engine.scheduling import BatchScheduler
from nemo_like.engine.teacher import Teacher
from nemo_like.engine.topology import Topology, connect, create_topology
from nemo_like.engine.trainer import MegatronTrainer
from nemo_like.errors import RunError, UserError
from nemo_like.estimate.sizing import longest_sample, memory_advice
from nemo_like.estimate.worst_case import largest_microbatches
from nemo_like.interfaces import FrozenModels, Models, Sampler
from nemo_like.models.adapters import InitialAdapters, initial_adapters
from nemo_like.models.architecture import Architecture
from nemo_like.models.source import ModelSource
from nemo_like.models.teacher import frozen_layout
from nemo_like.planning.planner import Planner
from nemo_like.runtime.hardware import cpu_has_bf16, peak_memory_gb
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.servers.fleet import Fleet
from nemo_like.servers.probe import probe_sample
from nemo_like.servers.sampler import ServerSampler
from nemo_like.training.job import Job
from nemo_like.user_code.worker import close_workers

logger = logging.getLogger(__name__)


def on_all_ranks(job: Job, function: Callable[[torch.device], None]) -> None:
    config = job.config
    on_rank = partial(_on_rank, job, function)
    work = Work(on_rank, config.device, config.trainer.timeout_s, config.rollout.has_remote_urls)
    run_ranks(work, job.world_size)


def _on_rank(job: Job, function: Callable[[torch.device], None], device: torch.device) -> None:
    _check_agreement(job)
    try:
        function(device)
    except heartbeat.Interrupted:  # Only training has something to save.
        raise RunError(f"A signal stopped task={job.config.task} before it had a result.") from None
    except torch.OutOfMemoryError as error:
        shortfall = str(error).partition(" Of the")[0]  # The rest is about torch's allocator.
        details = " ".join([*getattr(error, "__notes__", []), shortfall])
        raise RunError(
            f"Rank {own_rank()} ran out of GPU memory. {details}\n"
            + memory_advice(job.config, job.source.architecture, job.worst_case)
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
    config = job.config
    context = RunContext(
        job.corpus,
        config.data,
        job.source,
        config.seed,
        total_steps,
        config.trainer.batch_size,
        longest_sample(config, job.source.architecture),
    )
    return load_algorithm(config.algorithm.name)(config.algorithm, context)


def load_policy(
    job: Job, device: torch.device, adapters: InitialAdapters | None = None
) -> MegatronModel:
    """This rank's share of the model and any teacher. Without `adapters`, LoRA gets new ones."""
    config = job.config
    topology = join_layout(config, job.source.architecture, device)
    adapters = adapters or initial_adapters(job.source, config.lora, config.seed)
    policy = build_policy(config, job.source, job.planner, topology, adapters)
    if job.teacher is not None:
        _add_teacher(policy, job.teacher, config)
    if device.type == "cuda" and config.precision == "bf16":
        _check_kernels(policy, job.planner.packing.max_tokens, config.algorithm.needs.entropy)
    return policy


def _add_teacher(policy: MegatronModel, source: ModelSource, config: Config) -> None:
    needs = config.algorithm.needs.teacher
    assert needs
    if switch := source.architecture.rope_switch:
        switches = [*policy.scheduler.rope_switches, switch]
        policy.scheduler = replace(policy.scheduler, rope_switches=switches)
    parallel = frozen_layout(config.parallel, source.architecture)
    no_adapters = InitialAdapters({}, config.seed)
    setup = ModelSetup(source, parallel, LoraConfig(), no_adapters, policy.setup.dtype, False)
    stages = MegatronModel(setup, policy.scheduler).stages
    policy.teacher = Teacher(stages, policy.stages[-1], needs.reverse)


def _check_kernels(policy: MegatronModel, max_tokens: int, needs_entropy: bool) -> None:
    teacher = policy.teacher
    check_fast_kernels(policy.stages, max_tokens, needs_entropy, teacher.stages if teacher else ())
    if teacher and teacher.head:
        rows = len(teacher.head[0])
        check_divergence_kernels(
            policy.stages[-1], teacher.stages[-1], rows, teacher.reverse, max_tokens
        )


def join_layout(config: Config, architecture: Architecture, device: torch.device) -> Topology:
    """Prepare this process for the job's device, and connect it to the other ranks."""
    if device.type == "cpu":
        adapt_to_cpu(config.precision, cpu_has_bf16())
    topology = create_topology(config.parallel, device)
    if device.type == "cuda":
        connect(topology, architecture, config.parallel.vpp > 1)
    return topology


def build_policy(
    config: Config,
    source: ModelSource,
    planner: Planner,
    topology: Topology,
    adapters: InitialAdapters,
) -> MegatronModel:
    rope_switch = source.architecture.rope_switch
    scheduler = BatchScheduler(
        planner,
        topology,
        shares_prefixes=config.packing.share_prompts,
        counts_every_token=config.model.router_aux_coef > 0,
        trains_all_weights=not config.lora.rank,
        rope_switches=[rope_switch] if rope_switch else [],
    )
    setup = ModelSetup(
        source,
        config.parallel,
        config.lora,
        adapters,
        dtype=torch.bfloat16 if config.precision == "bf16" else torch.float32,
        recompute=bool(config.trainer.recompute),
    )
    return MegatronModel(setup, scheduler)


def make_trainer(job: Job, policy: MegatronModel) -> MegatronTrainer:
    config = job.config
    metrics = config.algorithm.needs.metrics
    return MegatronTrainer(policy, config.optim, config.model.router_aux_coef, metrics)


def rollout_servers(job: Job, run_dir: Path) -> AbstractContextManager[Fleet | None]:
    """The job's servers, if it samples on any. Its own run for as long as the block does."""
    if not job.config.rollout.uses_servers:
        return nullcontext()
    return Fleet(job.config, job.source, job.worst_case.longest, run_dir)


def make_models(
    job: Job, policy: MegatronModel, fleet: Fleet | None = None, loads_frozen: bool = True
) -> Models:
    needs = job.config.algorithm.needs
    sampler: Sampler
    if fleet is None:
        cache_bytes = needs.sampling.kv_cache_bytes if needs.sampling else 0
        sampler = NativeSampler(policy, cache_bytes, job.config.trainer.cuda_graphs)
    else:
        probe = probe_sample(job.corpus.train, job.worst_case.longest_trained)
        sampler = ServerSampler(fleet, policy, probe)
    frozen = FrozenModels()
    if loads_frozen and REFERENCE in needs.frozen_models:
        frozen[REFERENCE] = policy.starting_model()
    return Models(policy, sampler, frozen)


def try_largest_microbatch(job: Job, trainer: MegatronTrainer) -> None:
    """So that a GPU that is too small says so now, and not hours into the run."""
    config = job.config
    microbatches = largest_microbatches(config, job.worst_case)
    tokens = sum(microbatches[0])
    try:
        trainer.try_microbatches(microbatches)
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
