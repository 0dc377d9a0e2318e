"""Finding reward functions, and calling them so that no failure passes for a score."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_like.algorithms.time_limit import TimeIsUp, time_limit
from nemo_like.config import GrpoConfig
from nemo_like.errors import UserError
from nemo_like.rewards import built_in as built_in_rewards

Arguments = dict[str, Any]
Outcome = NDArray[np.float64] | str  # A group's scores, NaN where there is none; or what failed.

_MOST_TIMEOUTS = 3  # In a row. After these the rest of a wave is not waited for.
_WAVE = 64  # Async calls that start together, and so share a time limit.


class Reward:
    def __init__(self, spec: str, config: GrpoConfig) -> None:
        self.spec, self.name = spec, spec.rpartition(":")[2]
        self._function, self._limit = _find(spec, config), config.reward_timeout_s
        self._parameters = inspect.signature(self._function).parameters
        self._timed_out = f"it took over algorithm.reward_timeout_s={self._limit:g}"

    def check_needs(self, available: Collection[str]) -> None:
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not (variadic or name in available or parameter.default is not parameter.empty):
                raise UserError(
                    f"algorithm.rewards: {self.spec} needs `{name}`, and the data has no such "
                    f"column. It can have: {', '.join(sorted(available))}."
                )

    def score(self, groups: Sequence[Arguments]) -> list[Outcome]:
        """One call a group. Async calls run at the same time."""
        waves = (groups[start : start + _WAVE] for start in range(0, len(groups), _WAVE))
        return [outcome for wave in waves for outcome in self._score_wave(wave)]

    def _score_wave(self, groups: Sequence[Arguments]) -> list[Outcome]:
        outcomes: list[Any] = []
        timeouts = 0
        for arguments in groups:
            outcomes.append(self._call(arguments) if timeouts < _MOST_TIMEOUTS else TimeIsUp())
            timeouts = timeouts + 1 if isinstance(outcomes[-1], TimeIsUp) else 0
        if any(map(inspect.isawaitable, outcomes)):
            try:
                with time_limit(self._limit + 1):  # For one that blocks the event loop.
                    outcomes = _event_loop().run_until_complete(self._await_all(outcomes))
            except TimeIsUp as error:
                outcomes = [error] * len(groups)
        sizes = (len(arguments["completions"]) for arguments in groups)
        return list(map(self._checked, outcomes, sizes))

    def _call(self, arguments: Arguments) -> Any:
        if not any(p.kind == p.VAR_KEYWORD for p in self._parameters.values()):
            arguments = {name: arguments[name] for name in self._parameters if name in arguments}
        try:
            with time_limit(self._limit):
                return self._function(**arguments)
        except (Exception, TimeIsUp) as error:
            return error

    async def _await_all(self, outcomes: list[Any]) -> list[Any]:
        async def settle(outcome: Any) -> Any:
            try:
                async with asyncio.timeout(self._limit):
                    return await outcome if inspect.isawaitable(outcome) else outcome
            except (Exception, TimeIsUp) as error:
                return error

        return await asyncio.gather(*map(settle, outcomes))

    def _checked(self, outcome: Any, size: int) -> Outcome:
        if isinstance(outcome, TimeIsUp) or (
            isinstance(outcome, TimeoutError) and not outcome.args
        ):
            return self._timed_out
        if isinstance(outcome, BaseException):
            frame = traceback.extract_tb(outcome.__traceback__)[-1]
            return f"{outcome!r} at {frame.filename}:{frame.lineno}"
        try:
            scores = np.array([np.nan if score is None else float(score) for score in outcome])
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != size:
            raise UserError(
                f"algorithm.rewards: {self.spec} returned {outcome!r:.80} for {size} completions. "
                "Return a list with a float or None for each."
            )
        return np.where(np.isfinite(scores), scores, np.nan)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since clients that rewards keep are bound to their loop."""
    return asyncio.new_event_loop()


def _find(spec: str, config: GrpoConfig) -> Callable[..., Any]:
    built_in: dict[str, Callable[..., Any]] = {
        "exact_match": built_in_rewards.exact_match,
        "last_word": built_in_rewards.last_word,
        "math": built_in_rewards.math,
        "format": lambda completions: built_in_rewards.matches_format(
            completions, pattern=config.format_regex or ""
        ),
    }
    if spec in built_in:
        return built_in[spec]
    where, _, name = spec.rpartition(":")
    if not where:
        raise UserError(
            f"algorithm.rewards: {spec} is unknown. Use {', '.join(built_in)}, "
            "path/file.py:function or module:function."
        )
    try:
        module = _import(where)
    except Exception as error:
        raise UserError(f"algorithm.rewards: cannot import {where}: {error!r}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"algorithm.rewards: {where} has no function named {name}.")
    return function


@cache
def _import(where: str) -> ModuleType:
    # As when Python runs a script: a file finds its neighbours, and a module may lie right here.
    path = Path(where).expanduser().absolute()
    sys.path.append(str(path.parent))
    if path.suffix != ".py":
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location(f"reward_file_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
