"""The planner for a config and a model.

`planning/` knows only numbers. This file works them out from the settings and the model's sizes.
"""

from collections import Counter
from dataclasses import replace

from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import sums_by_stage
from nemo_like.planning.cost import CostModel
from nemo_like.planning.packing import Packing
from nemo_like.planning.pipeline import SimulatedPipeline
from nemo_like.planning.planner import Planner

# Only plain samples are planned a step ahead. With other rows, each step waits for the search.
_BUDGET_WHEN_WAITING = 0.02
# Launching one layer's forward pass takes as long as this many FLOPs: 0.4 ms at 400 TFLOP/s.
_LAYER_LAUNCH_FLOPS = 1.6e11


def make_planner(config: Config, model: Architecture) -> Planner:
    """For a resolved config."""
    parallel, packing, partition = config.parallel, config.packing, config.partition
    assert packing.max_tokens and parallel.dp and parallel.stage_layers
    assert partition.budget is not None and partition.floor_tokens is not None
    # CP splits only the tokens, so each of its ranks has the whole overhead.
    cost = cost_model(model, partition.overhead_tokens * parallel.cp)
    return Planner(
        partition.name,
        Packing(packing.max_tokens, parallel.pad_multiple, packing.name == "padded", packing.rows),
        replace(cost, floor=partition.floor_tokens * cost.per_token),
        parallel.dp,
        SimulatedPipeline(_stage_costs(model, parallel.stage_layers), parallel.vpp),
        lockstep=parallel.ep > 1,
        budget=partition.budget,
    )


def _stage_costs(model: Architecture, stage_layers: list[int]) -> tuple[float, ...]:
    return tuple(sums_by_stage(model.for_each_layer(model.weights_per_token), stage_layers))


def with_planner_defaults(config: Config, model: Architecture) -> Config:
    """The config with partition.budget and partition.floor_tokens, once it has its max_tokens."""
    budget = config.partition.budget
    if budget is None:
        budget = 1.0 if config.algorithm.needs.rows == "samples" else _BUDGET_WHEN_WAITING
    floor_tokens = config.partition.floor_tokens
    if floor_tokens is None:
        floor_tokens = _default_floor_tokens(config, model)
    return with_settings(
        config, {"partition.budget": budget, "partition.floor_tokens": floor_tokens}
    )


def _default_floor_tokens(config: Config, model: Architecture) -> int:
    """The size below which a microbatch gets no faster, as the GPU waits for kernel launches."""
    if config.device != "cuda":
        return 0
    assert config.packing.max_tokens
    launches = _LAYER_LAUNCH_FLOPS * model.layers * config.parallel.tp * config.parallel.cp
    tokens = int(launches / cost_model(model, 0).per_token)
    # The figure is rough, so it must not make all microbatches look alike.
    return min(tokens, config.packing.max_tokens // 2)


def cost_model(model: Architecture, overhead_tokens: int) -> CostModel:
    """A mixer is priced by its weights alone. Its recurrence is a few percent of that."""
    per_token = 2 * sum(model.for_each_layer(model.weights_per_token))
    by_window: Counter[int | None] = Counter()
    for attention in model.for_each_layer(lambda index: model.layer_sizes(index).attention):
        if attention:
            by_window[attention.window] += attention.heads * attention.key_and_value_dim
    return CostModel(
        per_token=per_token,
        per_squared_token=by_window.total(),
        per_target=2 * model.hidden * model.vocab,
        per_microbatch=overhead_tokens * per_token,
        windows=tuple((window, cost) for window, cost in by_window.items() if window),
    )


def keeps_groups_together(config: Config) -> bool:
    """Whether a prompt's completions are planned as one item, which holds the prompt once."""
    return shares_prefixes(config) and config.partition.name == "balanced"


def shares_prefixes(config: Config) -> bool:
    """Whether samples of one microbatch that begin alike compute that start only once."""
    packing = config.packing
    return packing.share_prompts and packing.name == "packed" and not config.model.router_aux_coef
