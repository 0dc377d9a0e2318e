"""What a sample costs to train on, in forward FLOPs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CostModel:
    per_token: float  # The layers' linear projections, which padding pays for too.
    per_squared_token: float  # Causal attention.
    per_target: float  # The LM head.
    per_microbatch: float = 0.0  # Launching kernels and reading the weights.
    floor: float = 0.0  # A GPU cannot finish the layers before the host has launched them.

    def sample(self, length: int, targets: int) -> float:
        return (
            self.per_token + self.per_squared_token * length
        ) * length + self.per_target * targets
