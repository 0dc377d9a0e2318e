"""The one loss behind GRPO, DAPO, Dr. GRPO and GSPO."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_like.config import GrpoConfig
from nemo_like.interfaces import Objective, Targets

_MAX_LOG_RATIO = 20.0  # Keeps exp() and its gradient finite.


def token_weights(config: GrpoConfig, counts: Sequence[int]) -> NDArray[np.float64]:
    """The weight in the loss of a token of each completion. A masked one has no tokens."""
    sizes = np.array(counts, dtype=np.float64)
    completions = np.count_nonzero(sizes)
    denominators = {
        "sequence": completions * sizes,
        "token": np.full_like(sizes, sizes.sum()),
        "constant": np.full_like(sizes, completions * config.max_new_tokens),
    }
    return 1 / np.maximum(denominators[config.average], 1)


def has_gradient(config: GrpoConfig, advantages: Tensor) -> Tensor:
    """Without a term that every token feels, zero advantage means exactly zero gradient."""
    return (advantages != 0) | bool(config.kl_coef or config.entropy_coef)


def clipped_objective(config: GrpoConfig, counts: Sequence[int], computed: int) -> Objective:
    """`counts` has each sample's targets. Diagnostics are means over the `computed` ones.

    Inputs: "advantage", "weight" and the "sampler" logprobs; the "old" logprobs unless the update
    is on-policy; the "reference" logprobs if there is a KL term.
    """

    def terms(targets: Targets) -> dict[str, Tensor]:
        logprobs, inputs, advantage = targets.logprobs, targets.inputs, targets.inputs["advantage"]
        old = inputs.get("old", logprobs.detach())
        log_ratio = logprobs - old
        if config.ratio == "sequence":
            ids, zeros = targets.sample_ids, log_ratio.new_zeros(len(counts))
            sizes = zeros.index_add(0, ids, torch.ones_like(log_ratio))
            log_ratio = zeros.index_add(0, ids, log_ratio)[ids] / sizes[ids]
        ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
        unclipped = -advantage * ratio
        loss = unclipped.maximum(
            -advantage * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        )
        if config.dual_clip:
            loss = torch.where(advantage < 0, loss.minimum(-advantage * config.dual_clip), loss)
        sampler_gap = old - inputs["sampler"]
        means = {"train/clip_fraction": loss != unclipped, "train/logprob_gap": sampler_gap.abs()}
        if config.importance_cap:
            loss = loss * sampler_gap.exp().clamp(max=config.importance_cap)
        if config.kl_coef:
            gap = (inputs["reference"] - logprobs).clamp(max=_MAX_LOG_RATIO)
            means["train/kl"] = gap.exp() - gap - 1
            loss = loss + config.kl_coef * means["train/kl"]
        if targets.entropy is not None:
            loss = loss - config.entropy_coef * targets.entropy
        # A router's loss has the engine run the other completions too.
        share = has_gradient(config, advantage) / max(computed, 1)
        diagnostics = {name: (values * share).sum() for name, values in means.items()}
        return {"train/loss": (loss * inputs["weight"]).sum(), **diagnostics}

    return Objective(terms, config.temperature, needs_entropy=config.entropy_coef > 0)
