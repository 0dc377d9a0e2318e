"""The RMS norm of a layer's input. megatron's own torch norm refuses sequence parallelism."""

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import functional

from nemo_like.engine.cpu.rms_norm import CpuRmsNorm


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hidden.is_cpu:
        return CpuRmsNorm.apply(hidden, weight, eps)
    return functional.rms_norm(hidden, weight.shape, weight, eps)


class RMSNorm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # Under SP each TP rank sees other tokens, so megatron must sum this gradient over TP.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)
