"""Using an object that lives in another process, as rewards use the episodes' environments.

A copy would not do: an environment may hold a connection, or do its last work when it is asked.
So a worker gets a `Remote`, and each use of it travels through the rank to the object's fork.
Values that can be pickled come back as copies, and all others as further `Remote`s.
"""

import inspect
import operator
import pickle
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from nemo_like.user_code.messages import Call, Failure
from nemo_like.user_code.serving import ask_rank

_lent: list[Any] = []  # In a fork: the objects that `Remote`s stand for. The first is the root.


@dataclass(frozen=True)
class _Value:
    number: int  # Its place in `_lent`.
    pickled: bytes | None
    is_error: bool = False
    was_awaited: bool = False


class Remote:
    """The rank has to answer its questions, each an address and a call for the fork there."""

    __slots__ = ("_remote_address", "_remote_number")

    def __init__(self, address: Hashable, number: int = 0) -> None:
        object.__setattr__(self, "_remote_address", address)
        object.__setattr__(self, "_remote_number", number)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Remote, (self._remote_address, self._remote_number)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return _ask(self, type)

    def __getattr__(self, name: str) -> Any:
        return _ask(self, getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, setattr, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _ask(self, operator.call, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _ask(self, operator.getitem, key)

    def __iter__(self) -> Any:
        items = _ask(self, list)
        return (items[index] for index in range(len(items)))

    def __len__(self) -> int:
        return _ask(self, len)

    def __bool__(self) -> bool:
        return _ask(self, bool)

    def __str__(self) -> str:
        return _ask(self, str)


def lend(root: Any) -> None:
    """In a fork: from now on a `Remote` with this fork's address stands for `root`."""
    _lent[:] = [root]


def _ask(remote: Remote, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    address = remote._remote_address
    # The rank cannot unpickle the user's classes, so these pass through it as bytes.
    request = remote._remote_number, pickle.dumps((operation, args, kwargs))
    answer = ask_rank((address, Call(_apply, request, seed=None)))
    if isinstance(answer, Failure):
        raise RuntimeError(f"the environment did not answer: {answer.reason}")
    try:
        value = pickle.loads(answer.pickled)
    except Exception:  # It is no value to copy, or this process cannot import its class.
        value = Remote(address, answer.number)
        if answer.is_error:
            value = RuntimeError(str(value))
    if answer.is_error:
        raise value
    return _ready(value) if answer.was_awaited else value


def _apply(number: int, request: bytes) -> _Value | Awaitable[_Value]:
    operation, args, kwargs = pickle.loads(request)
    try:
        result = operation(_lent[number], *args, **kwargs)
    except Exception as error:
        return _value(error, is_error=True)
    return _awaited_value(result) if inspect.isawaitable(result) else _value(result)


async def _awaited_value(result: Awaitable[Any]) -> _Value:
    try:
        return replace(_value(await result), was_awaited=True)
    except Exception as error:
        return _value(error, is_error=True)


def _value(result: Any, is_error: bool = False) -> _Value:
    _lent.append(result)
    try:
        # A pickled method would run on a copy of its object.
        pickled = None if inspect.isroutine(result) else pickle.dumps(result)
    except Exception:
        pickled = None
    return _Value(len(_lent) - 1, pickled, is_error)


async def _ready(value: Any) -> Any:
    return value
