"""Which model task=eval scores, and with which settings.

It may be any model, a run's checkpoint, or another model on a run's data. Each case ends in a plain
config whose `model.name` is a Hugging Face folder and whose `run_dir` is the place for the results.
"""

import re
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import torch

from nemo_like.algorithms.table import load_config_class
from nemo_like.config import Config
from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.config.checks import check
from nemo_like.config.dotted import with_settings
from nemo_like.config.fields import settings
from nemo_like.config.lora import LoraConfig
from nemo_like.errors import UserError
from nemo_like.models.source import ModelSource
from nemo_like.runtime import signals
from nemo_like.runtime.checkpoints import Checkpoints, identity
from nemo_like.runtime.launch import run_ranks
from nemo_like.runtime.rank import Work
from nemo_like.runtime.run_dir import default_run_dir
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.runtime.world import find_world
from nemo_like.training.export import (
    base_model,
    choose_checkpoint,
    export,
    is_export_of,
    needed_source,
    saved_lora,
)
from nemo_like.training.inputs import load_source
from nemo_like.training.run_settings import for_evaluation
from nemo_like.training.saved_paths import locate_code, locate_data, locate_functions
from nemo_like.training.trusted_code import require_trusted_algorithm, require_trusted_functions

_SIGNS_OF_TRAINING = (".wandb_id", "config.json", "hf", "*/checkpoints")
_DATA_PATH_KEYS = (
    *("data.train", "data.validation", "data.template"),
    *("algorithm.response_template", "algorithm.teacher"),
)


@dataclass(frozen=True)
class EvaluatedModel:
    name: str  # For people to read.
    step: int = 0
    adapters: Path | None = None  # The checkpoint that holds them.
    reference: ModelSource | None = None  # The run's starting model, if pairs need a reference.
    teacher_fingerprint: str | None = None  # Of the run's teacher.


def choose_model(config: Config) -> tuple[Config, EvaluatedModel]:
    config = replace(config, lora=LoraConfig())  # Only a checkpoint has adapters to score.
    run_dir = Path(config.run_dir or default_run_dir()).expanduser()
    if config.checkpoint.load or Checkpoints(run_dir).steps():
        return _within_run(config)
    _refuse_defaults_in_place_of_a_run(config, run_dir)
    if (run_dir / ".wandb_id").exists():
        run_dir /= "eval-step-000000"  # Clear of a training run's metrics.
    return replace(config, run_dir=str(run_dir)), EvaluatedModel(config.model.name)


def _refuse_defaults_in_place_of_a_run(config: Config, run_dir: Path) -> None:
    """Without a checkpoint, `run_dir` is only a place for the results. That may not be meant."""
    names_model = "model.name" in config.given
    names_data = bool({"data.train", "data.validation"} & config.given)
    is_meant = names_model or names_data
    for pattern in _SIGNS_OF_TRAINING:
        if any(run_dir.glob(pattern)):
            is_meant = names_model and names_data
    if "run_dir" in config.given and not is_meant:
        raise UserError(
            f"run_dir={config.run_dir} has no checkpoint to evaluate. Give the folder of one run "
            "that has, or name the model and the data with model.name and data.validation."
        )


def _within_run(config: Config) -> tuple[Config, EvaluatedModel]:
    """The run's own data and settings, for its checkpoint or for another model."""
    checkpoint = choose_checkpoint(config)
    run_dir = Path(config.run_dir or checkpoint.parent.parent).expanduser()
    saved = read_state(checkpoint)
    config = _with_tokens_of_run(config, saved)
    scores_named_model = _scores_named_model(config, saved)
    config = _with_settings_of_run(config, saved)
    check(config)
    reference = None
    if config.algorithm.needs.reference_logprobs:
        reference = base_model(saved, config, "Rewards are relative to the run's starting model,")
    of_run = EvaluatedModel("", reference=reference, teacher_fingerprint=saved.teacher_fingerprint)
    if scores_named_model:
        name = re.sub(r"[^\w.-]+", "-", config.model.name).strip("-.")[-100:]
        results = run_dir / f"eval-model-{name}"
        model = replace(of_run, name=config.model.name)
        return replace(config, run_dir=str(results)), model

    config = replace(config, run_dir=str(run_dir / f"eval-step-{saved.step:06}"))
    description = f"step {saved.step} of {checkpoint.parent.parent}"
    model = replace(of_run, name=description, step=saved.step)
    if "model.implementation" not in config.given:
        implementation = saved.settings.get("model.implementation", "auto")
        config = with_settings(config, {"model.implementation": implementation})
    if saved.settings["lora.rank"] and config.export.dtype == "auto":
        # As the run validated it. In bf16, merged weights would round the adapters away.
        base = base_model(saved, config)
        config = with_settings(
            config,
            {"lora": saved_lora(saved), "model.name": base.name, "model.revision": base.commit},
        )
        return config, replace(model, adapters=checkpoint)

    folder = _exported(checkpoint, saved.step, run_dir, config).absolute()
    exported_model = replace(config.model, name=str(folder), revision=None, add_tokens=[])
    config = replace(config, model=exported_model)
    if "data.template" not in config.given:  # The export has it, and its file may be gone.
        config = with_settings(config, {"data.template": None})
    return config, model


