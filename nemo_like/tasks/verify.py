"""`task=verify`: a few steps of the user's job, each beside plain transformers."""

import copy
import gc
import json
import logging
import math
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.collectives import own_rank, rank_count, wait_for_all
from nemo_like.config import Config, DataConfig, GrpoConfig
from nemo_like.engine.policy import MegatronPolicy
from nemo_like.errors import RunError
from nemo_like.models.layout import check_layout
from nemo_like.models.shrink import VOCAB, write_shrunk
from nemo_like.policy import Completion, Metrics, Objective, Request, Sampling
from nemo_like.runtime import watchdog
from nemo_like.sample import IGNORE, Sample
from nemo_like.tasks.job import Job, load_source, prepare_job
from nemo_like.tasks.plain_trainer import PlainTrainer
from nemo_like.tasks.ranks import make_algorithm, make_policy, on_all_ranks

logger = logging.getLogger(__name__)

# Relative errors allowed in the loss and the norm, and in one parameter's gradient.
_TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (5e-2, 0.3)}
_DECODING_TOLERANCES = {"fp32": 1e-3, "bf16": 0.15}  # Root mean square, of sampled logprobs.
_HEADER = "step        loss   reference   grad norm   reference  worst gradient error"


def run(config: Config) -> None:
    config = copy.deepcopy(config)
    if isinstance(config.algorithm, GrpoConfig):
        config.algorithm = config.algorithm.rewarded_by(f"{__name__}:arbitrary_reward")
    with tempfile.TemporaryDirectory() as folder:
        if config.verify.shrink:
            _shrink(config, Path(folder))
        jobs = [prepare_job(config)]
        if config.precision == "auto" and jobs[0].config.precision != "fp32":
            # bf16 has the kernels that the job will use, but its rounding would hide small faults.
            jobs.insert(0, prepare_job(replace(config, precision="fp32")))
        on_all_ranks(jobs[0], partial(_verify_each, jobs))


def arbitrary_reward(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    """Real rewards often tie at first, and a zero gradient would prove nothing."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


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
    steps, order, position = job.config.verify.steps, job.order, 0
    algorithm = make_algorithm(job, steps)
    policy = _ComparedPolicy(make_policy(job, device), job)
    logger.info(_HEADER)
    for step in range(1, steps + 1):
        watchdog.made_progress()
        rows = order.batch(position).tolist()
        position += len(rows)
        algorithm.step(policy, rows, step, job.config.optim.lr)
    scalar, gradient = _TOLERANCES[job.config.precision]
    limits = f"{scalar:g} in loss and norm, and {gradient:g} in any parameter's gradient"
    if job.config.new_tokens:
        limits += f", with sampled logprobs to {_DECODING_TOLERANCES[job.config.precision]:g}"
    if own_rank() == 0 and not policy.updates:
        raise RunError(
            "No step had a target, so nothing was compared. Raise verify.steps, or in GRPO set "
            "algorithm.mask_truncated=false."
        )
    if policy.mismatches:
        raise RunError(
            f"Mismatch with transformers. The {job.config.precision} limits are {limits}."
        )
    return limits


class _ComparedPolicy:
    """The policy, with each rollout and update checked by plain transformers on rank 0."""

    def __init__(self, policy: MegatronPolicy, job: Job) -> None:
        self._policy, self._tolerances = policy, _TOLERANCES[job.config.precision]
        self._decoding_tolerance = _DECODING_TOLERANCES[job.config.precision]
        self._plain = PlainTrainer(job.config, job.source) if own_rank() == 0 else None
        self.updates = self.mismatches = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def generate(
        self, requests: Sequence[Request], count: int, sampling: Sampling
    ) -> list[list[Completion]]:
        """The sampler's logprobs come through the KV cache, and the reference's do not."""
        groups = self._policy.generate(requests, count, sampling)
        if self._plain is not None:
            gaps = []
            for request, group in zip(requests, groups, strict=True):
                for one in group:
                    plain = self._plain.logprobs(request.prompt, one.tokens, sampling.temperature)
                    gaps.append(torch.tensor(one.logprobs) - plain)
            error = torch.cat(gaps).square().mean().sqrt().item()
            matches = error <= self._decoding_tolerance
            self.mismatches += not matches
            verdict = "" if matches else "  MISMATCH"
            logger.info(f"      sampled logprobs differ by {error:.1e}{verdict}")
        wait_for_all()
        return groups

    def train_step(
        self,
        samples: Sequence[Sample],
        objective: Objective,
        lr: float,
        inputs: Mapping[str, Tensor] | None = None,
        needed: Sequence[int] | None = None,
    ) -> Metrics:
        ours = self._policy.train_step(samples, objective, lr, inputs, needed)
        if not ours["train/target_tokens"]:
            return ours
        gradients = self._gather_gradients()
        if self._plain is not None:
            loss, norm, expected = self._plain.train_step(samples, objective, lr, inputs or {})
            self._compare(
                ours["train/loss"], loss, ours["train/grad_norm"], norm, gradients, expected
            )
        wait_for_all()
        return ours

    def _gather_gradients(self) -> list[tuple[str, tuple[slice, ...], Tensor]]:
        pieces = self._policy.optimizer.pieces("grad")
        own = [(piece.name, piece.region, piece.data.cpu().clone()) for piece, _ in pieces]
        ranks = [own] * rank_count()
        dist.gather_object(own, ranks if own_rank() == 0 else None)
        return [piece for rank in ranks for piece in rank]

    def _compare(
        self,
        loss: float,
        plain_loss: float,
        norm: float,
        plain_norm: float,
        gradients: list[tuple[str, tuple[slice, ...], Tensor]],
        expected: dict[str, Tensor],
    ) -> None:
        squares = dict.fromkeys(expected, 0.0)
        for name, region, values in gradients:
            squares[name] += (values - expected[name][region]).square().sum().item()
        sizes = {name: tensor.square().sum().sqrt().item() for name, tensor in expected.items()}
        # A gradient that is zero by symmetry is all rounding, and is judged against the others.
        floor = 1e-3 * max(sizes.values()) + 1e-30
        errors = {name: squares[name] ** 0.5 / max(sizes[name], floor) for name in expected}
        worst = max(errors, key=errors.__getitem__)
        scalar, gradient = self._tolerances
        matches = (
            math.isclose(loss, plain_loss, rel_tol=scalar, abs_tol=scalar / 10)
            and math.isclose(norm, plain_norm, rel_tol=scalar)
            and errors[worst] <= gradient
        )
        self.updates += 1
        self.mismatches += not matches
        figures = "".join(f"{value:12.6f}" for value in (loss, plain_loss, norm, plain_norm))
        verdict = "" if matches else "  MISMATCH"
        logger.info(f"{self.updates:4}{figures}  {errors[worst]:.1e} in {worst}{verdict}")
