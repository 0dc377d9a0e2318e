"""Tells our operators which forward pass, and which layer, is calling them.

Not every model hands keyword arguments on to its modules, so these cannot travel as arguments.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.layers.routing import Routing
from nemo_like.engine.topology import Topology
from nemo_like.models.structure import LayerStructure

Value = TypeVar("Value")


@dataclass(frozen=True)
class ForwardPass:
    pattern: AttentionPattern
    padding: Tensor | None  # Which of the tokens between this rank's layers are padding.
    topology: Topology
    routing: Routing | None = None


@dataclass
class LayerCall:
    forward_pass: ForwardPass
    structure: LayerStructure
    _cache_keys: int = 0

    def next_cache_key(self) -> tuple[str, int]:
        """A layer may attend or mix more than once, and each time has its own place in a cache."""
        self._cache_keys += 1
        return self.structure.name, self._cache_keys


current_pass: ContextVar[ForwardPass] = ContextVar("current_pass")
current_layer: ContextVar[LayerCall] = ContextVar("current_layer")


@contextmanager
def set_to(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
