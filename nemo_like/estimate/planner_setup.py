"""The planner for a config and a model."""

from dataclasses import replace

from nemo_like.config import Config
from nemo_like.errors import UserError
from nemo_like.models.families import Architecture
from nemo_like.models.layout import split_layers
from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up
from nemo_like.planning.pipeline import SimulatedPipeline
from nemo_like.planning.planner import Planner

_USUAL_TOKENS = 2048
_GRPO_BUDGET = 0.02  # Its lengths come from generation, so each step waits for the search.
# Launching one layer's forward pass takes as long as this many FLOPs: 0.4 ms at 400 TFLOP/s.
_LAYER_LAUNCH = 1.6e11


def least_max_tokens(config: Config, longest: int) -> int:
    """The smallest default of packing.max_tokens: room for the longest sample that is allowed."""
    allowed = max(config.data.max_length or 0, longest)
    return (config.packing.rows or 1) * round_up(allowed, config.parallel.pad_multiple)


def usual_max_tokens(config: Config, model: Architecture, longest: int) -> int:
    """Without data.max_length it leaves room for many short samples, and grows with a long one."""
    if config.data.max_length is None:
        longest = max(longest, min(model.context, _USUAL_TOKENS + config.new_tokens))
    return least_max_tokens(config, longest)


def keeps_groups_together(config: Config) -> bool:
    """Whether GRPO plans a prompt's completions as one item, which holds the prompt once."""
    shares = config.packing.share_prompts and not config.model.router_aux_coef
    return shares and config.packing.name == "packed" and config.partition.name == "balanced"


def make_planner(config: Config, architecture: Architecture, longest: int) -> Planner:
    """Also fills in packing.max_tokens, partition.budget and partition.floor_tokens."""
    multiple, rows = config.parallel.pad_multiple, config.packing.rows or 1
    usual = usual_max_tokens(config, architecture, longest)
    config.packing.max_tokens = config.packing.max_tokens or usual
    max_tokens, needed = config.packing.max_tokens, rows * round_up(longest, multiple)
    if needed > max_tokens:
        what = f"packing.rows={rows} samples" if rows > 1 else "a sample"
        fitting = max_tokens // rows // multiple * multiple
        raise UserError(
            f"packing.max_tokens={max_tokens} cannot hold {what} of {longest} tokens, the longest "
            f"there can be. Use packing.max_tokens={needed} or more"
            + (f", or data.max_length={fitting}." if fitting > 1 + config.new_tokens else ".")
        )
    packing = Packing(max_tokens, multiple, config.packing.name == "padded", config.packing.rows)
    parallel, partition = config.parallel, config.partition
    if partition.budget is None:
        partition.budget = _GRPO_BUDGET if config.new_tokens else 1.0
    # CP splits only the tokens, so each of its ranks has the whole overhead.
    cost = cost_model(architecture, partition.overhead_tokens * parallel.cp)
    if partition.floor_tokens is None:
        partition.floor_tokens = 0
        if config.device == "cuda":
            launches = _LAYER_LAUNCH * architecture.layers * parallel.tp * parallel.cp
            # The figure is rough, so it may not make all microbatches look alike.
            partition.floor_tokens = min(int(launches / cost.per_token), max_tokens // 2)
    return Planner(
        partition.name,
        packing,
        replace(cost, floor=partition.floor_tokens * cost.per_token),
        parallel.dp or 1,
        SimulatedPipeline(tuple(split_layers(parallel, architecture, 1.0)), parallel.vpp),
        lockstep=parallel.ep > 1,
        budget=partition.budget,
    )


def cost_model(model: Architecture, overhead_tokens: int) -> CostModel:
    per_token = 2 * model.layers * model.layer_weights_per_token
    return CostModel(
        per_token=per_token,
        per_squared_token=2 * model.layers * model.heads * model.head_dim,
        per_target=2 * model.hidden * model.vocab,
        per_microbatch=overhead_tokens * per_token,
    )
