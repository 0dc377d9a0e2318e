"""The router of a mixture of experts in megatron's layers.

It computes in fp32, because rounding would send tokens to other experts.
"""

from typing import NamedTuple

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_like.engine.layers.balancing import RouterBalance
from nemo_like.engine.layers.routing import Routing
from nemo_like.models.families import MegatronArchitecture


class RouterInputs(NamedTuple):
    padding: Tensor | None  # [tokens, 1]
    routing: Routing | None
    layer: int  # Within the stage.


class Router(torch.nn.Module):
    def __init__(self, config: TransformerConfig, architecture: MegatronArchitecture) -> None:
        super().__init__()
        self.top_k = architecture.experts_per_token
        self.normalises = architecture.normalises_routing
        shape = (config.num_moe_experts, config.hidden_size)
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        # Under SP each TP rank sees other tokens, so megatron must sum this gradient over TP.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self.balance = RouterBalance(self.top_k)

    def forward(self, tokens: Tensor, inputs: RouterInputs) -> tuple[Tensor, Tensor]:
        """Each token's weights, and the experts that they are for."""
        logits = tokens.float() @ self.weight.float().T
        self.balance.observe(logits, inputs.padding)
        probabilities = logits.softmax(-1)
        weights, experts = probabilities.topk(self.top_k)
        if inputs.routing is not None:
            experts = inputs.routing.choose(inputs.layer, experts)
            weights = probabilities.gather(-1, experts)
        if self.normalises:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights.to(tokens.dtype), experts
