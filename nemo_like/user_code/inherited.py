"""What importing users' code leaves behind, and each fork of the worker would have a copy of.

Copies of a generator draw the same numbers, and copies of a connection mix up their messages.
"""

import io
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from nemo_like.user_code.sources import own_modules


def files_and_threads() -> tuple[int, int]:
    """How many this process has. A progress bar leaves a thread that nothing depends on."""
    threads = [one for one in threading.enumerate() if not type(one).__module__.startswith("tqdm")]
    return psutil.Process().num_fds(), len(threads)


def own_globals(sources: Iterable[str]) -> dict[str, Any]:
    """The globals of the user's own files, and the attributes of the classes that they define."""
    values = {}
    for source in sources:
        for module_name, module in own_modules(source).items():
            for name, value in vars(module).items():
                values[f"{module_name}.{name}"] = value
                if isinstance(value, type) and value.__module__ == module_name:
                    values |= {f"{name}.{key}": item for key, item in vars(value).items()}
    return values


def is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def reseed(value: Any, seed: int) -> bool:
    """Returns whether it is a generator of random numbers. Anything else is left alone."""
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.RandomState)):
        value.seed(seed)
    elif numpy and isinstance(value, numpy.Generator):
        value.bit_generator.state = type(value.bit_generator)(seed).state
    elif torch and isinstance(value, torch.Generator):
        value.manual_seed(seed)
    else:
        return False
    return True
