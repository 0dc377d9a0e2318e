"""Who samples a job's completions: the training ranks themselves, or servers on other GPUs.

Both decode in the same way, and differ in their layout and in the room that their KV cache has.
"""

import math
from dataclasses import dataclass

from nemo_like.config import Config
from nemo_like.config.parallel import ParallelConfig
from nemo_like.config.sampler import option_name
from nemo_like.engine.decoding.budget import cache_budget
from nemo_like.engine.decoding.sampling import sampling_bytes
from nemo_like.errors import UserError
from nemo_like.estimate.facts import Facts
from nemo_like.estimate.gpu import gpu_memory_gb, node_count
from nemo_like.estimate.memory import GB, bytes_per_number, state_gb
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import tp_sizes
from nemo_like.planning.decoding import (
    MOST_ROWS,
    SHARE_OF_FREE_MEMORY,
    USUAL_CACHE_BYTES,
)

_SERVER_MEMORY_SHARE = 0.85  # For weights and cache, unless `mem_fraction_static` says otherwise.


@dataclass(frozen=True)
class Decoders:
    count: int  # Replicas, or servers.
    parallel: ParallelConfig  # Of one of them.
    cache_bytes: float  # On each GPU.
    has_graphs: bool
    has_room: bool = True  # False for a server that cannot hold the model and the longest sample.


def check_server_size(config: Config, model: Architecture) -> None:
    """Refuse a rollout.tp with which no server could start."""
    tp = config.rollout.tp
    if config.rollout.starts_servers and model.heads % tp:
        raise UserError(
            f"rollout.tp={tp} does not divide this model's {model.heads} attention heads, so no "
            f"server could start. Use one of: {', '.join(map(str, tp_sizes(model)))}."
        )


def decoders_of(config: Config, facts: Facts) -> Decoders:
    """For a resolved config whose algorithm samples."""
    rollout = config.rollout
    if rollout.starts_servers:
        return _servers(config, facts, node_count(config) * rollout.servers, rollout.tp)
    if rollout.uses_servers:  # Their size is not known, so each gets the fewest GPUs that will do.
        sizes = [_servers(config, facts, len(rollout.urls), tp) for tp in tp_sizes(facts.model)]
        return next((servers for servers in sizes if servers.has_room), sizes[-1])
    parallel = config.parallel
    assert parallel.dp
    suits_graphs = parallel.tp == parallel.ep == 1 and config.precision == "bf16"
    return Decoders(
        count=parallel.dp * parallel.cp,
        parallel=ParallelConfig(
            parallel.tp, parallel.pp, ep=parallel.ep, stage_layers=parallel.stage_layers
        ),
        cache_bytes=_own_cache_bytes(config, facts),
        has_graphs=suits_graphs and config.trainer.cuda_graphs,
    )


def model_bytes(config: Config, model: Architecture) -> int:
    weights = sum(map(math.prod, model.tensor_shapes().values()))
    return bytes_per_number(config.precision) * weights


def _servers(config: Config, facts: Facts, count: int, tp: int) -> Decoders:
    model = facts.model
    usable_gb = _server_memory_share(config) * gpu_memory_gb(config.plan)
    cache_bytes = usable_gb * GB - model_bytes(config, model) / tp
    # A server's TP splits the experts too, as our EP does.
    parallel = ParallelConfig(tp=tp, ep=tp if model.experts else 1, stage_layers=[model.layers])
    (cost,) = cache_budget(0, model, parallel, bytes_per_number(config.precision)).rank_costs
    longest = config.algorithm.needs.longest_sample(facts.data.longest_rows[0])
    has_room = cache_bytes >= longest * cost.token + cost.completion
    return Decoders(count, parallel, cache_bytes, has_graphs=True, has_room=has_room)


def _server_memory_share(config: Config) -> float:
    for name, value in (config.rollout.options or {}).items():
        if option_name(name) == "mem-fraction-static" and isinstance(value, int | float):
            return value
    return _SERVER_MEMORY_SHARE


def _own_cache_bytes(config: Config, facts: Facts) -> float:
    """As the built-in sampler chooses it."""
    sampling = config.algorithm.needs.sampling
    assert sampling
    if sampling.kv_cache_bytes is not None:
        return sampling.kv_cache_bytes
    if facts.machine.memory_gb is None:
        return USUAL_CACHE_BYTES
    free = (facts.machine.memory_gb - state_gb(config, facts.model, facts.teacher)) * GB
    free -= sampling_bytes(MOST_ROWS, facts.model.vocab, sampling.sorts_vocabulary)
    return max(0.0, SHARE_OF_FREE_MEMORY * free)
