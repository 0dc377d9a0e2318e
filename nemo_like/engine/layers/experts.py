"""A mixture of experts: tokens are sorted by expert, and all experts run in one grouped matmul.

Without Transformer Engine, megatron's own loops over the experts. Here the host needs to know the
routing only to size the exchange between expert-parallel (EP) ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_like.config.lora import LoraConfig
from nemo_like.engine.layers.adapters import Adaptable
from nemo_like.engine.layers.matmul import RowGroups, add_grouped_products, grouped_product
from nemo_like.engine.layers.router import Router, RouterInputs
from nemo_like.engine.layers.swiglu import swiglu
from nemo_like.models.adapters import ExpertStack, padded_rank
from nemo_like.models.families import MegatronArchitecture

# From the rows of this rank's experts, sorted by expert, to their outputs.
LocalExperts = Callable[[Tensor, RowGroups], Tensor]


class MixtureOfExperts(torch.nn.Module):
    """Takes the place of a layer's MLP. A "row" is one token on its way to one of its experts."""

    def __init__(self, config: TransformerConfig, architecture: MegatronArchitecture) -> None:
        super().__init__()
        self._ep = parallel_state.get_expert_model_parallel_group()
        count = config.num_moe_experts // self._ep.size()
        self.local_experts = range(self._ep.rank() * count, (self._ep.rank() + 1) * count)
        hidden = config.hidden_size
        ffn = config.moe_ffn_hidden_size
        self.router = Router(config, architecture)
        self.experts_fc1 = ExpertLinear(count, hidden, 2 * ffn, config.params_dtype)
        self.experts_fc2 = ExpertLinear(count, ffn, hidden, config.params_dtype)

    def forward(self, hidden: Tensor, padding_mask: RouterInputs) -> tuple[Tensor, None]:
        """From [tokens, 1, hidden] to the same shape, and the bias that megatron expects."""
        tokens = hidden.squeeze(1)
        weights, experts = self.router(tokens, padding_mask)  # Both are [tokens, top k].
        count = len(self.local_experts)
        mixed = run_experts(tokens, experts, weights, self._run_local_experts, count, self._ep)
        return mixed[:, None], None

    def _run_local_experts(self, rows: Tensor, by_expert: RowGroups) -> Tensor:
        gate_and_up = self.experts_fc1(rows, by_expert)
        rows = swiglu(add_adapter_output(self, "gate_up_proj", rows, by_expert, gate_and_up))
        outputs = self.experts_fc2(rows, by_expert)
        return add_adapter_output(self, "down_proj", rows, by_expert, outputs)


def run_experts(
    tokens: Tensor,
    experts: Tensor,
    weights: Tensor,
    run_local: LocalExperts,
    local_count: int,
    ep: dist.ProcessGroup,
) -> Tensor:
    """The weighted sum of each token's experts. `experts` and `weights` are [tokens, top k]."""
    by_expert = RowGroups(experts.flatten(), group_count=local_count * ep.size())
    rows = _sort(tokens, by_expert, copies=experts.size(1))
    if ep.size() == 1:
        rows = run_local(rows, by_expert)
    else:
        rows = _run_across_ranks(rows, by_expert, run_local, ep)
    outputs = _unsort(rows, by_expert).unflatten(0, experts.shape)  # [tokens, top k, hidden]
    return (outputs * weights[:, :, None]).sum(1).to(tokens.dtype)


def _run_across_ranks(
    rows: Tensor, by_expert: RowGroups, run_local: LocalExperts, ep: dist.ProcessGroup
) -> Tensor:
    """Send each row to the rank that holds its expert, and get the result back."""
    local_count = len(by_expert.counts) // ep.size()
    arriving_counts = torch.empty_like(by_expert.counts)
    dist.all_to_all_single(arriving_counts, by_expert.counts, group=ep)
    # This is the layer's one wait for the device. Both tables are [other rank, expert].
    counts = torch.stack([by_expert.counts, arriving_counts])
    sent, received = counts.view(2, ep.size(), local_count).cpu()
    sent_by_rank = sent.sum(1).tolist()
    received_by_rank = received.sum(1).tolist()
    rows = all_to_all(ep, rows, received_by_rank, sent_by_rank)

    # The rows have come rank by rank, and are sorted again to bring each expert's together.
    # `cell_of_row` is each row's index in the flattened table `received`.
    cell_of_row = torch.repeat_interleave(arriving_counts.long(), output_size=len(rows))
    by_local_expert = RowGroups(cell_of_row % local_count, local_count)
    by_local_expert.host_counts = received.sum(0).tolist()  # This saves a second wait.
    rows = run_local(_sort(rows, by_local_expert), by_local_expert)
    rows = _unsort(rows, by_local_expert)
    return all_to_all(ep, rows, sent_by_rank, received_by_rank)


