"""Using an object that lives in another process, as rewards use the episodes' environments.

A copy would not do: an environment may hold a connection, or do its last work when it is asked.
So a worker gets a `Remote`, and each use of it travels through the rank's `Relay` to the object's
fork. Values that can be pickled come back as copies, and all others as further `Remote`s.

Each use has a connection of its own, so a reward's threads, tasks and processes can ask at once.
"""

import asyncio
import inspect
import operator
import pickle
import socket
import tempfile
from collections.abc import Awaitable, Callable, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from nemo_like.user_code.messages import Call, Failure

_lent: list[Any] = []  # In a fork: the objects that `Remote`s stand for. The first is the root.


@dataclass(frozen=True)
class _Target:
    path: str  # Of the relay's socket.
    fork: Hashable  # As the relay knows it.
    number: int = 0  # The object's place in `_lent`.
    is_async_function: bool = False


@dataclass(frozen=True)
class _Value:
    number: int
    pickled: bytes | None
    is_async_function: bool
    is_error: bool


class Relay:
    """The rank's side. Only this user can reach its socket, which is in a private folder."""

    def __init__(self, ask: Callable[[Any, Call], Awaitable[Any]]) -> None:
        """`ask` makes a call in the fork that it is given."""
        self._ask = ask
        self._folder = tempfile.TemporaryDirectory(prefix="nemo-like-")
        self._path = f"{self._folder.name}/relay"
        self._server: asyncio.Server | None = None

    async def open(self) -> None:
        backlog = socket.SOMAXCONN
        self._server = await asyncio.start_unix_server(self._answer, self._path, backlog=backlog)

    def remote(self, fork: Hashable) -> "Remote":
        """For the object that this fork has lent."""
        return Remote(_Target(self._path, fork))

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self._folder.cleanup()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The worker that asks may have been killed in the meantime.
        with closing(writer), suppress(EOFError, OSError, pickle.UnpicklingError):
            fork, call = pickle.loads(await reader.read())
            writer.write(pickle.dumps(await self._ask(fork, call)))


class Remote:
    __slots__ = ("_remote_target",)

    def __init__(self, target: _Target) -> None:
        object.__setattr__(self, "_remote_target", target)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Remote, (self._remote_target,)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return _ask(self, type)

    def __getattr__(self, name: str) -> Any:
        return _ask(self, getattr, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, setattr, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ask = _ask_later if self._remote_target.is_async_function else _ask
        return ask(self, operator.call, *args, **kwargs)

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

    def __await__(self) -> Any:
        return _ask_later(self, _itself).__await__()


def lend(root: Any) -> None:
    """In a fork: from now on a `Remote` for this fork stands for `root`."""
    _lent[:] = [root]


def _ask(remote: Remote, /, *operation: Any, **keywords: Any) -> Any:
    """`operation` is a function of the object, and its further arguments."""
    target = remote._remote_target
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(target.path)
        connection.sendall(_question(target, _apply, operation, keywords))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answer:
            return _read_answer(target, answer.read())


async def _ask_later(remote: Remote, /, *operation: Any, **keywords: Any) -> Any:
    """The fork awaits what the operation gives."""
    target = remote._remote_target
    reader, writer = await asyncio.open_unix_connection(target.path)
    with closing(writer):
        writer.write(_question(target, _apply_and_await, operation, keywords))
        writer.write_eof()
        return _read_answer(target, await reader.read())


def _question(target: _Target, apply: Callable[..., Any], *request: Any) -> bytes:
    # The rank cannot unpickle the user's classes, so the request passes through it as bytes.
    return pickle.dumps((target.fork, Call(apply, (target.number, pickle.dumps(request)), None)))


def _read_answer(target: _Target, data: bytes) -> Any:
    answer = pickle.loads(data)
    if isinstance(answer, Failure):
        raise RuntimeError(f"the environment did not answer: {answer.reason}")
    try:
        value = pickle.loads(answer.pickled)
    except Exception:  # It is no value to copy, or this process cannot import its class.
        is_async = answer.is_async_function
        value = Remote(replace(target, number=answer.number, is_async_function=is_async))
        if answer.is_error:
            value = RuntimeError(str(value))
    if answer.is_error:
        raise value
    return value


def _apply(number: int, request: bytes) -> _Value:
    try:
        return _value(_operate(number, request))
    except Exception as error:
        return _value(error, is_error=True)


async def _apply_and_await(number: int, request: bytes) -> _Value:
    try:
        return _value(await _operate(number, request))
    except Exception as error:
        return _value(error, is_error=True)


def _operate(number: int, request: bytes) -> Any:
    (function, *arguments), keywords = pickle.loads(request)
    return function(_lent[number], *arguments, **keywords)


def _value(result: Any, is_error: bool = False) -> _Value:
    _lent.append(result)
    try:
        # A pickled method would run on a copy of its object.
        pickled = None if inspect.isroutine(result) else pickle.dumps(result)
    except Exception:
        pickled = None
    return _Value(len(_lent) - 1, pickled, inspect.iscoroutinefunction(result), is_error)


def _itself(value: Any) -> Any:
    return value
