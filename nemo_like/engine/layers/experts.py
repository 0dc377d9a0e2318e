"""A mixture of experts: tokens are sorted by expert, and all experts run in one grouped matmul.

The host needs to know the routing only to size the exchange between expert-parallel ranks.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_like.engine.layers.fused import swiglu
from nemo_like.engine.layers.matmul import Groups, add_grouped_products, grouped_product
from nemo_like.engine.layers.router import Router
from nemo_like.models.families import Architecture


class _Reorder(torch.autograd.Function):
    """Row i of the result is row order[i] of `copies` copies of each row. `places` undoes `order`.

    Backward gathers too. torch's would scatter, and add up a token's copies in bf16 in any order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, places: Tensor, copies: int) -> Tensor:
        ctx.places, ctx.copies = places, copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].index_select(0, ctx.places)
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None, None


def _sorted(rows: Tensor, groups: Groups, copies: int = 1) -> Tensor:
    return _Reorder.apply(rows, groups.order, groups.places, copies)


def _unsorted(rows: Tensor, groups: Groups) -> Tensor:
    return _Reorder.apply(rows, groups.places, groups.order, 1)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.groups, ctx.by_expert = groups, (len(groups.ends), -1, weight.size(1))
        return grouped_product(rows, weight.view(ctx.by_expert).mT, groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), grad = ctx.saved_tensors, grads[0].contiguous()
        if ctx.needs_input_grad[1]:
            add_grouped_products(grad, rows, ctx.groups, weight.main_grad.view(ctx.by_expert))
        return grouped_product(grad, weight.view(ctx.by_expert), ctx.groups), None, None


class ExpertLinear(torch.nn.Module):
    """One linear layer of each of this rank's experts, with their weights stacked by rows."""

    def __init__(self, experts: int, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(experts * outputs, inputs, dtype=dtype))
        # Megatron then reduces it over the ranks that hold the same experts, TP ranks included.
        vars(self.weight)["allreduce"] = False

    def forward(self, rows: Tensor, groups: Groups) -> Tensor:
        return _GroupedLinear.apply(rows, self.weight, groups)


class MixtureOfExperts(torch.nn.Module):
    def __init__(self, config: TransformerConfig, architecture: Architecture) -> None:
        super().__init__()
        self._ep = parallel_state.get_expert_model_parallel_group()
        count = config.num_moe_experts // self._ep.size()
        self.own_experts = range(self._ep.rank() * count, (self._ep.rank() + 1) * count)
        hidden, ffn, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        self.router = Router(config, architecture)
        self.experts_fc1 = ExpertLinear(count, hidden, 2 * ffn, dtype)
        self.experts_fc2 = ExpertLinear(count, ffn, hidden, dtype)

    def forward(self, hidden: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, None]:
        tokens = hidden.squeeze(1)
        weights, experts = self.router(tokens, padding_mask)
        groups = Groups(experts.flatten(), len(self.router.weight))
        rows = _sorted(tokens, groups, copies=experts.size(1))
        if self._ep.size() == 1:
            rows = self._run_own_experts(rows, groups)
        else:
            rows = self._run_on_owners(rows, groups)
        by_choice = _unsorted(rows, groups).unflatten(0, experts.shape)
        return (by_choice * weights[:, :, None]).sum(1)[:, None], None

    def _run_own_experts(self, rows: Tensor, groups: Groups) -> Tensor:
        return self.experts_fc2(swiglu(self.experts_fc1(rows, groups)), groups)

    def _run_on_owners(self, rows: Tensor, groups: Groups) -> Tensor:
        ranks, count = self._ep.size(), len(self.own_experts)
        arriving = torch.empty_like(groups.counts)
        dist.all_to_all_single(arriving, groups.counts, group=self._ep)
        # The layer's one wait for the device. Both tables are [other rank, expert].
        sent, received = torch.stack([groups.counts, arriving]).view(2, ranks, count).cpu()
        sent_sizes, received_sizes = sent.sum(1).tolist(), received.sum(1).tolist()
        rows = all_to_all(self._ep, rows, received_sizes, sent_sizes)

        # The rows have come rank by rank, and are sorted again to bring each expert's together.
        runs = torch.repeat_interleave(arriving.long(), output_size=len(rows))
        own = Groups(runs % count, count)
        own.sizes = received.sum(0).tolist()
        rows = _unsorted(self._run_own_experts(_sorted(rows, own), own), own)
        return all_to_all(self._ep, rows, sent_sizes, received_sizes)
