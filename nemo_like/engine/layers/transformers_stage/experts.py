"""Our experts, as a function of transformers' experts interface.

The model's own router chooses, and the model's own activation runs between our grouped matmuls. A
rank's module holds the weights of its local experts only.
"""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from nemo_like.engine.layers.experts import add_adapter_output, grouped_linear, run_experts
from nemo_like.engine.layers.matmul import RowGroups
from nemo_like.engine.layers.transformers_stage.context import current_layer

EXPERTS_IMPLEMENTATION = "nemo_like"


def apply_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    ep = current_layer.get().forward_pass.topology.ep
    local_experts = partial(_run_local_experts, module)
    local_count = len(module.down_proj)
    return run_experts(hidden_states, top_k_index, top_k_weights, local_experts, local_count, ep)


ExpertsInterface.register(EXPERTS_IMPLEMENTATION, apply_experts)


def _run_local_experts(module: Any, rows: Tensor, by_expert: RowGroups) -> Tensor:
    if module.has_gate:
        rows = module._apply_gate(_project(module, "gate_up_proj", rows, by_expert))
    else:
        rows = module.act_fn(_project(module, "up_proj", rows, by_expert))
    rows = _project(module, "down_proj", rows, by_expert)
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, by_expert.sorted_groups)
    return rows


def _project(module: Any, name: str, rows: Tensor, by_expert: RowGroups) -> Tensor:
    output = grouped_linear(rows, getattr(module, name), by_expert, module.is_transposed)
    output = add_adapter_output(module, name, rows, by_expert, output)
    if not module.has_bias:
        return output
    # Selecting from fp32 makes backward add up an expert's many rows in fp32.
    biases = getattr(module, f"{name}_bias").float().index_select(0, by_expert.sorted_groups)
    return output + biases.to(output.dtype)
