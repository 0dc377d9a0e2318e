"""The one clipped loss behind GRPO, DAPO, Dr. GRPO and GSPO, which differ only in its settings.

The engine sums over microbatches and divides by nothing, so each token carries a weight that
already holds the whole batch's denominator.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.interfaces import Batch, Objective, Targets
from nemo_like.metrics import LOSS

_MAX_LOG_RATIO = 20.0  # Keeps exp() and its gradient finite.


def token_weights(config: GrpoConfig, batch: Batch) -> NDArray[np.float64]:
    """For each completion, the weight that one of its tokens has in the loss."""
    counts = np.array(batch.target_counts, dtype=np.float64)
    if config.average == "sequence":
        denominators = batch.global_valid_seqs * counts
    elif config.average == "token":
        denominators = np.full_like(counts, batch.global_valid_toks)
    else:
        # Each prompt's own room would not be a constant, and would favour long prompts.
        constant = config.max_new_tokens or config.sample_limit
        assert constant  # A resolved config has one of them.
        denominators = np.full_like(counts, batch.global_valid_seqs * constant)
    return 1 / np.maximum(denominators, 1)


def has_gradient(config: GrpoConfig, advantages: Tensor) -> Tensor:
    """Without a KL or entropy term, zero advantage means exactly zero gradient."""
    return (advantages != 0) | bool(config.kl_coef or config.entropy_coef)


def clipped_objective(config: GrpoConfig, needed_targets: int) -> Objective:
    """The diagnostics are means over the targets that have a gradient, of which there are so many.

    The inputs are "advantage", "weight" and the "sampler" logprobs; the "old" logprobs, unless the
    update is on-policy; and the "reference" logprobs, if there is a KL term.
    """

    def terms(targets: Targets) -> dict[str, Tensor]:
        logprobs = targets.logprobs
        inputs = targets.inputs
        old = inputs.get("old", logprobs.detach())
        loss, is_clipped = _clipped_surrogate(config, targets, logprobs - old)
        sampler_gap = old - inputs["sampler"]
        diagnostics = {"train/clip_fraction": is_clipped, "train/logprob_gap": sampler_gap.abs()}
        if config.importance_cap:
            loss = loss * sampler_gap.exp().clamp(max=config.importance_cap)
        if config.kl_coef:
            reference_gap = (inputs["reference"] - logprobs).clamp(max=_MAX_LOG_RATIO)
            diagnostics["train/kl"] = reference_gap.exp() - reference_gap - 1
            if config.kl_correction:
                ratio = (logprobs - old).clamp(max=_MAX_LOG_RATIO).exp()
                diagnostics["train/kl"] = diagnostics["train/kl"] * ratio
            loss = loss + config.kl_coef * diagnostics["train/kl"]
        if targets.entropy is not None:
            loss = loss - config.entropy_coef * targets.entropy

        result = {LOSS: (loss * inputs["weight"]).sum()}
        # With a router loss the engine skips no completion, so the mask is applied here too.
        share = has_gradient(config, inputs["advantage"]) / max(needed_targets, 1)
        for name, values in diagnostics.items():
            result[name] = (values * share).sum()
        return result

    return Objective(terms, config.temperature, needs_entropy=config.entropy_coef > 0)


def _clipped_surrogate(
    config: GrpoConfig, targets: Targets, log_ratio: Tensor
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each target, and whether a clip has changed it."""
    advantage = targets.inputs["advantage"]
    if config.ratio == "sequence":  # GSPO gives each token its completion's mean.
        log_ratio = targets.mean_by_sample(log_ratio)[targets.sample_of_target]
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    unclipped = -advantage * ratio
    loss = unclipped.maximum(-advantage * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))
    if config.dual_clip:
        loss = torch.where(advantage < 0, loss.minimum(-advantage * config.dual_clip), loss)
    return loss, loss != unclipped
