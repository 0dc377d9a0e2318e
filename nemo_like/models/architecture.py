"""A model's sizes and tensors, in the same words for every family and for both implementations.

Planning, the memory estimate and the checks of a layout need no more than this plain data, so they
work from config.json alone, before any weights are downloaded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

Shapes = dict[str, tuple[int, ...]]
T = TypeVar("T")


@dataclass(frozen=True)
class AttentionSizes:
    heads: int
    kv_heads: int
    key_dim: int  # Of one head's queries and keys.
    value_dim: int
    window: int | None = None  # A query sees this many positions, its own included.
    has_soft_cap: bool = False

    @property
    def key_and_value_dim(self) -> int:
        return self.key_dim + self.value_dim


@dataclass(frozen=True)
class LayerSizes:
    name: str  # Such as model.layers.3.
    shapes: Shapes  # Its parameters, by their names within it.
    attention: AttentionSizes | None
    # The numbers that its mixers keep for each sequence while they decode.
    state_values: int = field(default=0, kw_only=True)

    def head_split(self, tp: int) -> int:
        """Among how many TP ranks its attention heads are shared out."""
        return tp


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    layers: int
    hidden: int
    heads: int  # Where layers differ, this and the next two are of the first that has attention.
    kv_heads: int
    head_dim: int
    vocab: int
    context: int  # The most tokens in a sequence that the model was made for.
    tied: bool  # The LM head shares the embedding's weight.
    experts: int = 0
    experts_per_token: int = 1
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"
    # With LongRoPE, a sample that is longer than this gets other frequencies at all its positions.
    rope_switch: int | None = None
    context_is_limit: bool = False  # A longer sample cannot be computed, or not reproducibly.
    added_tokens: tuple[int, ...] = ()  # The ids of model.add_tokens.

    @abstractmethod
    def layer_sizes(self, index: int) -> LayerSizes: ...

    @abstractmethod
    def tensor_shapes(self) -> Shapes:
        """Every parameter of the model, by its Hugging Face name. A tied head is left out."""

    @abstractmethod
    def weights_per_token(self, index: int) -> int:
        """The matmul weights that each token meets in this layer."""

    @property
    @abstractmethod
    def first_alike(self) -> tuple[int, ...]:
        """For each layer, the index of the first that has the same modules and sizes."""

    def for_each_layer(self, measure: Callable[[int], T]) -> list[T]:
        """`measure` of every layer's index. It is called only once for layers that are alike."""
        values = {index: measure(index) for index in set(self.first_alike)}
        return [values[index] for index in self.first_alike]

    @abstractmethod
    def splits_evenly(self, tp: int) -> bool:
        """Whether tensor parallelism can split the layers over this many ranks."""

    @property
    def routed_layers(self) -> list[int]:
        """Those with a router whose choice of experts the engine can record and replace."""
        return list(range(self.layers)) if self.experts else []

    @property
    def has_mixers(self) -> bool:
        return False

    @property
    def pipeline_obstacle(self) -> str | None:
        """Why the layers cannot be split into pipeline stages. None if they can."""
        return None
