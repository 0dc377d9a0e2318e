"""GRPO's settings, and what it declares to the rest of the job. docs/grpo.md explains the loss.

It is apart from the algorithm so that checking a config does not have to import torch.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from nemo_like.config.algorithm import REFERENCE, Needs
from nemo_like.config.fields import setting
from nemo_like.errors import UserError
from nemo_like.metrics import Metric
from nemo_like.rollout.config import RolloutConfig

_STALE_IMPORTANCE_CAP = 2.0
_DIAGNOSTICS = (
    Metric("train/clip_fraction", "target_mean"),
    Metric("train/logprob_gap", "target_mean"),
    Metric("train/kl", "target_mean"),
)


@dataclass(frozen=True)
class GrpoConfig(RolloutConfig):
    """GRPO's advantages and loss, of which the presets set some. See docs/grpo.md#objectives."""

    name: str = setting("grpo", "The algorithm's name, which the group `algorithm=` sets.")

    overlong_fraction: float = setting(
        0.0,
        "Over this last share of the tokens that a completion may have, a penalty on the reward "
        "grows from 0 to 1. The logged rewards leave it out.",
        low=0,
        high=1,
    )
    baseline: str = setting(
        "mean",
        "What a completion's reward is compared with: the `mean` of its whole group, or with "
        "`leave_one_out` that of the group's other completions.",
        choices=["mean", "leave_one_out"],
    )
    scale_advantages: bool = setting(
        True,
        "Whether advantages are divided by the standard deviation of the rewards that make their "
        "baseline.",
    )
    average: str = setting(
        "sequence",
        "How the tokens' losses are averaged. `sequence` takes the mean of each completion's "
        "mean, `token` takes the mean of all tokens, and `constant` divides their sum by the "
        "number of completions times `algorithm.max_new_tokens` or, if that is `null`, times "
        "`data.max_length`.",
        choices=["sequence", "token", "constant"],
    )
    ratio: str = setting(
        "token",
        "Whether each token has its own ratio of new to old probability, or all get the geometric "
        "mean over their completion.",
        choices=["token", "sequence"],
    )
    clip_low: float = setting(
        0.2, "The ratio is clipped from below at 1 minus this.", low=0, high=1
    )
    clip_high: float = setting(0.2, "The ratio is clipped from above at 1 plus this.", low=0)
    dual_clip: float | None = setting(
        None,
        "If set, this is the largest ratio that counts for a token with a negative advantage.",
        low=1,
    )
    importance_cap: float | None = setting(
        None,
        "If set, each token's loss is weighted by the trainer's probability over the sampler's, "
        "up to this cap.",
        automatic="none, or 2 if `rollout.max_staleness` is above 0",
        low=1,
    )
    kl_coef: float = setting(
        0.0,
        "The weight of the KL penalty against the starting model. Above 0 it needs a frozen copy "
        "of the weights, except under LoRA.",
        low=0,
    )
    kl_correction: bool = setting(
        False,
        "Whether each token's KL term is multiplied by its ratio of new to old probability, which "
        "gives it the gradient of KL(policy ‖ starting model).",
    )
    entropy_coef: float = setting(
        0.0, "The weight of the bonus for the entropy of the model's predictions.", low=0
    )
    mask_truncated: bool = setting(
        False,
        "Whether completions that were cut off at the length limit are left out of the loss, and "
        "out of the count that it is divided by.",
    )
    minibatches: int = setting(
        1,
        "The number of updates in one pass over a rollout. A prompt's group is never divided "
        "between them.",
        low=1,
    )
    epochs: int = setting(1, "The number of passes over each rollout.", low=1)

    @property
    def needs(self) -> Needs:
        needs = super().needs
        return replace(
            needs,
            metrics=[*needs.metrics, *_DIAGNOSTICS],
            frozen_models=[REFERENCE] if self.kl_coef else [],
            minibatches=self.minibatches,
            entropy=self.entropy_coef > 0,
            epochs=self.epochs,
            # The old logprobs of a lone first update are its new ones.
            scored_minibatches=self.minibatches - (self.epochs == 1),
        )

    def for_resume(
        self, saved: Mapping[str, Any], chosen: Collection[str], batch_size: int
    ) -> Self:
        """A run keeps the minibatches that its preset had when it began."""
        resumed = super().for_resume(saved, chosen, batch_size)
        if "minibatches" in chosen:
            return resumed
        # A run does not record its `algorithm=` preset, but each preset has a clip of its own.
        for key in ("clip_low", "clip_high"):
            if key not in chosen and getattr(self, key) != saved[key]:
                return resumed
        return replace(resumed, minibatches=min(saved["minibatches"], batch_size))

    def for_evaluation(self, saved: Mapping[str, Any], chosen: Collection[str]) -> Self:
        """Nothing is trained, so the batch size must not limit the minibatches."""
        return replace(super().for_evaluation(saved, chosen), minibatches=1)

    def for_stale_rollouts(self, chosen: Collection[str]) -> Self:
        if "importance_cap" in chosen or self.importance_cap is not None:
            return self
        return replace(self, importance_cap=_STALE_IMPORTANCE_CAP)

    def check(self, batch_size: int) -> None:
        super().check(batch_size)
        if self.minibatches > batch_size:
            raise UserError(
                f"algorithm.minibatches={self.minibatches} is more than the prompts of a step. "
                f"Use at most trainer.batch_size={batch_size}."
            )
