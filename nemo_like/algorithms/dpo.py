"""Direct preference optimisation: raise each chosen reply's reward above the rejected one's.

A reply's reward is beta times its log-ratio, which is its logprob under the policy less that under
the starting model. SimPO takes the mean logprob instead. docs/dpo.md has the four losses.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nemo_like.algorithms.base import Algorithm, Experience, RunContext, Validation
from nemo_like.algorithms.dpo_plain import dpo_formulas
from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.config.algorithm import AlgorithmConfig, Needs
from nemo_like.config.fields import setting
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Models, Objective, Targets, Trainer
from nemo_like.metrics import Metric, Metrics

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_TIE = 1e-4  # Margins start at 0, and a smaller one than this would be decided by rounding.


@dataclass(frozen=True)
class DpoConfig(AlgorithmConfig):
    """Preference tuning on pairs of a chosen and a rejected reply. See docs/dpo.md."""

    name: str = setting("dpo", "The algorithm's name, which the group `algorithm=` sets.")
    loss: str = setting(
        "sigmoid",
        "The loss of a pair (docs/dpo.md#losses).",
        choices=["sigmoid", "ipo", "hinge", "simpo"],
    )
    beta: float = setting(
        0.1,
        "The scale of the rewards. A higher value holds the policy closer to the starting model.",
        low=1e-6,
    )
    simpo_gamma: float = setting(0.5, "The margin that the `simpo` loss aims for.", low=0)
    sft_coef: float = setting(
        0.0, "The weight of an SFT term: the mean cross-entropy of the chosen replies.", low=0
    )

    @property
    def needs(self) -> Needs:
        metrics = [
            Metric("train/accuracy", headline="accuracy {:.2f}"),
            Metric("val/accuracy", better="higher", headline="val/accuracy {:.3f}"),
            Metric("val/loss", better="lower", headline="val/loss {:.4f}"),
            Metric("val/margin", better="higher"),
            Metric("val/logprob_accuracy", better="higher"),
        ]
        has_reference = self.loss != "simpo"
        return Needs(
            "pairs", metrics, together=2, reference_logprobs=has_reference, lr=5e-6, lora_lr=5e-5
        )

    @property
    def scoring_settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("loss", "beta", "simpo_gamma", "sft_coef")}


class Dpo(Algorithm):
    Config = DpoConfig

    def __init__(self, config: DpoConfig, context: RunContext) -> None:
        super().__init__(config, context)
        if config.loss != "simpo" and config.simpo_gamma != DpoConfig().simpo_gamma:
            logger.info("algorithm.simpo_gamma applies only with algorithm.loss=simpo.")

    def collect(self, rows: Sequence[int], step: int, models: Models) -> Experience:
        return Experience(rows)

    def update(self, data: Sequence[int], models: Models, trainer: Trainer) -> None:
        dataset = self.context.corpus.train
        batch = trainer.place([dataset.pair(row).as_set() for row in data])
        counts = np.array(batch.target_counts)
        mean_chosen_count = float(counts[0::2].mean())

        def terms(targets: Targets) -> dict[str, Tensor]:
            logprobs = targets.logprobs
            sums = []  # In fp32, those of a long reply would lose digits.
            for values in logprobs, targets.inputs["reference"], logprobs.new_ones(len(logprobs)):
                sums.append(targets.sum_by_sample(values.double()).view(-1, 2))
            by_pair = pair_values(self.config, sums, mean_chosen_count)
            return {f"train/{name}": by_pair[name].sum() / len(data) for name in by_pair}

        # Each target gets an equal share of its reply's logprob.
        shares = self._reference(dataset, data).ravel() / counts
        trainer.update(batch, Objective(terms), {"reference": shares})

    def validate(self, dataset: Dataset, step: int, models: Models) -> Validation:
        import torch  # Reading a config imports this module, and should not have to wait for it.

        table = np.zeros((3, len(dataset), 2))
        logprobs, reference, counts = table
        for rows in dataset.row_ranges(VALIDATION_ROWS):
            scored = models.policy.logprobs([dataset.pair(row).as_set() for row in rows])
            logprobs[rows] = scored.sums.reshape(-1, 2)
            reference[rows] = self._reference(dataset, rows)
            counts[rows] = np.reshape(scored.batch.target_counts, (-1, 2))
        metrics: Metrics = {}
        for suffix, part in self.validation_rows("").items():
            sums = list(torch.from_numpy(table[:, part]))
            values = pair_values(self.config, sums, counts[part, 0].mean())
            metrics |= {f"val/{name}{suffix}": values[name].mean().item() for name in values}
        return Validation(metrics)

    def plain_formulas(self) -> PlainFormulas:
        return dpo_formulas(self.context.corpus.train, **self.config.scoring_settings)

    def _reference(self, dataset: Dataset, rows: Sequence[int]) -> np.ndarray:
        if not self.config.needs.reference_logprobs:
            return np.zeros((len(rows), 2))
        return self.context.reference.of(dataset, rows)


def pair_values(
    config: DpoConfig, sums: Sequence[Tensor], mean_chosen_count: float
) -> dict[str, Tensor]:
    """Each pair's loss and metrics, of which the means over the pairs are logged.

    `sums` are over each reply's targets, as [pairs, 2] with the chosen reply first.
    """
    logprobs, reference, counts = sums
    log_ratios = logprobs - reference
    rewards = config.beta * (logprobs / counts if config.loss == "simpo" else log_ratios)
    margins = rewards[:, 0] - rewards[:, 1]
    if config.loss == "ipo":
        per_token = log_ratios / counts
        loss = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * config.beta)) ** 2
    elif config.loss == "hinge":
        loss = (1 - margins).relu()
    else:
        aim = config.simpo_gamma if config.loss == "simpo" else 0.0
        loss = (aim - margins).logaddexp(margins.new_zeros(()))  # -logsigmoid(margin - aim)
    sft_loss = -logprobs[:, 0] / mean_chosen_count  # Its mean is that of all chosen tokens.
    return {
        "loss": loss + config.sft_coef * sft_loss,
        "accuracy": (margins > _TIE).to(margins.dtype),
        "margin": margins,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "logprob_accuracy": (logprobs[:, 0] > logprobs[:, 1]).to(margins.dtype),
        "chosen_logprob": logprobs[:, 0],
        "rejected_logprob": logprobs[:, 1],
        "sft_loss": sft_loss,
    }
