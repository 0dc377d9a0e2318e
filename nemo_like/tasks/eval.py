"""`task=eval`: validation alone, of any model or checkpoint."""

import copy
import json
import logging
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from nemo_like import heartbeat
from nemo_like.collectives import own_rank
from nemo_like.config import Config
from nemo_like.config.checks import check
from nemo_like.config.fields import as_tree
from nemo_like.config.model import LoraConfig
from nemo_like.engine.state.checkpoint import read_weights
from nemo_like.errors import RunError, UserError
from nemo_like.models.adapters import InitialAdapters, adapter_shapes
from nemo_like.runtime import signals
from nemo_like.runtime.checkpoints import Checkpoints, identity
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.runtime.report import write_records
from nemo_like.runtime.run_dir import default_run_dir, enter_run_dir, set_aside
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.runtime.world import find_world
from nemo_like.tasks import TaskFolders
from nemo_like.training.export import (
    base_model,
    choose_checkpoint,
    export,
    is_export_of,
    saved_lora,
)
from nemo_like.training.job import Job, load_source, prepare_job
from nemo_like.training.ranks import load_policy, make_algorithm, make_models, on_all_ranks
from nemo_like.training.run_settings import for_evaluation

logger = logging.getLogger(__name__)

_METRICS, _COMPLETIONS, _ABOUT = "metrics.jsonl", "completions.jsonl", "evaluation.json"


@dataclass(frozen=True)
class _Subject:
    """The model that is scored."""

    name: str
    step: int = 0
    adapters: Path | None = None  # The checkpoint that holds them.


def run(config: Config) -> TaskFolders:
    config = copy.deepcopy(config)
    config.lora = LoraConfig()  # Only a checkpoint has adapters to score.
    run_dir = Path(config.run_dir or default_run_dir()).expanduser()
    if config.checkpoint.load or Checkpoints(run_dir).steps():
        config, subject = _within_run(config)
    else:
        _refuse_defaults_in_place_of_a_run(config, run_dir)
        if (run_dir / ".wandb_id").exists():
            run_dir /= "eval-step-000000"  # Clear of a training run's metrics.
        config.run_dir, subject = str(run_dir), _Subject(config.model.name)
    job = prepare_job(config)
    on_all_ranks(job, partial(_evaluate, job, subject))
    return TaskFolders(Path(str(config.run_dir)).absolute())


def _refuse_defaults_in_place_of_a_run(config: Config, run_dir: Path) -> None:
    """Without a checkpoint, `run_dir` is only a place for the results. That may not be meant."""
    chosen = ["model.name" in config.given, bool({"data.train", "data.validation"} & config.given)]
    signs_of_training = (".wandb_id", "config.json", "hf", "*/checkpoints")
    looks_trained = any(any(run_dir.glob(name)) for name in signs_of_training)
    if "run_dir" in config.given and not (all(chosen) if looks_trained else any(chosen)):
        raise UserError(
            f"run_dir={config.run_dir} has no checkpoint to evaluate. Give the folder of one run "
            "that has, or name the model and the data with model.name and data.validation."
        )


def _within_run(config: Config) -> tuple[Config, _Subject]:
    """The run's own data and settings, for its checkpoint or for another model."""
    checkpoint = choose_checkpoint(config)
    run_dir = Path(config.run_dir or checkpoint.parent.parent).expanduser()
    state = read_state(checkpoint)
    scores_named_model = _scores_named_model(config, state)
    config = for_evaluation(config, state)
    config.checkpoint.best, config.trainer.validate_every = None, 0
    check(config)
    if scores_named_model:
        name = re.sub(r"[^\w.-]+", "-", config.model.name).strip("-.")[-100:]
        config.run_dir = str(run_dir / f"eval-model-{name}")
        return config, _Subject(config.model.name)

    subject = _Subject(f"step {state.step} of {checkpoint.parent.parent}", state.step)
    if state.settings["lora.rank"] and config.export.dtype == "auto":
        # As the run validated it. In bf16, merged weights would round the adapters away.
        config.lora, base = saved_lora(state), base_model(state, config)
        config.model = replace(config.model, name=base.name, revision=base.commit)
        subject = replace(subject, adapters=checkpoint)
    else:
        folder = _exported(checkpoint, state.step, run_dir, config).absolute()
        config.model = replace(config.model, name=str(folder), revision=None)
        if "data.template" not in config.given:
            config.data.template = None  # The export has it, and its file may be gone.
    config.run_dir = str(run_dir / f"eval-step-{state.step:06}")
    return config, subject


