"""GRPO's settings, and what it declares to the rest of the job. docs/grpo.md explains the loss."""

from dataclasses import dataclass, replace

from nemo_like.config.algorithm import REFERENCE, Needs
from nemo_like.config.fields import bounded, one_of
from nemo_like.errors import UserError
from nemo_like.metrics import Metric
from nemo_like.rollout.config import RolloutConfig

_DIAGNOSTICS = (
    Metric("train/clip_fraction", "target_mean"),
    Metric("train/logprob_gap", "target_mean"),
    Metric("train/kl", "target_mean"),
)


@dataclass
class GrpoConfig(RolloutConfig):
    name: str = one_of("grpo")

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

    @property
    def needs(self) -> Needs:
        needs = super().needs
        return replace(
            needs,
            metrics=[*needs.metrics, *_DIAGNOSTICS],
            frozen_models=[REFERENCE] if self.kl_coef else [],
            minibatches=self.minibatches,
            entropy=self.entropy_coef > 0,
        )

    def check(self, batch_size: int) -> None:
        super().check(batch_size)
        if self.minibatches > batch_size:
            raise UserError(
                f"algorithm.minibatches={self.minibatches} is more than the prompts of a step. "
                f"Use at most trainer.batch_size={batch_size}."
            )
