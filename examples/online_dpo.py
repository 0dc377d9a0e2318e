"""Online DPO (Guo et al. 2024), as an example of an algorithm that lives outside the package.

Each step samples several completions of each prompt, and applies DPO's loss to the best and the
worst of them. docs/add-an-algorithm.md goes through this file.
"""

from dataclasses import dataclass, replace

import numpy as np
from torch.nn.functional import logsigmoid

from nemo_like.algorithms.api import Objective, RolloutAlgorithm, RolloutConfig, SampleSet


@dataclass(frozen=True)
class OnlineDpoConfig(RolloutConfig):
    beta: float = 0.1  # A higher value holds the policy closer to the reference.

    @property
    def needs(self):
        return replace(super().needs, frozen_models=["reference"], together=2)


class OnlineDpo(RolloutAlgorithm):
    Config = OnlineDpoConfig

    def update(self, groups, models, trainer):
        pairs = []
        for group in groups:
            if group.has_signal:  # Equal rewards express no preference.
                best = group.trajectories[np.nanargmax(group.rewards)]
                worst = group.trajectories[np.nanargmin(group.rewards)]
                pairs.append(SampleSet([best, worst], prefix=group.prompt_length, together=True))

        def terms(targets):
            log_ratios = targets.sum_by_sample(targets.logprobs - targets.inputs["reference"])
            margins = log_ratios[0::2] - log_ratios[1::2]
            return {
                "train/loss": -logsigmoid(self.config.beta * margins).sum() / len(pairs),
                "train/margin": margins.sum() / len(pairs),
            }

        batch = trainer.place(pairs)
        reference = models.frozen["reference"].logprobs(batch)
        trainer.update(batch, Objective(terms), {"reference": reference})
        return {"train/pairs": len(pairs)}