def _scores_named_model(config: Config, state: RunState) -> bool:
    """The training command names the run's starting model too, and must score the checkpoint."""
    model, saved = config.model, state.settings
    if not {"model.name", "model.revision"} & config.given:
        return False
    is_start = model.name in (saved["model.name"], state.model_locator)
    is_start = is_start and model.revision in (None, saved.get("model.revision"))
    is_start = is_start or load_source(config, weights=True).matches(state.model_fingerprint)
    if config.checkpoint.load and not is_start:
        raise UserError(
            f"model.name={model.name} is not what checkpoint.load={config.checkpoint.load} was "
            "trained from. Give one of the two to score."
        )
    is_named_alone = not (config.data.train or config.data.validation or config.checkpoint.load)
    return is_named_alone or not is_start


def _exported(checkpoint: Path, step: int, run_dir: Path, config: Config) -> Path:
    if is_export_of(checkpoint, run_dir / "hf", config.export):
        return run_dir / "hf"
    name = f"hf-step-{step:06}"
    if checkpoint.resolve().parent != Checkpoints(run_dir).root.resolve():
        name += f"-{identity(checkpoint)[:8]}"  # It is of another run.
    if config.export.dtype != "auto":
        name += f"-{config.export.dtype}"
    folder = run_dir / name
    if find_world():  # Every rank comes here. One of them writes, and the others wait for it.
        export(checkpoint, folder, config)
    elif not is_export_of(checkpoint, folder, config.export):
        # In another process: once torch has started its threads, this one could not fork ranks.
        work = partial(_export_on_rank, checkpoint, folder, config)
        run_ranks(Work(work, "cpu", config.trainer.timeout_s), 1)
        signals.exit_on_stop(config.trainer.stop_marker)
    return folder


def _export_on_rank(checkpoint: Path, folder: Path, config: Config, _: torch.device) -> None:
    export(checkpoint, folder, config)


def _evaluate(job: Job, subject: _Subject, device: torch.device) -> None:
    config, dataset = job.config, job.corpus.validation
    assert dataset is not None
    algorithm, run_dir = make_algorithm(job, subject.step), enter_run_dir(config.run_dir)
    adapters = None
    if subject.adapters:
        shapes = adapter_shapes(job.source.architecture, config.lora)
        adapters = InitialAdapters(shapes, config.seed, read_weights(subject.adapters, shapes))
    models = make_models(job, load_policy(job, device, adapters), loads_frozen=False)
    with heartbeat.interruptible():
        validation = algorithm.validate(dataset, subject.step, models)
    metrics = validation.metrics
    data = _data_name(config)
    if own_rank() == 0:
        _set_earlier_results_aside(run_dir)
        about = {"model": subject.name, "data": data, "config": as_tree(config)}
        replace_text(run_dir / _ABOUT, json.dumps(about, indent=2))
        write_records(run_dir / _METRICS, [{"step": subject.step, **metrics}])
        if validation.records:
            write_records(run_dir / _COMPLETIONS, validation.records)
        if validation.is_unscored:
            raise RunError(
                f"No completion got a reward; they are in {run_dir}. Check algorithm.rewards, "
                "and that the rows have the columns that it reads."
            )
    logger.info("Evaluated %s on %d rows of %s.", subject.name, len(dataset), data)
    figures = "".join(f"\n  {name}  {value:.4f}" for name, value in metrics.items())
    logger.info("The results are in %s%s", run_dir, figures)


def _data_name(config: Config) -> str:
    key = "validation" if config.data.validation else "train"
    paths = ", ".join(source.path for source in config.data.sources(key))
    return f"the held-out part of {paths}" if config.data.validation_fraction else paths


def _set_earlier_results_aside(run_dir: Path) -> None:
    results = [run_dir / name for name in (_METRICS, _COMPLETIONS, _ABOUT)]
    if earlier := [path for path in results if path.exists()]:
        logger.info("The earlier results are now in %s", set_aside(run_dir, earlier))
