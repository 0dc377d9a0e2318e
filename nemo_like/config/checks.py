"""Refusing the settings that are wrong whatever the model, the data and the machine.

These checks need nothing but the config, so a mistake is reported before anything is loaded.
"""

import json
import math
from typing import Any

from nemo_like.config import Config
from nemo_like.config.algorithm import AlgorithmConfig
from nemo_like.config.fields import KeySpec, settings
from nemo_like.config.lora import LoraConfig
from nemo_like.config.outputs import LoggerConfig
from nemo_like.config.parallel import PackingConfig
from nemo_like.config.training import OptimConfig
from nemo_like.errors import UserError


def check(config: Config) -> None:
    """Raise a UserError for the first mistake."""
    _check_limits(config)
    config.data.check()
    _check_betas(config.optim)
    _check_schedule(config.optim)
    _check_packing(config.packing)
    _check_validation_interval(config)
    _check_can_be_saved(config.algorithm)
    config.algorithm.check(config.trainer.batch_size)
    _check_checkpoint_to_load(config)
    _check_best_metric(config)
    _check_project_name(config.logger)
    _check_lora(config.lora, config.given)
    _check_shrink(config)
    _check_lookahead(config)
    _check_sampler(config)


def _check_limits(config: Config) -> None:
    for key, value, spec in settings(config):
        items = value if isinstance(value, list) else [value]
        for item in items:
            if item is not None:
                _check_value(key, item, spec)


def _check_value(key: str, value: Any, spec: KeySpec) -> None:
    if spec.choices and value not in spec.choices:
        choices = ", ".join(map(str, spec.choices))
        raise UserError(f"{key}={value} is unknown. Use one of: {choices}.")
    if spec.is_bounded and not (math.isfinite(value) and spec.low <= value <= spec.high):
        raise UserError(f"{key}={value} is out of range. Use a value {_describe_range(spec)}.")


def _describe_range(spec: KeySpec) -> str:
    if spec.high == math.inf:
        return f"of at least {spec.low}"
    if spec.low == -math.inf:
        return f"of at most {spec.high}"
    return f"from {spec.low} to {spec.high}"


def _check_can_be_saved(algorithm: AlgorithmConfig) -> None:
    """A user's config may have a Path or an Enum, at which the first checkpoint would fail."""
    for key, value, _ in settings(algorithm, "algorithm."):
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"{key}={value} cannot be saved in a checkpoint, whose settings are JSON. Give its "
                "field a type such as int, float, bool, str or list[str]."
            ) from None


def _check_betas(optim: OptimConfig) -> None:
    betas = optim.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise UserError(f"optim.betas={betas} needs two values in [0, 1), such as [0.9,0.999].")


def _check_schedule(optim: OptimConfig) -> None:
    if optim.warmup_steps and optim.warmup_ratio:
        raise UserError(
            f"optim.warmup_steps={optim.warmup_steps} and optim.warmup_ratio={optim.warmup_ratio} "
            "both set the warm-up. Set one of them to 0."
        )
    if optim.min_lr_ratio and optim.schedule == "constant":
        raise UserError(
            "optim.min_lr_ratio needs a decay, and optim.schedule=constant has none. Use "
            "optim.schedule=linear, cosine or wsd, or set optim.min_lr_ratio=0."
        )
    if optim.decay_ratio != OptimConfig.decay_ratio and optim.schedule != "wsd":
        raise UserError("optim.decay_ratio applies to optim.schedule=wsd. Set that, or remove it.")


def _check_packing(packing: PackingConfig) -> None:
    if packing.rows and packing.name != "padded":
        raise UserError("packing.rows applies to padded microbatches. Add packing=padded.")


def _check_validation_interval(config: Config) -> None:
    if config.trainer.validate_every and not config.data.validates:
        raise UserError("trainer.validate_every has nothing to validate on. Set data.validation.")


def _check_checkpoint_to_load(config: Config) -> None:
    if config.checkpoint.load and config.task == "train":
        raise UserError(
            "checkpoint.load is not for training, which resumes the newest checkpoint of run_dir."
        )


def _check_best_metric(config: Config) -> None:
    best = config.checkpoint.best
    if best is None:
        return
    metrics = config.algorithm.needs.directions
    if best not in metrics:
        raise UserError(f"checkpoint.best={best}: use {' or '.join(metrics)}.")
    if not config.data.validates:
        raise UserError("checkpoint.best has nothing to go by. Set data.validation.")


def _check_project_name(logger: LoggerConfig) -> None:
    if set(logger.project or "") & set("/\\#?%:"):
        raise UserError("logger.project cannot hold any of /\\#?%:. A team goes in logger.entity.")


def _check_lora(lora: LoraConfig, given: frozenset[str]) -> None:
    defaults = LoraConfig()
    for key, value, _ in settings(lora):
        is_set = f"lora.{key}" in given or value != getattr(defaults, key)
        if is_set and value and not lora.rank:
            raise UserError(
                f"lora.{key} needs adapters, and lora.rank=0 trains all weights. "
                f"Set lora.rank, or remove lora.{key}."
            )
    if not lora.targets:
        raise UserError("lora.targets is empty. List what gets adapters, such as [attention,mlp].")


def _check_shrink(config: Config) -> None:
    if config.verify.shrink and config.task != "verify":
        raise UserError("verify.shrink applies to task=verify only.")


def _check_lookahead(config: Config) -> None:
    if config.partition.lookahead > 1 and config.algorithm.needs.sampling:
        raise UserError(
            "partition.lookahead needs lengths in advance, and this algorithm samples. Set it to 1."
        )


def _check_sampler(config: Config) -> None:
    config.rollout.check()
    if not config.rollout.uses_servers:
        return
    sampling = config.algorithm.needs.sampling
    if sampling is None:
        raise UserError(
            f"rollout={config.rollout.name} has nothing to do, because algorithm="
            f"{config.algorithm.name} does not sample. Remove it."
        )
    if sampling.kv_cache_gb_key in config.given and sampling.kv_cache_bytes is not None:
        raise UserError(
            f"{sampling.kv_cache_gb_key} is for the built-in sampler, and a server sizes its own "
            "cache. Remove it."
        )
