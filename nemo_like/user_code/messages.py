"""What a rank and its worker say to each other.

The rank sends a `CallBatch`. The worker reports the start and the end of each call, so that the
rank can time each one and knows which was running if the worker dies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """`function` is one of ours, which calls the user's. It may return an awaitable."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seed: int | None  # For random, numpy and torch. None leaves their streams as they are.


@dataclass(frozen=True)
class CallBatch:
    """Calls to make, each within `limit_s` seconds."""

    calls: dict[int, Call]  # By their numbers.
    limit_s: float


@dataclass(frozen=True)
class ForkRequest:
    """The socket over which the new fork is to serve follows this message."""


@dataclass(frozen=True)
class CallStarted:
    number: int | None  # None when the worker begins to await all the async calls together.


@dataclass(frozen=True)
class CallFinished:
    number: int
    result: Any


@dataclass(frozen=True)
class Failure:
    """The result of a call that did not return."""

    reason: str
    timed_out: bool = False
    message: str | None = None  # If it raised: the exception's own text, which names no file.


TIMED_OUT = Failure("it took too long", timed_out=True)
