"""Keeping a checkpoint from someone else from choosing the code that task=eval runs.

A checkpoint's settings may name an algorithm's file and reward functions. Training leaves a note in
the user's cache that they chose these. Without that note, the command has to name the code itself.
"""

from contextlib import suppress
from pathlib import Path

from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.data.cache import digest
from nemo_like.errors import UserError
from nemo_like.runtime.run_state import RunState
from nemo_like.training.inputs import cache_folder
from nemo_like.training.run_settings import algorithm_settings, as_trained


def trust_code(algorithm: AlgorithmConfig, state: RunState, cache_dir: str | None) -> None:
    """Remember that this user chose the run's code."""
    for specs in (_user_code([algorithm.name]), _user_code(algorithm.user_functions)):
        if specs:
            note = _note(specs, state, cache_dir)
            with suppress(OSError):  # A prepared cache may be read-only.
                note.parent.mkdir(exist_ok=True)
                note.touch()


def require_trusted_algorithm(saved: RunState, cache_dir: str | None) -> None:
    """Call this before the saved run's algorithm is imported."""
    name = saved.settings["algorithm.name"]
    if _user_code([name]) and not _note([name], saved, cache_dir).exists():
        raise UserError(
            f"The run was trained by {name}, and code runs only if you have named it. If you trust "
            f"it, add algorithm={name}. To score the model in another way, name another algorithm."
        )


def require_trusted_functions(
    algorithm: AlgorithmConfig, inherited: list[str], saved: RunState, cache_dir: str | None
) -> None:
    """`inherited` are the functions that the saved run has chosen, and the command has not."""
    code = _user_code(inherited)
    if not code:
        return
    if _note(_user_code(as_trained(algorithm, saved).user_functions), saved, cache_dir).exists():
        return
    overrides = [f"algorithm={algorithm.name}"]
    for key, value in algorithm_settings(algorithm, saved.settings).items():
        if isinstance(value, list) and any(spec in value for spec in code):
            overrides.append(f"'algorithm.{key}=[{','.join(map(str, value))}]'")
        elif value in code:
            overrides.append(f"algorithm.{key}={value}")
    raise UserError(
        f"The run was scored by {' and '.join(code)}, and code runs only if you have named it. "
        f"If you trust it, add {' '.join(overrides)}."
    )


def _user_code(names: list[str]) -> list[str]:
    """Built-in algorithms and rewards have plain names, and all others are `source:name`."""
    return [name for name in names if ":" in name]


def _note(specs: list[str], state: RunState, cache_dir: str | None) -> Path:
    return cache_folder(cache_dir) / "own-rewards" / digest([state.run_id, state.work_dir, specs])
