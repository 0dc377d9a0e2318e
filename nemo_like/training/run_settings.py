"""What a job takes over from the settings of the run that it resumes or evaluates.

Each function derives a new requested config, which is then resolved like any other. None of them
reads a file. The rules for `algorithm.*` keys are the algorithm's own.
"""

from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from nemo_like.config import Config
from nemo_like.config.algorithm import AlgorithmConfig, algorithm_keys
from nemo_like.config.dotted import with_settings
from nemo_like.config.fields import settings
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import RunState

# The defaults that decide what is learnt, and that follow from the job or the release.
_KEPT_ON_RESUME = ("optim.lr", "data.max_length", "data.overlong", "lora.tokens")
_KEPT_FOR_EVALUATION = ("data.", "seed", "precision")
_VALIDATION_KEYS = {"data.validation", "data.validation_fraction"}
_BUNDLED = "nemo_like/data/bundled"
TEACHER_REVISION = "algorithm.teacher_revision"


def for_resume(requested: Config, saved: RunState) -> Config:
    """A key that the user never set keeps the value that the run began with."""
    if not is_algorithm_of(saved, requested.algorithm.name):
        return requested  # This is no resume, and is refused with its cause later.
    chosen = requested.given | set(saved.given)
    kept = {key: saved.settings[key] for key in _KEPT_ON_RESUME if key not in chosen}

    if kept.get("data.max_length"):  # The prompts keep their room if the completions change.
        kept["data.max_length"] += requested.algorithm.needs.new_tokens
        kept["data.max_length"] -= as_trained(requested.algorithm, saved).needs.new_tokens
    if requested.data.train is None:
        kept["data.train"] = bundled_file(saved.settings["data.train"])
    saved_model = (saved.settings["model.name"], saved.settings.get("model.revision"))
    if saved.model_commit and (requested.model.name, requested.model.revision) == saved_model:
        kept["model.revision"] = saved.model_commit
    kept["algorithm"] = requested.algorithm.for_resume(
        algorithm_settings(requested.algorithm, saved.settings),
        algorithm_keys(chosen),
        requested.trainer.batch_size,
    )
    return _with_teachers_commit(with_settings(requested, kept), saved)


def for_evaluation(requested: Config, saved: RunState) -> Config:
    """The run's data, algorithm settings and precision, wherever the user has not chosen others."""
    chosen = set(requested.given)
    # The run's validation rows would win over the user's choice of other rows.
    if chosen & {"data.train", *_VALIDATION_KEYS}:
        chosen |= _VALIDATION_KEYS
    kept: dict[str, Any] = {"checkpoint.best": None, "trainer.validate_every": 0}
    for key, _, _ in settings(requested):
        if key.startswith(_KEPT_FOR_EVALUATION) and key in saved.settings and key not in chosen:
            kept[key] = saved.settings[key]

    inherited = {}
    if is_algorithm_of(saved, requested.algorithm.name):
        inherited = algorithm_settings(requested.algorithm, saved.settings)
        for key in sorted(set(saved.given) - saved.settings.keys() - chosen):
            if key.startswith("algorithm."):
                raise UserError(
                    f"The run's {key} holds a secret, so its checkpoints leave it out. Add "
                    f"algorithm={requested.algorithm.name}, and give {key} again."
                )
    algorithm = requested.algorithm.for_evaluation(inherited, algorithm_keys(chosen))
    config = replace(with_settings(requested, kept), algorithm=algorithm)
    return _with_teachers_commit(config, saved)


def _with_teachers_commit(config: Config, saved: RunState) -> Config:
    """The teacher's branch on the hub may have moved since the run began."""
    teacher = config.algorithm.needs.teacher
    of_run = saved.settings.get("algorithm.teacher"), saved.settings.get(TEACHER_REVISION)
    if teacher and saved.teacher_commit and (teacher.name, teacher.revision) == of_run:
        return with_settings(config, {TEACHER_REVISION: saved.teacher_commit})
    return config


def is_algorithm_of(saved: RunState, name: str) -> bool:
    """A user's algorithm stays the same one when the path to its file changes."""
    return Path(name).name == Path(saved.settings["algorithm.name"]).name


def as_trained(algorithm: AlgorithmConfig, saved: RunState) -> AlgorithmConfig:
    """This algorithm, with the settings that the saved run gave it."""
    return with_settings(algorithm, algorithm_settings(algorithm, saved.settings))


def algorithm_settings(algorithm: AlgorithmConfig, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved values of the keys that this algorithm still has, without `algorithm.`."""
    values = {}
    for key, _, _ in settings(algorithm):
        if key != "name" and f"algorithm.{key}" in saved:
            values[key] = saved[f"algorithm.{key}"]
    return values


def bundled_file(path: Any) -> str | None:
    """Where this installation has a bundled file that another one named."""
    if isinstance(path, str) and Path(path).parent.match(_BUNDLED):
        return str(files("nemo_like.data") / "bundled" / Path(path).name)
    return None
