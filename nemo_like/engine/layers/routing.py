"""Recording the experts that routers choose, and making them choose the same again.

Rounding, or weights that are a step older, can tip a router's close call the other way. Training
would then differentiate other experts than those that produced the tokens. With replay only the
choice is fixed: the experts' weights still come from the router, which so keeps its gradient.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nemo_like.sample import OWN_CHOICE


class Routing(Protocol):
    """Sees the choices of one stage's routers in one forward pass."""

    def choose(self, layer: int, experts: Tensor) -> Tensor:
        """From a router's own choice to the one that counts. Both are [tokens, top k].

        `layer` counts within the stage. Under SP the tokens are this TP rank's share.
        """


class ReplayedRouting:
    def __init__(self, recorded: Tensor) -> None:
        """`recorded` is [tokens, layers, top k]."""
        self._recorded = recorded

    def choose(self, layer: int, experts: Tensor) -> Tensor:
        recorded = self._recorded[:, layer]
        return torch.where(recorded == OWN_CHOICE, experts, recorded)


class RecordedRouting:
    def __init__(self, tokens: int, layers: int, top_k: int, device: torch.device) -> None:
        # A layer without experts keeps this value.
        self.chosen = torch.full(
            (tokens, layers, top_k), OWN_CHOICE, dtype=torch.int32, device=device
        )

    def choose(self, layer: int, experts: Tensor) -> Tensor:
        self.chosen[:, layer] = experts
        return experts


class RoutedTopK(TorchFunctionMode):
    """Shows `routing` the top-k by which one of transformers' routers chooses its experts.

    Each family turns the choice into weights in its own way, and its own code goes on to do so.
    """

    def __init__(self, routing: Routing, layer: int, experts: int, top_k: int) -> None:
        super().__init__()
        self._routing = routing
        self._layer = layer
        self._shapes = (experts,), (top_k,)
        self._unmasked: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.masked_fill:
            self._unmasked[result] = args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        # A router that first chooses among groups of experts has top-ks of other shapes too.
        if (args[0].shape[1:], result.indices.shape[1:]) != self._shapes:
            return result
        experts = self._routing.choose(self._layer, result.indices)
        # A replayed expert may lie in a group that the router would now have masked out.
        scores = self._unmasked.get(args[0], args[0])
        return torch.return_types.topk((scores.gather(-1, experts), experts))
