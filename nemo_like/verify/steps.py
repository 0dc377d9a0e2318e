"""The steps of `task=verify`, which every rank runs.

They use the algorithm and the engine that training uses. There is no schedule, validation or
saving, since none of those depends on the layout's arithmetic.
"""

import gc
import logging
from collections.abc import Sequence

import torch

from nemo_like import heartbeat
from nemo_like.algorithms.base import Algorithm
from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.collectives import own_rank
from nemo_like.training.job import Job
from nemo_like.training.ranks import load_policy, make_algorithm, make_models, make_trainer
from nemo_like.verify import limits
from nemo_like.verify.checker import Checker
from nemo_like.verify.compared import ComparedTrainer, compared_models
from nemo_like.verify.startup import check_models

logger = logging.getLogger(__name__)

_HEADER = "step        loss   reference   grad norm   reference  worst gradient error"


def verify_jobs(jobs: Sequence[Job], device: torch.device) -> None:
    """The jobs differ only in their precision. A mismatch raises a RunError on rank 0."""
    check_models(jobs[-1], device)
    verdicts = []
    for job in jobs:
        algorithm = make_algorithm(job, job.config.verify.steps)
        formulas = _formulas_of(algorithm)
        _verify_job(job, algorithm, formulas, device)
        gc.collect()  # The next model needs this one's memory.
        precision = job.config.precision
        verdicts.append(f"in {precision} to {limits.describe(precision)}")
    logger.info("Verified: this layout equals transformers %s.", ", and ".join(verdicts))
    if formulas is None:
        logger.info(
            "The loss formula itself was not independently checked: both sides used the "
            "algorithm's own objective."
        )


def _formulas_of(algorithm: Algorithm) -> PlainFormulas | None:
    """Inherited formulas do not count, because a subclass may well train by another loss."""
    if "plain_formulas" not in vars(type(algorithm)):
        return None
    return algorithm.plain_formulas()


def _verify_job(
    job: Job, algorithm: Algorithm, formulas: PlainFormulas | None, device: torch.device
) -> None:
    config = job.config
    policy = load_policy(job, device)
    order = job.order
    rows_of_steps: list[list[int]] = []
    for _ in range(config.verify.steps):
        rows_of_steps.append(order.batch(sum(map(len, rows_of_steps))).tolist())
        if config.algorithm.needs.reference_logprobs:
            algorithm.context.reference.score(policy, job.corpus.train, rows_of_steps[-1])
    trainer = make_trainer(job, policy)
    checker = None
    if own_rank() == 0:
        checker = Checker(config, job.source, formulas, device, job.teacher)
    compared_trainer = ComparedTrainer(trainer, checker)
    models = compared_models(make_models(job, policy), compared_trainer)

    logger.info(_HEADER)
    for step, rows in enumerate(rows_of_steps, 1):
        heartbeat.beat()
        with heartbeat.interruptible():
            experience = algorithm.collect(rows, step, models)
        if checker:
            checker.begin_updates(rows)
        trainer.begin_step(config.optim.peak_lr)
        algorithm.update(experience.data, models, compared_trainer)
        models.sampler.update_weights(trainer.optimizer.updates)
        if checker:
            checker.end_updates()
    if checker:
        checker.raise_unless_verified()
