"""The config dataclasses, as the schemas by which Hydra types and checks what it composes.

The `algorithm` keys depend on the algorithm, which may be a user's own class. So its schema is not
registered in advance: it is loaded when Hydra asks for it, and no other algorithm is imported.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from nemo_like.algorithms.table import ALGORITHMS, load_config_class
from nemo_like.cli.origins import origins_of
from nemo_like.config import Config
from nemo_like.config.fields import is_setting
from nemo_like.errors import UserError

# A name with this ending means the built-in config, even where the user has a file of that name.
BUILT_IN = "_built_in"
# `grpo_schema` is the bare schema, on which presets build.
SCHEMA = "_schema"

_JOB_SCHEMA = "schema"  # As conf/config.yaml names it.


class SchemaSource(ConfigSource):
    """Serves `schema`, and `algorithm/NAME` for each built-in algorithm and for any user's spec."""

    def __init__(self) -> None:
        super().__init__("nemo-like", f"{self.scheme()}://")

    @staticmethod
    def scheme() -> str:
        return "dataclasses"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == "algorithm"

    def is_config(self, config_path: str) -> bool:
        return config_path == _JOB_SCHEMA or algorithm_at(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter == ObjectType.GROUP:
            return []
        return sorted(ALGORITHMS)

    def load_config(self, config_path: str) -> ConfigResult:
        if algorithm := algorithm_at(config_path):
            schema = _algorithm_schema(algorithm)
            return ConfigResult(self.provider, self.full_path(), schema, {"package": "algorithm"})
        return ConfigResult(self.provider, self.full_path(), _writable(Config), {"package": None})


def is_algorithm(name: str) -> bool:
    """Whether it is a built-in name, or looks like path/file.py:Class or module:Class."""
    return name in ALGORITHMS or ":" in name or name.endswith(".py")


def algorithm_at(config_path: str) -> str | None:
    """The algorithm whose schema has this path in Hydra's tree of configs."""
    group, _, name = config_path.partition("/")
    if group != "algorithm":
        return None
    for ending in (SCHEMA, BUILT_IN):
        if name.removesuffix(ending) in ALGORITHMS:
            return name.removesuffix(ending)
    return name if is_algorithm(name) else None


def _algorithm_schema(algorithm: str) -> DictConfig:
    try:
        schema = _writable(load_config_class(algorithm))
    except OmegaConfBaseException as error:
        raise UserError(
            f"algorithm={algorithm}: its Config cannot be a schema. {error.full_key}: "
            f"{str(error).splitlines()[0]}. Give each field a default of its type, and a type "
            "such as int, float, bool, str or list[str]."
        ) from None
    schema.name = algorithm
    return schema


def _writable(config_class: type) -> DictConfig:
    """OmegaConf makes the nodes of a frozen dataclass read-only, and Hydra could not merge them."""
    schema = OmegaConf.structured(config_class)
    _unfreeze(schema)
    return schema


def _unfreeze(node: DictConfig) -> None:
    OmegaConf.set_readonly(node, False)
    if node._is_none() or node._is_missing():  # OmegaConf cannot apply an override to it.
        raise UserError(
            f"algorithm.{node._get_full_key(None)} is a mapping or a dataclass, and needs a "
            "default other than None. Declare it with field(default_factory=...)."
        )
    for _, child in node.items_ex(resolve=False):
        if isinstance(child, DictConfig):
            _unfreeze(child)


def to_dataclass(composed: DictConfig) -> Config:
    """Merging into the schema again also refuses the unknown keys that `+key=value` lets in."""
    algorithm = origins_of(composed).algorithm
    schema = _writable(Config)
    schema.algorithm = _algorithm_schema(algorithm)
    values = OmegaConf.to_container(composed, resolve=False)
    assert isinstance(values, dict)
    values.pop("hydra", None)
    try:
        merged = OmegaConf.merge(schema, values)
        # OmegaConf's own error does not name a key that lies within a mapping.
        if missing := OmegaConf.missing_keys(merged):
            raise UserError(f"{min(missing)} has no default. Give it a value.")
        config = OmegaConf.to_object(merged)
        assert isinstance(config, Config)
        if algorithm not in ALGORITHMS:
            _ = config.algorithm.needs  # So that a mistake in it is reported here.
    except (OmegaConfBaseException, UserError):
        raise
    except Exception as error:
        if algorithm in ALGORITHMS:
            raise
        raise UserError(f"algorithm={algorithm}: its Config raised {error!r}.") from None
    return config


def forget_user_types(composed: DictConfig) -> None:
    """Launchers pickle the composed config, and unpickle it where no user's file is loaded yet."""
    if origins_of(composed).algorithm in ALGORITHMS or "algorithm" not in composed:
        return
    values = OmegaConf.to_container(composed.algorithm, resolve=False, enum_to_str=True)
    with open_dict(composed):
        del composed["algorithm"]
        composed.algorithm = values


def job_keys(algorithm: str | None) -> list[str]:
    """The dotted keys of a job with this algorithm, or with None those that every job has."""
    keys = list(_keys_of(Config, ""))
    if algorithm:
        keys += _keys_of(load_config_class(algorithm), "algorithm.")
    return list(dict.fromkeys(keys))


def default_values(algorithm: str) -> dict[str, Any]:
    """The default of each key of a job with this algorithm. It is None if there is none."""
    schema = _writable(Config)
    schema.algorithm = _algorithm_schema(algorithm)
    defaults = {}
    for key in job_keys(algorithm):
        value = OmegaConf.select(schema, key)
        defaults[key] = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
    return defaults


def _keys_of(config_class: Any, prefix: str) -> Iterator[str]:
    types = get_type_hints(config_class)
    for item in filter(is_setting, fields(config_class)):
        if is_dataclass(types[item.name]):
            yield from _keys_of(types[item.name], f"{prefix}{item.name}.")
        else:
            yield prefix + item.name
