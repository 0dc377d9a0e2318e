"""What runs in a reward's worker process: importing the function, calling it, checking its scores.

rollout/rewards.py is the other side. Only plain values go back to the rank, which must never need
the user's modules.
"""

import importlib
import inspect
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from nemo_like.rewards import built_in
from nemo_like.rewards.trainer_state import trainer_state
from nemo_like.user_code.sources import import_source

_functions: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Signature:
    """The keywords that a reward function takes, so that the rank sends only those."""

    names: list[str]
    required: list[str]
    takes_any: bool  # It has **kwargs.
    built_in: str | None  # Its name, if it is one of ours.


@dataclass
class Scored:
    """What one call of a reward function gave."""

    scores: list[float] = field(default_factory=list)  # NaN where there is none.
    refused: str | None = None  # What it returned, if that was no scores.
    logged: list[tuple[str, float]] = field(default_factory=list)  # From `log_metric`.
    extras: dict[str, list[Any]] = field(default_factory=dict)  # From `log_extra`.
    details: dict[str, list[Any]] = field(default_factory=dict)  # verl's keys beside `score`.


def load(source: str, names: Sequence[str]) -> dict[str, Signature]:
    """Import these functions, or without a `source` the built-in ones. Skip any that is missing."""
    module = None
    if source:
        module = import_source(source)
    signatures = {}
    for name in names:
        function = getattr(module, name, None) if module else built_in.BUILT_IN.get(name)
        if callable(function):
            _functions[name] = function
            signatures[name] = _signature(function)
        if function is built_in.math:  # Now, so that it does not count against a call's time.
            importlib.import_module("nemo_like.rewards.equivalence")
    return signatures


def _signature(function: Callable[..., Any]) -> Signature:
    names = []
    required = []
    takes_any = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            takes_any = True
        elif parameter.kind != parameter.VAR_POSITIONAL:
            names.append(parameter.name)
            if parameter.default is parameter.empty:
                required.append(parameter.name)
    return Signature(names, required, takes_any, _built_in_name(function))


def _built_in_name(function: Callable[..., Any]) -> str | None:
    for name, candidate in built_in.BUILT_IN.items():
        if candidate is function:
            return name
    return None


def call(name: str, arguments: dict[str, Any], size: int | None) -> Scored | Awaitable[Scored]:
    """Call a function that `load` has found.

    `size` is the number of scores that are due, or None for one score without a list.
    """
    scored = Scored()

    def log_extra(column: Any, values: Any) -> None:
        values = _plain(values)
        if not isinstance(values, list):
            values = [values] * (size or 1)
        scored.extras.setdefault(str(column), []).extend(values)

    def log_metric(name: Any, value: Any) -> None:
        scored.logged.append((str(name), float(value)))

    async def finish_later(returned: Awaitable[Any]) -> Scored:
        return as_scored(await returned, size, scored)

    # Callbacks cannot be pickled, so the rank sends only the keywords of those that are wanted.
    for keyword, value in {"log_extra": log_extra, "log_metric": log_metric}.items():
        if keyword in arguments:
            arguments[keyword] = value
    if "trainer_state" in arguments:
        arguments["trainer_state"] = trainer_state(arguments["trainer_state"])
    returned = _functions[name](**arguments)
    if inspect.isawaitable(returned):
        return finish_later(returned)
    return as_scored(returned, size, scored)


def as_scored(returned: Any, size: int | None = None, scored: Scored | None = None) -> Scored:
    """What a function has returned, added to any `scored` so far. `size` is as in `call`."""
    scored = scored or Scored()
    if not _read_scores([returned] if size is None else returned, size or 1, scored):
        scored.refused = f"{returned!r:.80}"
    return scored


def _read_scores(returned: Any, size: int, scored: Scored) -> bool:
    """Fill in `scored`. False if `returned` is not a score for each completion."""
    if not isinstance(returned, Iterable) or getattr(returned, "ndim", 1) == 0:
        return False
    # Iterating over these would give keys, characters or an arbitrary order.
    if isinstance(returned, Mapping | Set | str | bytes | bytearray):
        return False
    values = list(returned)
    if len(values) != size:
        return False
    for index, value in enumerate(values):
        if isinstance(value, Mapping) and "score" in value:
            for key in value.keys() - {"score"}:
                scored.details.setdefault(str(key), [None] * size)[index] = _plain(value[key])
            value = value["score"]
        score = _as_score(value)
        if score is None:
            return False
        scored.scores.append(score)
    return True


def _as_score(value: Any) -> float | None:
    """NaN for None or an infinite number, and None for what is not a number at all."""
    if value is None:
        return math.nan
    if isinstance(value, str | bytes):  # float() would read "1".
        return None
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return score if math.isfinite(score) else math.nan


def _plain(value: Any) -> Any:
    """The value in the types that JSON can hold."""
    if hasattr(value, "tolist"):  # From numpy, pandas or torch.
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return str(value)