def _with_tokens_of_run(config: Config, saved: RunState) -> Config:
    """The run's data and template may spell the tokens that it added."""
    tokens = saved.settings.get("model.add_tokens", [])
    if "model.add_tokens" in config.given and config.model.add_tokens != tokens:
        raise UserError(
            f"model.add_tokens={config.model.add_tokens} is not the run's list, which is {tokens}. "
            "Leave it out."
        )
    return with_settings(config, {"model.add_tokens": tokens})


def _scores_named_model(config: Config, saved: RunState) -> bool:
    """The training command names the run's starting model too, and must score the checkpoint."""
    if not {"model.name", "model.revision"} & config.given:
        return False
    if _is_starting_model(config, saved):
        return not (config.data.train or config.data.validation or config.checkpoint.load)
    if config.checkpoint.load:
        raise UserError(
            f"model.name={config.model.name} is not what checkpoint.load={config.checkpoint.load} "
            "was trained from. Give one of the two to score."
        )
    return True


def _is_starting_model(config: Config, saved: RunState) -> bool:
    has_same_name = config.model.name in (saved.settings["model.name"], saved.model_locator)
    if has_same_name and config.model.revision in (None, saved.settings.get("model.revision")):
        return True
    source = load_source(config.model, config.cache_dir, weights=True)
    return source.matches(saved.model_fingerprint)


def _with_settings_of_run(requested: Config, saved: RunState) -> Config:
    """`for_evaluation`, with the inherited code checked and the inherited files found from here."""
    named_functions = requested.algorithm.user_functions
    if "algorithm.name" not in requested.given:
        require_trusted_algorithm(saved, requested.cache_dir)
        requested = replace(requested, algorithm=_saved_algorithm(saved))
    config = for_evaluation(requested, saved)
    algorithm = config.algorithm
    inherited = [spec for spec in algorithm.user_functions if spec not in named_functions]
    require_trusted_functions(algorithm, inherited, saved, config.cache_dir)

    work_dir = Path(saved.work_dir)
    located = {}
    for key, value, _ in settings(config):
        if key in config.given or key == "algorithm.name":
            continue
        if key in _DATA_PATH_KEYS and value == saved.settings.get(key):
            located[key] = locate_data(value, work_dir)
        elif key.startswith("algorithm."):
            located[key] = locate_functions(value, inherited, work_dir)
    return with_settings(config, located)


def _saved_algorithm(saved: RunState) -> AlgorithmConfig:
    """This imports the algorithm's file."""
    name = locate_code(saved.settings["algorithm.name"], Path(saved.work_dir))
    config_class = load_config_class(name)
    values = {}
    for field in fields(config_class):
        if f"algorithm.{field.name}" in saved.settings:
            values[field.name] = saved.settings[f"algorithm.{field.name}"]
    try:
        return config_class(**values | {"name": name})
    except TypeError as error:  # It has gained a key that has no default.
        raise UserError(
            f"The run's settings no longer suit {name} ({error}). Add algorithm={name}, and the "
            "keys that it needs."
        ) from None


def _exported(checkpoint: Path, step: int, run_dir: Path, config: Config) -> Path:
    """A folder with the checkpoint's model. It is written unless the run has one already."""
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
        # Its download and hashes are remembered. The first ones are too slow for the watchdog.
        needed_source(checkpoint, config)
        # In another process: once torch has started its threads, this one could not fork ranks.
        work = partial(_export_on_rank, checkpoint, folder, config)
        run_ranks(Work(work, "cpu", config.trainer.timeout_s), 1)
        signals.exit_on_stop(config.trainer.stop_marker)
    return folder


def _export_on_rank(checkpoint: Path, folder: Path, config: Config, _: torch.device) -> None:
    export(checkpoint, folder, config)
