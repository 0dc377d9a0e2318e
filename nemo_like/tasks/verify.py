"""`task=verify`: a few steps of the user's job, each beside plain transformers."""

import copy
import gc
import json
import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nemo_like import heartbeat
from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.config import Config
from nemo_like.config.data import DataConfig
from nemo_like.errors import RunError
from nemo_like.models.layout import check_layout
from nemo_like.models.shrink import VOCAB, write_shrunk
from nemo_like.sample import IGNORE
from nemo_like.training.job import Job, load_source, prepare_job
from nemo_like.training.ranks import make_algorithm, make_policy, on_all_ranks
from nemo_like.verify.compared import ComparedPolicy
from nemo_like.verify.limits import GRADIENT, LOGPROBS, ROUNDING_MULTIPLE, SCALAR

logger = logging.getLogger(__name__)

_FAULTS_SHOWN = 3
_HEADER = "step        loss   reference   grad norm   reference  worst gradient error"


def run(config: Config) -> None:
    config = copy.deepcopy(config)
    if isinstance(config.algorithm, GrpoConfig):
        rewarded = config.algorithm.rewarded_by("nemo_like.rewards.arbitrary:arbitrary_reward")
        config.algorithm = replace(rewarded, resample_rounds=0)
    with tempfile.TemporaryDirectory() as folder:
        if config.verify.shrink:
            _shrink(config, Path(folder))
        jobs = [prepare_job(config)]
        if config.precision == "auto" and jobs[0].config.precision != "fp32":
            # bf16 has the kernels that the job will use, but its rounding would hide small faults.
            jobs.insert(0, prepare_job(replace(config, precision="fp32")))
        on_all_ranks(jobs[0], partial(_verify_each, jobs))


def _shrink(config: Config, folder: Path) -> None:
    parallel, source = config.parallel, load_source(config, weights=False)
    check_layout(parallel, source.architecture)
    layers = min(source.architecture.layers, parallel.pp * parallel.vpp + 1)
    write_shrunk(source, layers, parallel.tp, folder)
    needed = parallel.ep // math.gcd(parallel.ep, parallel.tp * parallel.cp)
    parallel.dp = needed if needed > 1 else min(parallel.dp or 1, 2)
    parallel.stage_layers = None
    config.trainer.batch_size = min(config.trainer.batch_size, 8)
    rng, longest = np.random.default_rng(config.seed), max(48, 2 * parallel.pad_multiple)
    with (folder / "rows.jsonl").open("w") as file:
        for length in rng.integers(4, longest, config.trainer.batch_size * config.verify.steps):
            ids = rng.integers(1, VOCAB, length).tolist()
            labels = [IGNORE] * (length // 2) + ids[length // 2 :]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)
    if isinstance(config.algorithm, GrpoConfig):
        config.algorithm = replace(config.algorithm, max_new_tokens=8)
    if config.lora.rank and config.lora.tokens != []:
        config.lora.tokens = [1, VOCAB - 1]  # On the first TP rank and on the last.
    config.model.revision = None
    config.model.name, config.cache_dir = str(folder), str(folder / "cache")
    config.data = DataConfig(train=str(folder / "rows.jsonl"), max_length=longest + 8)
    config.packing.max_tokens = None
    logger.info("Shrunk to %d layers and dp=%d, with random weights and rows.", layers, parallel.dp)


def _verify_each(jobs: Sequence[Job], device: torch.device) -> None:
    verdicts = []
    for job in jobs:
        verdicts.append(f"in {job.config.precision} to {_verify(job, device)}")
        gc.collect()  # The next model needs this one's memory.
    logger.info("Verified: this layout equals transformers %s.", ", and ".join(verdicts))


def _verify(job: Job, device: torch.device) -> str:
    """Returns the limits that it kept to."""
    config, order, position = job.config, job.order, 0
    algorithm = make_algorithm(job, config.verify.steps)
    policy = ComparedPolicy(make_policy(job, device), config, job.source)
    logger.info(_HEADER)
    for step in range(1, config.verify.steps + 1):
        heartbeat.beat()
        rows = order.batch(position).tolist()
        position += len(rows)
        algorithm.step(policy, rows, step, config.optim.peak_lr)
        if policy.checker:
            policy.checker.check_step_is_complete()
    if policy.checker and policy.checker.mismatches:
        faults = "; ".join(policy.checker.mismatches[:_FAULTS_SHOWN])
        raise RunError(
            f"Mismatch with transformers in {config.precision}. It began with: {faults}."
        )
    if policy.checker and not policy.checker.has_seen_a_gradient:
        raise RunError(
            "No step had a gradient, so nothing was compared. Raise verify.steps. In GRPO, set "
            "algorithm.mask_truncated=false, and sample so that completions differ."
        )
    if config.precision == "bf16":
        return f"{ROUNDING_MULTIPLE} times what transformers itself loses in bf16"
    return (
        f"{SCALAR:g} in loss and norm, {GRADIENT:g} in any parameter's gradient and "
        f"{LOGPROBS:g} in logprobs"
    )
