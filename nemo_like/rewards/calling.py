"""What runs in a reward's worker: importing the function, calling it, and checking its scores.

Only plain values go back to the rank, which must never need the user's modules.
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
    names: list[str]
    required: list[str]
    takes_any: bool  # It has **kwargs.
    built_in: str | None  # Its name, if it is one of ours.


@dataclass
class Scored:
    """What one call gave."""

    scores: list[float] = field(default_factory=list)  # NaN where there is none.
    refused: str | None = None  # What it returned, if that was no scores.
    logged: list[tuple[str, float]] = field(default_factory=list)  # From `log_metric`.
    extras: dict[str, list[Any]] = field(default_factory=dict)  # From `log_extra`.
    details: dict[str, list[Any]] = field(default_factory=dict)  # verl's keys beside `score`.


def load(source: str, names: Sequence[str]) -> dict[str, Signature]:
    """Import these functions, or without a `source` the built-in ones. Skip any that is missing."""
    module = import_source(source) if source else None
    signatures = {}
    for name in names:
        function = getattr(module, name, None) if module else built_in.BUILT_IN.get(name)
        if callable(function):
            _functions[name], signatures[name] = function, _signature(function)
        if function is built_in.math:  # Now, so that it does not count against a call's time.
            importlib.import_module("nemo_like.rewards.equivalence")
    return signatures


def _signature(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    ours = [name for name, one in built_in.BUILT_IN.items() if one is function]
    return Signature(
        names=[one.name for one in named],
        required=[one.name for one in named if one.default is one.empty],
        takes_any=any(one.kind == one.VAR_KEYWORD for one in parameters),
        built_in=ours[0] if ours else None,
    )


def call(name: str, arguments: dict[str, Any], size: int | None) -> Scored | Awaitable[Scored]:
    """`size` is the number of scores that are due, or None for one score without a list."""
    scored = Scored()

    def log_extra(column: Any, values: Any) -> None:
        values = _plain(values)
        if not isinstance(values, list):
            values = [values] * (size or 1)
        scored.extras.setdefault(str(column), []).extend(values)

    def log_metric(name: Any, value: Any) -> None:
        scored.logged.append((str(name), float(value)))

    def finish(returned: Any) -> Scored:
        if not _read_scores([returned] if size is None else returned, size or 1, scored):
            scored.refused = f"{returned!r:.80}"
        return scored

    async def finish_later(returned: Awaitable[Any]) -> Scored:
        return finish(await returned)

    # These cannot be sent, so the rank only says whether the function takes them.
    for keyword, value in {"log_extra": log_extra, "log_metric": log_metric}.items():
        if keyword in arguments:
            arguments[keyword] = value
    if "trainer_state" in arguments:
        arguments["trainer_state"] = trainer_state(arguments["trainer_state"])
    returned = _functions[name](**arguments)
    return finish_later(returned) if inspect.isawaitable(returned) else finish(returned)


def _read_scores(returned: Any, size: int, scored: Scored) -> bool:
    """Fill in `scored`. False if `returned` is not a score for each completion."""
    # Iterating over these would give keys, characters or an arbitrary order.
    is_list = isinstance(returned, Iterable) and getattr(returned, "ndim", 1) > 0
    if not is_list or isinstance(returned, Mapping | Set | str | bytes | bytearray):
        return False
    values = list(returned)
    if len(values) != size:
        return False
    for index, value in enumerate(values):
        if isinstance(value, Mapping) and "score" in value:
            for key in value.keys() - {"score"}:
                scored.details.setdefault(str(key), [None] * size)[index] = _plain(value[key])
            value = value["score"]
        try:
            score = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            score = None
        if score is None or isinstance(value, str | bytes):
            return False
        scored.scores.append(score if math.isfinite(score) else math.nan)
    return True


def _plain(value: Any) -> Any:
    """As JSON would hold it."""
    if hasattr(value, "tolist"):  # From numpy, pandas or torch.
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_plain(one) for one in value]
    return str(value)
