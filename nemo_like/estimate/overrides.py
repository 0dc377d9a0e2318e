"""The overrides with which a user follows the advice of task=plan.

They are added to the command that was planned, so they also undo those of its settings that the
advised job does not have.
"""

import json
from collections.abc import Collection

from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.config.parallel import ParallelConfig
from nemo_like.config.sampler import SamplerConfig


def for_layout(requested: ParallelConfig, advised: Config) -> str:
    sizes = ("tp", "pp", "cp", "dp", "ep")
    words = [f"parallel.{name}={getattr(advised.parallel, name)}" for name in sizes]
    words += _back_to_defaults("parallel", requested, but_for=sizes)
    words.append(f"trainer.recompute={json.dumps(advised.trainer.recompute)}")
    return " ".join(words)


def for_built_in_sampler(requested: Config) -> str:
    undone = _back_to_defaults("rollout", requested.rollout, but_for=["name"])
    return " ".join(["rollout=native", *undone])


def for_servers(requested: Config, servers: int, tp: int, staleness: int) -> str:
    text = f"rollout=sglang rollout.servers={servers} rollout.tp={tp}"
    text += f" rollout.max_staleness={staleness}"
    sampling = requested.algorithm.needs.sampling
    if sampling and sampling.kv_cache_gb_key and sampling.kv_cache_bytes is not None:
        text += f" {sampling.kv_cache_gb_key}=null"  # A server sizes its own cache.
    return text


def _back_to_defaults(
    name: str, section: ParallelConfig | SamplerConfig, but_for: Collection[str]
) -> list[str]:
    words = []
    for key, default, _ in settings(type(section)()):
        if key not in but_for and getattr(section, key) != default:
            text = default if isinstance(default, str) else json.dumps(default)
            words.append(f"{name}.{key}={text}")
    return words
