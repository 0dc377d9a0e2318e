"""Seeding random, numpy and torch for users' code, without importing what it does not use."""

import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_SEED_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class Seeder:
    """It is also an import hook, for a library that is first imported in the middle of a call."""

    def __init__(self) -> None:
        self._seed = 0
        sys.meta_path.insert(0, self)

    def seed(self, seed: int) -> None:
        self._seed = seed
        random.seed(seed)
        for name, function in _SEED_FUNCTIONS.items():
            if name in sys.modules:
                getattr(sys.modules[name], function)(seed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SEED_FUNCTIONS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            getattr(module, _SEED_FUNCTIONS[name])(self._seed)

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
