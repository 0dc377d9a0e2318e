"""The one list of the algorithms, and the loading of a user's own.

An algorithm is imported only when it is chosen, so a job does not wait for the others' libraries.
"""

import copyreg
import pkgutil
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from nemo_like.algorithms.base import Algorithm
from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.errors import UserError
from nemo_like.user_code.sources import import_source


class BuiltIn(NamedTuple):
    algorithm: str
    config: str  # Named apart, so that --help and a config's errors do not wait for torch.


# DAPO, Dr. GRPO and GSPO are presets of GRPO's settings, in conf/algorithm/.
ALGORITHMS = {
    "sft": BuiltIn("nemo_like.algorithms.sft:Sft", "nemo_like.algorithms.sft:SftConfig"),
    "dpo": BuiltIn("nemo_like.algorithms.dpo:Dpo", "nemo_like.algorithms.dpo:DpoConfig"),
    "distill": BuiltIn(
        "nemo_like.algorithms.distill:Distill", "nemo_like.algorithms.distill:DistillConfig"
    ),
    "grpo": BuiltIn(
        "nemo_like.algorithms.grpo.algorithm:Grpo", "nemo_like.algorithms.grpo.config:GrpoConfig"
    ),
}


def load_config_class(name: str) -> type[AlgorithmConfig]:
    """The `Config` of `load_algorithm(name)`, without importing a built-in algorithm itself."""
    if name in ALGORITHMS:
        return pkgutil.resolve_name(ALGORITHMS[name].config)
    return load_algorithm(name).Config


@cache
def load_algorithm(name: str) -> type[Algorithm]:
    """By its name in the table, or as `path/file.py:Class` or `module:Class`."""
    spec = ALGORITHMS[name].algorithm if name in ALGORITHMS else name
    source, _, class_name = spec.rpartition(":")
    if not source:
        raise UserError(
            f"algorithm={name} is unknown. Use {', '.join(ALGORITHMS)}, path/file.py:Class or "
            "module:Class."
        )
    try:
        module = import_source(source)
    except (Exception, SystemExit) as error:  # A user's file can raise anything.
        raise UserError(f"algorithm={name}: cannot import {source}: {error!r}.") from None
    algorithm = getattr(module, class_name, None)
    if algorithm is None:
        raise UserError(f"algorithm={name}: {source} has no class named {class_name}.")
    _check_class(name, algorithm)
    if name not in ALGORITHMS:
        # Ranks on GPUs get the config by pickle, and may not find a user's file by its module name.
        copyreg.pickle(algorithm.Config, partial(_reduce_config, name))
    return algorithm


def _check_class(name: str, algorithm: Any) -> None:
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise UserError(
            f"algorithm={name} is no algorithm. Derive it from Algorithm or RolloutAlgorithm, "
            "which are in nemo_like.algorithms.api."
        )
    if missing := sorted(algorithm.__abstractmethods__):
        raise UserError(f"algorithm={name} must define the method {' and '.join(missing)}.")
    config = getattr(algorithm, "Config", None)
    if not (isinstance(config, type) and issubclass(config, AlgorithmConfig)):
        raise UserError(
            f"algorithm={name} needs a `Config` that is derived from AlgorithmConfig or "
            "RolloutConfig."
        )
    assert is_dataclass(config)
    keys = {field.name for field in fields(config)}
    if not_keys := sorted(set(config.__annotations__) - keys):
        raise UserError(
            f"algorithm={name}: {not_keys[0]} is not a setting yet. Put @dataclass(frozen=True) "
            f"above class {config.__name__}."
        )


def _reduce_config(name: str, config: AlgorithmConfig) -> tuple[Any, ...]:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return _rebuild_config, (name, values)


def _rebuild_config(name: str, values: dict[str, Any]) -> AlgorithmConfig:
    return load_algorithm(name).Config(**values)
