"""The planner for a config and a model."""

from nemo_like.config import Config
from nemo_like.errors import UserError
from nemo_like.models.families import Architecture
from nemo_like.models.layout import split_layers
from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing, round_up
from nemo_like.planning.pipeline import Pipeline
from nemo_like.planning.planner import Planner

_GRPO_BUDGET = 0.02  # Its lengths come from generation, so each step waits for the search.


def make_planner(config: Config, architecture: Architecture, longest: int) -> Planner:
    """Also fills in packing.max_tokens and partition.budget."""
    multiple, rows = config.parallel.pad_multiple, config.packing.rows or 1
    if config.packing.max_tokens is None:
        allowed = max(config.data.max_length or 0, longest)
        config.packing.max_tokens = rows * round_up(allowed, multiple)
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
    return Planner(
        partition.name,
        packing,
        cost_model(architecture, partition.overhead_tokens * parallel.cp),  # CP splits only tokens.
        parallel.dp or 1,
        Pipeline(tuple(split_layers(parallel, architecture, 1.0)), parallel.vpp),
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
