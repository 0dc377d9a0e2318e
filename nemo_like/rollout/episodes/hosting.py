"""What runs in the tools' worker and its forks: importing the tools, and calling them.

The conventions are TRL's. An environment's public methods are tools, but for `reset` and
`get_reward`. A fork has one environment, which it makes once and resets for each episode.
"""

import atexit
import gc
import inspect
import os
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from nemo_like.rewards.calling import Scored, as_scored
from nemo_like.user_code import inherited, remote
from nemo_like.user_code.sources import forget_source, import_source

T = TypeVar("T")
Text = tuple[str, bool]  # With whether its end has been cut off.

_NO_TOOLS = ("reset", "get_reward")

_specs: list[tuple[str, str]] = []  # Each with the key that names it.
_tools: list[Callable[..., Any]] = []
_factory: Callable[[], Any] | None = None
_environment: Any = None
_generators: list[Any] = []  # Of random numbers, among the user's globals.
_suits_forks = True


def load(tools: Sequence[str], environment: str | None) -> str | None:
    """Import the code. Returns what is wrong with the settings, if anything."""
    global _suits_forks
    _specs[:] = [("tools", spec) for spec in tools]
    if environment:
        _specs.append(("environment", environment))
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP would wait for threads that a fork does not have.
    before = inherited.files_and_threads()
    problem = _import()
    _suits_forks = inherited.files_and_threads() == before
    return problem


def start_fork() -> None:
    """Forks would mix up their messages on one connection, and a thread does not live on in them.

    So if the import has left either behind, each fork runs the user's own files again.
    """
    global _environment
    if not _suits_forks:
        for source in _sources():
            forget_source(source)
        _import()
    _seed_generators()
    if _factory is not None:
        _environment = _factory()
        atexit.register(_drop_environment)


def describe() -> tuple[list[dict[str, Any]] | str, list[str]]:
    """The tools' schemas or what is wrong with them, and remarks for the user."""
    remarks = []
    if not _suits_forks:
        remarks.append(
            f"Importing {', '.join(_sources())} leaves a file, a connection or a thread open, so "
            "each process that calls the tools imports it again."
        )
    for name, value in inherited.own_globals(_sources()).items():
        if inherited.is_iterator(value):
            remarks.append(
                f"Warning: each process that calls the tools has its own copy of {name}, so "
                "episodes get the same items from it. Take tasks from the rows, or at random."
            )
    return _schemas(), remarks


def _schemas() -> list[dict[str, Any]] | str:
    from transformers.utils import get_json_schema

    functions = list(_tools)
    if _factory is not None:
        kind = _environment_class()
        if not callable(getattr(kind, "reset", None)):
            return f"algorithm.environment: {kind.__name__} has no method `reset`. Add one."
        functions += _methods(kind)
    by_name: dict[str, dict[str, Any]] = {}
    for function in functions:
        key = "algorithm.tools" if function in _tools else "algorithm.environment"
        try:
            schema = get_json_schema(function)
        except Exception as error:
            return (
                f"{key}: {str(error).rstrip('.!')}. A tool needs type hints, and a docstring whose "
                "`Args:` describes each argument. Begin a helper method's name with `_`."
            )
        if by_name.setdefault(function.__name__, schema) is not schema:
            return f"{key}: two tools are named {function.__name__}. Rename one."
    return list(by_name.values())


def has_reward() -> bool:
    return hasattr(_environment_class(), "get_reward")


def reset(row: dict[str, Any], most_characters: int) -> Text | Awaitable[Text]:
    """It is given those of the row's columns that it accepts."""
    remote.lend(_environment)
    _seed_generators()
    signature, columns = inspect.signature(_environment.reset), list(row)
    if not any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values()):
        row = {name: value for name, value in row.items() if name in signature.parameters}
    try:
        signature.bind(**row)
    except TypeError as error:
        raise TypeError(f"`reset` is {error}. It can have: {', '.join(columns)}.") from None

    def as_text(returned: Any) -> Text:
        return _as_text(most_characters, "" if returned is None else returned)

    return _then(_environment.reset(**row), as_text)


def call(name: str, arguments: dict[str, Any], most_characters: int) -> Text | Awaitable[Text]:
    if _environment is None:
        _seed_generators()
    tools = {tool.__name__: tool for tool in [*_tools, *_methods(_environment)]}
    return _then(tools[name](**arguments), partial(_as_text, most_characters))


def get_reward() -> Scored | Awaitable[Scored]:
    return _then(_environment.get_reward(), as_scored)


def _import() -> str | None:
    global _factory
    modules = {}
    _tools.clear()
    for key, spec in _specs:
        source, _, name = spec.rpartition(":")
        if source not in modules:
            modules[source] = import_source(source)
        found = getattr(modules[source], name, None)
        if isinstance(found, Mapping):
            return f"algorithm.{key}: {name} is a mapping, which is not supported. Name one class."
        if not callable(found):
            return f"algorithm.{key}: {source} has no function or class named {name}."
        if key == "tools":
            _tools.append(found)
        else:
            _factory = found
    values = inherited.own_globals(_sources()).values()
    _generators[:] = [value for value in values if inherited.reseed(value, 0)]
    return None


def _drop_environment() -> None:
    """Its `__del__` may stop a container, and could do little once Python is shutting down."""
    global _environment
    _environment = None
    remote.lend(None)
    gc.collect()


def _environment_class() -> type:
    """Only a function that makes environments has to be called for this."""
    assert _factory is not None
    return _factory if isinstance(_factory, type) else type(_factory())


def _sources() -> list[str]:
    return list(dict.fromkeys(spec.rpartition(":")[0] for _, spec in _specs))


def _seed_generators() -> None:
    """From `random`, which the call has seeded."""
    for generator in _generators:
        inherited.reseed(generator, random.getrandbits(32))


def _methods(environment: Any) -> list[Callable[..., Any]]:
    """Of an instance or a class. They are listed on the class, so that no property is run."""
    kind = environment if isinstance(environment, type) else type(environment)
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    return [getattr(environment, n) for n in names if n[0] != "_" and n not in _NO_TOOLS]


def _then(returned: Any, finish: Callable[[Any], T]) -> T | Awaitable[T]:
    async def finish_later() -> T:
        return finish(await returned)

    return finish_later() if inspect.isawaitable(returned) else finish(returned)


def _as_text(most_characters: int, returned: Any) -> Text:
    """It is cut here, so that a huge one never travels to the rank."""
    if isinstance(returned, list) and returned and all(map(_is_content_part, returned)):
        if any(part["type"] == "image" for part in returned):
            raise TypeError("it returned an image, and only text can be trained on")
        returned = "".join(part["text"] for part in returned)
    text = str(returned)
    # A lone surrogate would stop the tokenizer.
    return text[:most_characters].encode(errors="replace").decode(), len(text) > most_characters


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and len(value) == 2
