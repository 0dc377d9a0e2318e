"""The `algorithm` settings. Each choice of the group has a schema of its own."""

import math
import re
from dataclasses import dataclass, field, replace

from nemo_like.config.fields import bounded, one_of
from nemo_like.errors import UserError


@dataclass
class AlgorithmConfig:
    pass


@dataclass
class SftConfig(AlgorithmConfig):
    name: str = one_of("sft")


@dataclass
class GrpoConfig(AlgorithmConfig):
    """docs/grpo.md explains each key. DAPO, Dr. GRPO and GSPO are presets of these."""

    name: str = one_of("grpo")

    group_size: int = bounded(8, 2)
    max_new_tokens: int = bounded(256, 1)
    temperature: float = bounded(1.0, 1e-4)
    top_p: float = bounded(1.0, 1e-6, 1)
    top_k: int = bounded(0, 0)
    stop: list[str] = field(default_factory=list)
    kv_cache_gb: float = bounded(4.0, 0)
    resample_rounds: int = bounded(0, 0)

    rewards: list[str] = field(default_factory=lambda: ["exact_match"])
    reward_weights: list[float] | None = None
    format_regex: str | None = None
    reward_timeout_s: float = bounded(60.0, 1e-3)
    overlong_fraction: float = bounded(0.0, 0, 1)

    scale_advantages: bool = True
    average: str = one_of("sequence", "token", "constant")
    ratio: str = one_of("token", "sequence")
    clip_low: float = bounded(0.2, 0, 1)
    clip_high: float = bounded(0.2, 0)
    dual_clip: float | None = bounded(None, 1)
    importance_cap: float | None = bounded(None, 1)
    kl_coef: float = bounded(0.0, 0)
    entropy_coef: float = bounded(0.0, 0)
    mask_truncated: bool = False
    minibatches: int = bounded(1, 1)
    epochs: int = bounded(1, 1)

    pass_at: int = bounded(0, 0)
    pass_reward: float = 1.0

    @property
    def reward_names(self) -> list[str]:
        """As metrics name them. A name that is taken gets its place in the list."""
        names: list[str] = []
        for number, spec in enumerate(self.rewards, 1):
            name = spec.rpartition(":")[2]
            while name in names:
                name += f"_{number}"
            names.append(name)
        return names

    @property
    def validation_metrics(self) -> list[str]:
        """What checkpoint.best may name. For each of them, higher is better."""
        metrics = ["val/reward", "val/accuracy"]
        if self.pass_at:
            metrics += dict.fromkeys(["val/pass@1", f"val/pass@{self.pass_at}"])
        for name, weight in zip(self.reward_names, self.weights, strict=True):
            if weight >= 0:
                metrics.append(f"val/rewards/{name}")
        return metrics

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.rewards)

    @property
    def kv_cache_bytes(self) -> int:
        return int(self.kv_cache_gb * 2**30)

    def rewarded_by(self, reward: str) -> "GrpoConfig":
        return replace(self, rewards=[reward], reward_weights=None, format_regex=None)

    def check(self, batch_size: int) -> None:
        if not self.rewards:
            raise UserError("algorithm.rewards is empty. Name a reward, such as [exact_match].")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            raise UserError(
                f"algorithm.reward_weights needs {len(self.rewards)} values, one for each reward."
            )
        if not all(map(math.isfinite, self.weights)):
            raise UserError(f"algorithm.reward_weights={self.weights}: use finite numbers.")
        if ("format" in self.rewards) != (self.format_regex is not None):
            raise UserError(
                "algorithm.format_regex and `format` in algorithm.rewards go together. Set both."
            )
        try:
            re.compile(self.format_regex or "")
        except re.error as error:
            raise UserError(f"algorithm.format_regex is no regular expression: {error}.") from None
        if "" in self.stop:
            raise UserError("algorithm.stop holds an empty string. Remove it.")
        if self.minibatches > batch_size:
            raise UserError(
                f"algorithm.minibatches={self.minibatches} is more than the prompts of a step. "
                f"Use at most trainer.batch_size={batch_size}."
            )
