"""Shows a model's own routers to the load-balancing loss, and to the replay of their choices.

transformers would collect the logits at the end of its forward pass, which most stages never reach.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from nemo_like.engine.layers.balancing import RouterBalance
from nemo_like.engine.layers.routing import RoutedTopK
from nemo_like.engine.layers.transformers_stage.context import current_layer
from nemo_like.engine.layers.transformers_stage.operators import (
    Wrapper,
    replace_forward,
    wrap_forward,
)
from nemo_like.models.structure import TransformersArchitecture


def watch_routers(model: nn.Module, architecture: TransformersArchitecture) -> RouterBalance:
    balance = RouterBalance(architecture.experts_per_token)
    for name, logits_index in architecture.routers.items():
        wrap_forward(model.get_submodule(name), partial(_route, balance, logits_index))
    return balance


def _route(
    balance: RouterBalance, logits_index: int, forward: Wrapper, *args: Any, **kwargs: Any
) -> Any:
    output = forward(*args, **kwargs)
    padding = current_layer.get().forward_pass.padding
    if padding is not None:
        logits = output[logits_index] if isinstance(output, tuple) else output
        balance.observe(logits, padding[:, None])
    return output


def show_routing(
    layers: Sequence[nn.Module], layer_range: range, architecture: TransformersArchitecture
) -> None:
    """Have the routers of a stage's layers show their choices to each pass's `Routing`."""
    for position, index in enumerate(layer_range):
        if name := architecture.layer_sizes(index).router:
            router = layers[position].get_submodule(name)
            replace_forward(router, _choose, router.forward, position, architecture)


def _choose(
    forward: Wrapper, layer: int, model: TransformersArchitecture, *args: Any, **kwargs: Any
) -> Any:
    routing = current_layer.get().forward_pass.routing
    if routing is None:
        return forward(*args, **kwargs)
    with RoutedTopK(routing, layer, model.experts, model.experts_per_token):
        return forward(*args, **kwargs)