class ExpertLinear(torch.nn.Module):
    """One linear layer of each local expert. The weight is [experts x outputs, inputs]."""

    def __init__(self, experts: int, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(experts * outputs, inputs, dtype=dtype))
        # megatron then reduces it over the ranks that hold the same experts, TP ranks included.
        vars(self.weight)["allreduce"] = False

    def forward(self, rows: Tensor, by_expert: RowGroups) -> Tensor:
        return grouped_linear(rows, self.weight, by_expert)


class ExpertAdapter(Adaptable):
    """LoRA for one linear layer of each local expert, as two more grouped matmuls.

    Each expert's rows are padded with zeros, which get no gradient and so stay zero.
    """

    def __init__(self, weight: Tensor, experts: int, stack: ExpertStack, lora: LoraConfig) -> None:
        super().__init__()
        rows = experts * padded_rank(lora)
        self.lora_A = torch.nn.Parameter(weight.new_empty(rows, stack.inputs))
        self.lora_B = torch.nn.Parameter(weight.new_empty(rows, stack.outputs))
        self.lora_scale = lora.scale
        for factor in self.parameters():
            vars(factor)["allreduce"] = False  # As for the experts' own weights.

    def forward(self, rows: Tensor, by_expert: RowGroups) -> Tensor:
        low_rank = grouped_linear(rows, self.lora_A, by_expert) * self.lora_scale
        return grouped_linear(low_rank, self.lora_B, by_expert, is_transposed=True)


def add_adapter_output(
    experts: torch.nn.Module, stack: str, rows: Tensor, by_expert: RowGroups, outputs: Tensor
) -> Tensor:
    """A stack of the module `experts` has made `outputs` from `rows`. It may have an adapter."""
    adapter = getattr(experts, f"{stack}_adapter", None)
    if adapter is None or not adapter.lora_scale:
        return outputs
    return outputs + adapter(rows, by_expert)


def grouped_linear(
    rows: Tensor, weight: Tensor, by_expert: RowGroups, is_transposed: bool = False
) -> Tensor:
    """Each expert's part of the weight is [outputs, inputs], or the opposite if `is_transposed`."""
    return _GroupedLinear.apply(rows, weight, by_expert, is_transposed)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, groups: RowGroups, is_transposed: bool
    ) -> Tensor:
        # Only the weight's gradient needs the rows, so they are not kept if it is frozen.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # Recomputation would give a saved one back without its `main_grad`.
        ctx.groups = groups
        ctx.is_transposed = is_transposed
        ctx.matrices_shape = len(groups.ends), -1, weight.size(-1)
        matrices = weight.view(ctx.matrices_shape)
        return grouped_product(rows, matrices if is_transposed else matrices.mT, groups)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        [rows], weight = ctx.saved_tensors, ctx.weight
        grad = grads[0].contiguous()
        matrices = weight.view(ctx.matrices_shape)
        left, right = grad, rows
        if ctx.is_transposed:
            left, right, matrices = rows, grad, matrices.mT
        if ctx.needs_input_grad[1]:
            add_grouped_products(left, right, ctx.groups, weight.main_grad.view(ctx.matrices_shape))
        return grouped_product(grad, matrices, ctx.groups), None, None, None


def _sort(rows: Tensor, groups: RowGroups, copies: int = 1) -> Tensor:
    return _Permute.apply(rows, groups.order, groups.inverse_order, copies)


def _unsort(rows: Tensor, groups: RowGroups) -> Tensor:
    return _Permute.apply(rows, groups.inverse_order, groups.order, 1)


class _Permute(torch.autograd.Function):
    """Equals `rows.repeat_interleave(copies, 0)[order]`.

    Its backward pass gathers too. torch's would scatter, and so add up a token's copies in bf16 and
    in any order.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, order: Tensor, inverse_order: Tensor, copies: int
    ) -> Tensor:
        ctx.inverse_order = inverse_order
        ctx.copies = copies
        return rows.index_select(0, order // copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].index_select(0, ctx.inverse_order)
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(1)
        return grad, None, None, None
