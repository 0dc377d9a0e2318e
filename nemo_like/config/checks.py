"""Checks of the settings alone."""

import math

from nemo_like.config import Config, LoraConfig
from nemo_like.config.fields import settings
from nemo_like.errors import UserError


def check(config: Config) -> None:
    """Refuse what is wrong whatever the model, the data and the machine."""
    for key, value, limits in settings(config):
        if value is None:
            continue
        if "choices" in limits and value not in limits["choices"]:
            raise UserError(
                f"{key}={value} is unknown. Use one of: {', '.join(limits['choices'])}."
            )
        if "bounds" in limits:
            low, high = limits["bounds"]
            if not (math.isfinite(value) and low <= value <= high):
                allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{key}={value} is out of range. Use a value {allowed}.")
    config.data.check()
    betas = config.optim.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise UserError(f"optim.betas={betas} needs two values in [0, 1), such as [0.9,0.999].")
    if config.packing.rows and config.packing.name != "padded":
        raise UserError("packing.rows applies to padded microbatches. Add packing=padded.")
    if config.trainer.validate_every and not config.data.validates:
        raise UserError("trainer.validate_every has nothing to validate on. Set data.validation.")
    config.algorithm.check(config.trainer.batch_size)
    needs = config.algorithm.needs
    if config.checkpoint.load and config.task == "train":
        raise UserError(
            "checkpoint.load is not for training, which resumes the newest checkpoint of run_dir."
        )
    metrics = needs.directions
    if config.checkpoint.best not in (None, *metrics):
        raise UserError(f"checkpoint.best={config.checkpoint.best}: use {' or '.join(metrics)}.")
    if config.checkpoint.best and not config.data.validates:
        raise UserError("checkpoint.best has nothing to go by. Set data.validation.")
    if set(config.logger.project or "") & set("/\\#?%:"):
        raise UserError("logger.project cannot hold any of /\\#?%:. A team goes in logger.entity.")
    for key, value, _ in settings(config.lora):
        is_set = f"lora.{key}" in config.given or value != getattr(LoraConfig(), key)
        if is_set and value and not config.lora.rank:
            raise UserError(
                f"lora.{key} needs adapters, and lora.rank=0 trains all weights. "
                f"Set lora.rank, or remove lora.{key}."
            )
    if not config.lora.targets or not set(config.lora.targets) <= {"attention", "mlp"}:
        raise UserError(f"lora.targets={config.lora.targets}: list attention, mlp or both.")
    if config.verify.shrink and config.task != "verify":
        raise UserError("verify.shrink applies to task=verify only.")
    if config.partition.lookahead > 1 and needs.sampling:
        raise UserError(
            "partition.lookahead needs lengths in advance, and this algorithm samples. Set it to 1."
        )
