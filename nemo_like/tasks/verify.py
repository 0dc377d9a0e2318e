"""`task=verify`: a few steps of the user's job, each beside plain transformers."""

import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_like.config import Config
from nemo_like.config.sampler import SamplerConfig
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import on_all_ranks
from nemo_like.verify.shrunk_config import shrink
from nemo_like.verify.steps import verify_jobs

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    config = replace(config, algorithm=config.algorithm.for_verify(config.verify.shrink))
    if config.rollout.uses_servers:
        logger.info("task=verify checks the trainer, and samples with the built-in sampler.")
        config = replace(config, rollout=SamplerConfig())
    with tempfile.TemporaryDirectory() as folder:
        if config.verify.shrink:
            config = shrink(config, Path(folder))
        jobs = [prepare_job(config)]
        if config.precision == "auto" and jobs[0].config.precision != "fp32":
            # bf16 has the kernels that the job will use, but its rounding would hide small faults.
            jobs.insert(0, prepare_job(replace(config, precision="fp32")))
        on_all_ranks(jobs[0], partial(verify_jobs, jobs))
