"""Reading the config.yaml that a run wrote (training/config_file.py), so that it runs again.

The file holds every key. Read like a recipe, it would make them all the user's choices, and would
win over a group such as `parallel=tp2`. So it is first reduced to what the user might have written.
"""

import sys
from pathlib import Path
from typing import Any

from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import MISSING, OmegaConf

from nemo_like.algorithms.table import ALGORITHMS
from nemo_like.cli import schemas
from nemo_like.config.outputs import ORIGINS
from nemo_like.errors import UserError

_DATA_KEYS = ("data.train", "data.validation", "data.template", "algorithm.response_template")
_PATH_KEYS = ("run_dir", "cache_dir", "export.dir", "plan.lengths")
_REVISION_KEYS = {"model.name": "model.revision", "algorithm.teacher": "algorithm.teacher_revision"}


def is_of_a_run(main: ConfigResult) -> bool:
    return ORIGINS in main.config


def adapt(main: ConfigResult, base: ConfigResult, overridden: set[str]) -> None:
    """Make `main` a whole config. `base` is conf/config.yaml, `overridden` the typed keys."""
    tree: Any = OmegaConf.to_container(main.config)
    try:
        origins = tree.pop(ORIGINS)
        work_dir = Path(origins["work_dir"])
        given, automatic = set(origins["given"]), dict(origins["automatic"])
        algorithm = _located("algorithm.name", tree["algorithm"].pop("name"), work_dir)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(
            f"A run's config needs algorithm.name, and its {ORIGINS} section as the run wrote it. "
            "Restore them."
        ) from None

    if "algorithm" in overridden:  # As if the first command had named that algorithm.
        values = tree["algorithm"].items()
        tree["algorithm"] = {name: value for name, value in values if f"algorithm.{name}" in given}
    given.add("data.train")  # The demo rows are its default only with a `model=` preset.
    defaults = schemas.default_values(algorithm)
    for key, default in defaults.items():
        section, name = _place_of(key, tree)
        if name not in section:
            continue
        is_default = key not in given and section[name] in (default, automatic.get(key, default))
        if is_default or _is_revision_of_another_model(key, overridden):
            del section[name]
        else:
            section[name] = _located(key, section[name], work_dir)

    hydra = OmegaConf.masked_copy(base.config, "hydra")  # type: ignore[arg-type]
    main.config = OmegaConf.merge(hydra, tree)
    main.defaults_list = _defaults_list(algorithm, base.defaults_list or [])


def _place_of(key: str, tree: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The mapping that holds this key, and its name there."""
    *path, name = key.split(".")
    for part in path:
        inner = tree.get(part)
        tree = inner if isinstance(inner, dict) else {}
    return tree, name


def _is_revision_of_another_model(key: str, overridden: set[str]) -> bool:
    if overridden & {"model", "experiment"}:
        overridden = overridden | {"model.name"}
    return key in map(_REVISION_KEYS.get, overridden)


def _defaults_list(algorithm: str, of_base: list[InputDefault]) -> list[InputDefault]:
    """The file follows the schemas, and the other groups follow it, with nothing chosen in them."""
    defaults: list[InputDefault] = [
        ConfigDefault(path="schema"),
        GroupDefault(
            group="algorithm", value=algorithm + schemas.SCHEMA * (algorithm in ALGORITHMS)
        ),
        ConfigDefault(path="_self_"),
    ]
    for item in of_base:
        if isinstance(item, GroupDefault) and item.group != "algorithm":
            value = item.value if item.override else None
            defaults.append(GroupDefault(group=item.group, value=value, override=item.override))
    return defaults


def _located(key: str, value: Any, work_dir: Path) -> Any:
    """The value with its paths as seen from here."""
    from nemo_like.training.saved_paths import locate_data  # Only these configs wait for it.

    if value == MISSING:  # A secret that was left out.
        return value
    if key in _DATA_KEYS:
        return locate_data(value, work_dir)
    if isinstance(value, list):
        return [_located(key, item, work_dir) for item in value]
    if not isinstance(value, str) or value.startswith(("~", "${")) or work_dir == Path.cwd():
        return value
    is_model_folder = key in _REVISION_KEYS and any((work_dir / value).glob("*config.json"))
    if key in _PATH_KEYS or is_model_folder or (key == "rollout.program" and "/" in value):
        return str(work_dir / value)
    if key.startswith("algorithm."):
        return _located_code(value, work_dir)
    return value


def _located_code(text: str, work_dir: Path) -> str:
    """The text may be `path/file.py:name`, `module:name`, or no code at all."""
    source, _, name = text.rpartition(":")
    if not name.isidentifier():
        return text
    if source.endswith(".py") and (work_dir / source).is_file():
        return str(work_dir / text)
    if all(map(str.isidentifier, source.split("."))):
        module = work_dir.joinpath(*source.split("."))
        is_there = module.is_dir() or module.with_suffix(".py").is_file()
        if is_there and str(work_dir) not in sys.path:
            sys.path.append(str(work_dir))
    return text
