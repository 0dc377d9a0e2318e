"""The entry point of the check before step 1, and the words in which it refuses a job.

It leaves a job that passes as it found it: with its random state, its settings and its memory.
"""

import gc
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from nemo_like.config import Config
from nemo_like.config.algorithm import AlgorithmConfig, Needs
from nemo_like.config.dotted import with_settings
from nemo_like.config.lora import LoraConfig
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture
from nemo_like.models.teacher import about_teacher
from nemo_like.runtime.rank import on_abort
from nemo_like.training.job import Job
from nemo_like.training.ranks import join_layout
from nemo_like.verify.startup.alternatives import NOT_SUPPORTED, advise, advise_alone
from nemo_like.verify.startup.comparison import Fault, Verdict
from nemo_like.verify.startup.failures import Failed, Stranded, TrialError, failing_together
from nemo_like.verify.startup.small_model import SmallModel, write_small_model
from nemo_like.verify.startup.trial import run_trial

logger = logging.getLogger(__name__)


class _OnlyScoring(AlgorithmConfig):
    """In place of the job's algorithm, so that a teacher is not asked to decode."""

    @property
    def needs(self) -> Needs:
        return Needs("samples", [])


def check_models(job: Job, device: torch.device) -> None:
    """All ranks call this. After its UserError their process groups are no longer the job's."""
    _check_model(job.config, job.source, device, "this config")
    if job.teacher is not None:
        frozen = {"algorithm": _OnlyScoring(), "lora": LoraConfig(), "model.router_aux_coef": 0.0}
        config = with_settings(job.config, frozen | {"trainer.recompute": False})
        with about_teacher():
            _check_model(config, job.teacher, device, "the teacher's config")


def _check_model(config: Config, source: ModelSource, device: torch.device, what: str) -> None:
    if not isinstance(source.architecture, TransformersArchitecture):
        return
    started = time.perf_counter()
    with _checking(device) as folder:
        verdict = _refuse_unless_it_matches(config, source, device, folder)
    logger.info(
        "A small model of %s matches transformers in this layout, to %.0e in logprobs "
        "and %.0e in gradients (%.1f s).",
        what,
        verdict.logprob_error,
        verdict.gradient_error,
        time.perf_counter() - started,
    )


def try_job_layout(config: Config, source: ModelSource, device: torch.device) -> Verdict:
    """The same check, without advice. The ranks can go on, unless one raises `Stranded`."""
    topology = join_layout(config, source.architecture, device)
    with _checking(device) as folder:
        try:
            return run_trial(_small_model(config, source, folder), config, topology)
        except Failed as failed:
            return Verdict(failed.fault)


def _refuse_unless_it_matches(
    config: Config, source: ModelSource, device: torch.device, folder: Path
) -> Verdict:
    topology = join_layout(config, source.architecture, device)
    try:
        small = _small_model(config, source, folder)
    except TrialError as failed:
        advice = f"It cannot be checked, so {NOT_SUPPORTED}"
        raise _refusal(source, failed.fault, advice) from None
    fault = None
    try:
        verdict = run_trial(small, config, topology)
        fault = verdict.fault
        if fault is None:
            return verdict
        advice = advise(small, config, device)
    except Stranded as stranded:
        fault = fault or stranded.fault
        advice = advise_alone(small, config)
    raise _refusal(source, fault, advice)


def _small_model(config: Config, source: ModelSource, folder: Path) -> SmallModel:
    with failing_together("making it in plain transformers"):
        small = SmallModel(config, write_small_model(config, source, folder))
        small.expected(draw=0)
    return small


def _refusal(source: ModelSource, fault: Fault, advice: str) -> UserError:
    return UserError(
        f"model.name={source.name}: a small model of this config was tried in the job's layout, "
        f"and {fault.cause}. {fault.detail}\n{advice}"
    )


@contextmanager
def _checking(device: torch.device) -> Iterator[Path]:
    """Gives this rank's folder for the small model."""
    with tempfile.TemporaryDirectory(prefix="nemo-like-check-") as folder, _exact_and_quiet():
        on_abort(partial(shutil.rmtree, folder))
        yield Path(folder)
    gc.collect()  # A model's hooks refer to each other.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@contextmanager
def _exact_and_quiet() -> Iterator[None]:
    """Everything computes in true fp32, shows no progress bar, and draws from a spare generator."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
        for backend in backends:
            if backend.allow_tf32:
                stack.callback(setattr, backend, "allow_tf32", True)
                backend.allow_tf32 = False
        if transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield
