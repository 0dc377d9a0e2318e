"""Seeding random, numpy and torch before each call of a user's code.

A reward that draws random numbers then gives the same scores in every layout and after a resume.
numpy and torch are seeded only once the code imports them, as importing them takes seconds.
"""

import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_SEED_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class Seeder:
    """Seeds the libraries. As an import hook, it also seeds one that a call imports midway."""

    def __init__(self) -> None:
        self._seed = 0
        sys.meta_path.insert(0, self)

    def seed(self, seed: int | None) -> None:
        if seed is None:
            return
        self._seed = seed
        random.seed(seed)
        for name, function in _SEED_FUNCTIONS.items():
            if name in sys.modules:
                getattr(sys.modules[name], function)(seed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SEED_FUNCTIONS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            getattr(module, _SEED_FUNCTIONS[name])(self._seed)

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
