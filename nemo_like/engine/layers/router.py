"""The router of a mixture of experts, and its optional load-balancing loss."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_like.models.families import Architecture


class Router(torch.nn.Module):
    def __init__(self, config: TransformerConfig, architecture: Architecture) -> None:
        super().__init__()
        self.top, self.normalises = architecture.experts_per_token, architecture.normalises_routing
        size = (config.num_moe_experts, config.hidden_size)
        self.weight = torch.nn.Parameter(torch.empty(size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self.tally: Tensor | None = None  # While set, sums choices and probabilities by expert.
        self.balance_gradient: Tensor | None = None

    def forward(self, tokens: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's weights, and the experts that they are for. `padding` is [tokens, 1]."""
        probabilities = (tokens.float() @ self.weight.float().T).softmax(-1)
        weights, experts = probabilities.topk(self.top)
        if self.normalises:
            weights = weights / weights.sum(-1, keepdim=True)
        if padding is not None and self.tally is not None:
            chosen = torch.zeros_like(probabilities).scatter_(1, experts, 1.0)
            self.tally += (torch.stack([chosen, probabilities]) * ~padding).sum(1)
        gradient = self.balance_gradient
        if padding is not None and gradient is not None and probabilities.requires_grad:
            probabilities.register_hook(lambda grad: grad + gradient * ~padding)
        return weights.to(tokens.dtype), experts


def balance_experts(
    stages: Sequence[torch.nn.Module], run_forward: Callable[[], object], coefficient: float
) -> float:
    """transformers' auxiliary loss over the whole global batch. The next backward includes it.

    It is experts x sum(share of choices x mean probability). The shares have no gradient but need
    every token, so a forward pass counts them first; the rest is linear in the probabilities.
    """
    routers = [m for stage in stages for m in stage.modules() if isinstance(m, Router)]
    experts = len(routers[0].weight)
    tally = torch.zeros(2, experts, dtype=torch.float64, device=routers[0].weight.device)
    for router in routers:
        router.tally = tally
    run_forward()
    dist.all_reduce(tally)
    choices, probabilities = tally
    gradient = experts * choices / (choices.sum() / routers[0].top) ** 2
    for router in routers:
        router.tally, router.balance_gradient = None, (coefficient * gradient).float()
    return gradient.dot(probabilities).item()
