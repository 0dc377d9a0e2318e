"""Scoring one model on the job's ranks, and writing the results: the work of task=eval.

The score is the algorithm's own validation, so it can be compared with what training has logged.
"""

import gc
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.algorithms.base import Validation
from nemo_like.algorithms.reference import ReferenceLogprobs
from nemo_like.collectives import own_rank
from nemo_like.config import Config
from nemo_like.config.data import DataConfig
from nemo_like.config.fields import as_tree
from nemo_like.config.lora import LoraConfig
from nemo_like.engine.state.checkpoint import SavedWeights
from nemo_like.errors import RunError, UserError
from nemo_like.models.adapters import InitialAdapters, adapter_shapes
from nemo_like.models.layout import check_layout
from nemo_like.models.source import ModelSource
from nemo_like.models.teacher import frozen_layout, require_same_tokens
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.report import write_records
from nemo_like.runtime.run_dir import enter_run_dir, set_aside
from nemo_like.training.evaluated_model import EvaluatedModel
from nemo_like.training.job import Job
from nemo_like.training.ranks import load_policy, make_algorithm, make_models, rollout_servers

logger = logging.getLogger(__name__)

_METRICS = "metrics.jsonl"
_COMPLETIONS = "completions.jsonl"
_ABOUT = "evaluation.json"


def evaluate(
    job: Job,
    model: EvaluatedModel,
    check_model: Callable[[torch.device], None],
    device: torch.device,
) -> None:
    """All ranks call this."""
    config = job.config
    dataset = job.corpus.validation
    assert dataset is not None
    algorithm = make_algorithm(job, model.step)
    check_model(device)
    run_dir = enter_run_dir(config.run_dir)
    adapters = None
    if model.adapters:
        shapes = adapter_shapes(job.source.architecture, config.lora)
        saved = SavedWeights(model.adapters).read_whole(shapes)
        adapters = InitialAdapters(shapes, config.seed, saved)
    with rollout_servers(job, run_dir) as fleet:
        reference = algorithm.context.reference
        if model.reference is not None:
            _score_pairs(reference, model.reference, job, device)
            gc.collect()  # The policy needs its memory.
        policy = load_policy(job, device, adapters)
        models = make_models(job, policy, fleet, loads_frozen=False)
        models.sampler.update_weights(0)
        with heartbeat.interruptible():
            if config.algorithm.needs.reference_logprobs and model.reference is None:
                logger.info(
                    "Without a run the model is its own reference, so every margin is 0. To score "
                    "it against a run's starting model, add run_dir=RUN."
                )
                reference.score_all(policy, dataset)
            validation = algorithm.validate(dataset, model.step, models)
    if own_rank() != 0:
        return

    _write_results(run_dir, config, model, validation)
    if validation.is_unscored:
        raise RunError(
            f"No completion got a reward; they are in {run_dir}. Check algorithm.rewards, "
            "and that the rows have the columns that it reads."
        )
    logger.info("Evaluated %s on %d rows of %s.", model.name, len(dataset), _data_name(config.data))
    figures = "".join(f"\n  {name}  {value:.4f}" for name, value in validation.metrics.items())
    logger.info("The results are in %s%s", run_dir, figures)


def check_reference(job: Job, reference: ModelSource) -> None:
    """The user may have named a model that is not of the run's kind."""
    try:
        require_same_tokens(reference, job.source)
        check_layout(replace(job.config.parallel, stage_layers=None), reference.architecture)
    except UserError as error:
        raise UserError(f"The run's starting model is the reference. {error}") from None


def check_teacher(job: Job, fingerprint: str, *, is_named: bool) -> None:
    """The run's teacher may be a folder that has been written again since."""
    if job.teacher is None or job.teacher.matches(fingerprint):
        return
    change = f"{job.teacher.name} is not the teacher that the run learnt from"
    if not is_named:
        raise UserError(
            f"{change}: its weights or config have changed. Restore it, or add "
            f"algorithm.teacher={job.teacher.name} to score against it as it is now."
        )
    logger.warning("%s, so val/loss cannot be compared with the run's.", change)


def _score_pairs(
    logprobs: ReferenceLogprobs, source: ModelSource, job: Job, device: torch.device
) -> None:
    assert job.corpus.validation is not None
    parallel = frozen_layout(job.config.parallel, source.architecture)
    config = replace(job.config, parallel=parallel, lora=LoraConfig())
    model = load_policy(replace(job, config=config, source=source), device)
    with heartbeat.interruptible():
        logprobs.score_all(model, job.corpus.validation)


def _write_results(
    run_dir: Path, config: Config, model: EvaluatedModel, validation: Validation
) -> None:
    earlier = []
    for name in (_METRICS, _COMPLETIONS, _ABOUT):
        if (run_dir / name).exists():
            earlier.append(run_dir / name)
    if earlier:
        logger.info("The earlier results are now in %s", set_aside(run_dir, earlier))
    about = {"model": model.name, "data": _data_name(config.data), "config": as_tree(config)}
    replace_text(run_dir / _ABOUT, json.dumps(about, indent=2))
    write_records(run_dir / _METRICS, [{"step": model.step, **validation.metrics}])
    if validation.records:
        write_records(run_dir / _COMPLETIONS, validation.records)


def _data_name(config: DataConfig) -> str:
    key = "validation" if config.validation else "train"
    paths = ", ".join(source.path for source in config.sources(key))
    if config.validation_fraction:
        return f"the held-out part of {paths}"
    return paths
