"""What a job takes over from the settings of the run that it resumes or evaluates."""

import copy
from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from importlib.resources import files
from pathlib import Path
from typing import Any

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.algorithms.sft import SftConfig
from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.data.cache import digest
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import RunState
from nemo_like.training.job import cache_dir

# The defaults that decide what is learnt, and that follow from the job or the release.
_KEPT_ON_RESUME = ("optim.lr", "data.max_length", "data.overlong", "lora.tokens")
_VALIDATION_KEYS = {"data.validation", "data.validation_fraction"}
_BUNDLED = "nemo_like/data/bundled"


def for_resume(config: Config, saved: RunState) -> Config:
    """A key that the user never set keeps the value that the run began with."""
    config, was = copy.deepcopy(config), saved.settings
    chosen = config.given | set(saved.given)
    if was["algorithm.name"] != _get(config, "algorithm.name"):
        return config  # This is no resume, and is refused with its cause later.
    for key in _KEPT_ON_RESUME:
        if key not in chosen:
            _set(config, key, was[key])
    if config.data.max_length and "data.max_length" not in chosen:  # Prompts keep their room.
        config.data.max_length += config.new_tokens - was.get("algorithm.max_new_tokens", 0)
    if config.data.train is None and (bundled := _bundled_file(was["data.train"])):
        config.data.train = bundled
    algorithm = config.algorithm
    if isinstance(algorithm, GrpoConfig) and _has_same_preset(config, was, chosen):
        algorithm.minibatches = min(was["algorithm.minibatches"], config.trainer.batch_size)
    if (config.model.name, config.model.revision) == (was["model.name"], was.get("model.revision")):
        config.model.revision = saved.model_commit or config.model.revision
    return config


def _has_same_preset(config: Config, was: dict[str, Any], chosen: Collection[str]) -> bool:
    """A run does not record its `algorithm=` preset, but each has a clip of its own."""
    if "algorithm.minibatches" in chosen:
        return False
    clip = [key for key in ("algorithm.clip_low", "algorithm.clip_high") if key not in chosen]
    return all(_get(config, key) == was[key] for key in clip)


def for_evaluation(config: Config, saved: RunState) -> Config:
    """The run's data, algorithm and precision, wherever the user has not chosen others."""
    config, was = copy.deepcopy(config), saved.settings
    if "algorithm.name" not in config.given:
        config.algorithm = GrpoConfig() if was["algorithm.name"] == "grpo" else SftConfig()
    sections = ["data.", "seed", "precision"]
    if was["algorithm.name"] == _get(config, "algorithm.name"):
        sections.append("algorithm.")
    chosen = set(config.given)
    # The run's validation rows would win over the user's choice of other rows.
    if chosen & {"data.train", *_VALIDATION_KEYS}:
        chosen |= _VALIDATION_KEYS
    if "algorithm.rewards" in chosen and _get(config, "algorithm.rewards") != was.get(
        "algorithm.rewards"
    ):
        chosen |= {"algorithm.reward_weights", "algorithm.format_regex"}
    for key, _, _ in list(settings(config)):
        if key in was and key not in chosen and key.startswith(tuple(sections)):
            _set(config, key, _found_from_here(key, was[key], Path(saved.work_dir)))
    if isinstance(config.algorithm, GrpoConfig):
        config.algorithm.minibatches = 1  # Nothing is trained, so no batch size limits it.
        if "algorithm.rewards" not in chosen and "algorithm." in sections:
            _require_own_rewards(config, saved)
    return config


def note_own_rewards(config: Config, state: RunState) -> None:
    """Remember that this user chose the run's reward code, so that task=eval may run it too."""
    if _reward_code(state):
        with suppress(OSError):  # A prepared cache may be read-only.
            _note(config, state).parent.mkdir(exist_ok=True)
            _note(config, state).touch()


def _require_own_rewards(config: Config, saved: RunState) -> None:
    """A checkpoint from someone else must not choose what code is run."""
    if (code := _reward_code(saved)) and not _note(config, saved).exists():
        rewards = ",".join(saved.settings["algorithm.rewards"])
        raise UserError(
            f"The run was scored by {' and '.join(code)}, and code runs only if you have named it. "
            f"If you trust it, add algorithm=grpo 'algorithm.rewards=[{rewards}]'."
        )


def _reward_code(state: RunState) -> list[str]:
    return [spec for spec in state.settings.get("algorithm.rewards", []) if ":" in spec]


def _note(config: Config, state: RunState) -> Path:
    name = digest([state.run_id, state.work_dir, _reward_code(state)])
    return cache_dir(config) / "own-rewards" / name


def _found_from_here(key: str, value: Any, work_dir: Path) -> Any:
    """The value, with its paths no longer relative to where the run was started."""
    if key not in ("data.train", "data.validation", "data.template", "algorithm.rewards"):
        return value
    if isinstance(value, list):
        return [_found_from_here(key, item, work_dir) for item in value]
    if isinstance(value, dict):
        return value | {"path": _found_from_here(key, value["path"], work_dir)}
    if not isinstance(value, str):
        return value
    if bundled := _bundled_file(value):
        return bundled
    path = value.rpartition(":")[0] if key == "algorithm.rewards" else value
    if not path or Path(path).is_absolute() or work_dir.absolute() == Path.cwd():
        return value
    # Anything else is a hub name, a module or a built-in, or has moved along with the run.
    is_there = (work_dir / path).exists() or any(work_dir.glob(path))
    return str(work_dir / value) if is_there else value


def _bundled_file(path: Any) -> str | None:
    """Where this installation has a bundled file that another one named."""
    if isinstance(path, str) and Path(path).parent.match(_BUNDLED):
        return str(files("nemo_like.data") / "bundled" / Path(path).name)
    return None


def _get(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def _set(config: Config, key: str, value: Any) -> None:
    *section, name = key.split(".")
    setattr(reduce(getattr, section, config), name, value)
