"""Distillation: minimise the mean KL divergence between a teacher and the policy, its student.

The divergence is over the whole vocabulary, at each target of the data's replies or, on-policy, of
completions that the student has just sampled. docs/distillation.md compares the choices.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from nemo_like.algorithms.base import Algorithm, Experience, RunContext, Validation
from nemo_like.algorithms.distill_plain import distill_formulas
from nemo_like.algorithms.plain import PlainFormulas
from nemo_like.config.algorithm import Needs, TeacherNeeds
from nemo_like.config.fields import setting
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Models, Objective, Targets, Trainer
from nemo_like.metrics import LOSS, Metric
from nemo_like.rollout.groups import validation_lengths
from nemo_like.rollout.sampling_config import TRUNCATED, SamplingConfig
from nemo_like.sample import Samples, Trajectory

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistillConfig(SamplingConfig):
    """Learning from a teacher. It samples only on-policy. See docs/distillation.md."""

    name: str = setting("distill", "The algorithm's name, which the group `algorithm=` sets.")
    teacher: str | None = setting(
        None,
        "A name on the Hugging Face hub, or a Hugging Face folder. It must have the student's "
        "tokens.",
        automatic="you must set it",
    )
    teacher_revision: str | None = setting(
        None, "The teacher's branch, tag or commit on the hub.", automatic="`main`"
    )
    on_policy: bool = setting(
        False, "Whether the student samples the replies, instead of taking them from the data."
    )
    divergence: str = setting(
        "forward",
        "`forward` is KL(teacher ‖ student), and `reverse` is KL(student ‖ teacher).",
        choices=["forward", "reverse"],
    )
    temperature: float = setting(
        1.0, "The temperature of both models in the divergence, and of sampling.", low=1e-4
    )
    group_size: int = setting(
        1, "The number of completions that are sampled for each prompt.", low=1
    )

    @property
    def needs(self) -> Needs:
        reverse = self.divergence == "reverse"
        loss = Metric("val/loss", better="lower", headline="val/loss {:.4f}")
        return Needs(
            "prompts" if self.on_policy else "samples",
            [loss, TRUNCATED] if self.on_policy else [loss],
            self.sampling_needs if self.on_policy else None,
            teacher=TeacherNeeds(self.teacher or "", self.teacher_revision, reverse),
        )

    @property
    def scoring_settings(self) -> dict[str, Any]:
        # The job tells teachers apart by their weights, and not by their names.
        ignored = ["name", "teacher", "teacher_revision", "group_size", "kv_cache_gb"]
        if not (self.on_policy and self.sample_limit):
            ignored.append("sample_limit")
        return {key: value for key, value in vars(self).items() if key not in ignored}

    def for_verify(self, shrinks: bool) -> Self:
        return super().for_verify(shrinks) if self.on_policy else self

    def for_stale_rollouts(self, chosen: Collection[str]) -> Self:
        """The divergence is the present weights' own, whichever weights wrote its context."""
        return self

    def for_evaluation(self, saved: Mapping[str, Any], chosen: Collection[str]) -> Self:
        if "teacher" in chosen and self.teacher != saved.get("teacher"):
            chosen = {*chosen, "teacher_revision"}
        return super().for_evaluation(saved, chosen)


class Distill(Algorithm):
    Config = DistillConfig

    def __init__(self, config: DistillConfig, context: RunContext) -> None:
        super().__init__(config, context)
        self._completions = None
        if config.on_policy:
            # Reading a config imports this module, and should not have to wait for torch.
            from nemo_like.rollout.unscored import UnscoredRollouts

            self._completions = UnscoredRollouts(
                config, context.corpus, context.source.tokenizer(), context.seed
            )
            return
        for key in ("group_size", "max_new_tokens", "top_p", "top_k", "stop", "kv_cache_gb"):
            if getattr(config, key) != getattr(DistillConfig(), key):
                logger.info("algorithm.%s applies only with algorithm.on_policy=true.", key)

    def collect(self, rows: Sequence[int], step: int, models: Models) -> Experience:
        if self._completions:
            sets, metrics, records = self._completions.for_training(models.sampler, rows, step)
            return Experience(sets, metrics, records=records)
        return Experience([self.context.corpus.train.sample(row) for row in rows])

    def update(self, data: Samples, models: Models, trainer: Trainer) -> None:
        batch = trainer.place(data)

        def terms(targets: Targets) -> dict[str, Tensor]:
            assert targets.divergence is not None
            return {
                LOSS: targets.divergence.sum() / batch.global_valid_toks,
                "train/cross_entropy": -targets.logprobs.sum() / batch.global_valid_toks,
            }

        trainer.update(batch, Objective(terms, self.config.temperature, needs_divergence=True))

    def validate(self, dataset: Dataset, step: int, models: Models) -> Validation:
        sums, counts = np.zeros((2, len(dataset)))
        records = []
        completions = []
        samples: Samples
        for rows in dataset.row_ranges(VALIDATION_ROWS):
            if self._completions:
                sets, shown = self._completions.for_validation(models.sampler, dataset, rows)
                samples = sets
                records += shown
                completions += [cast(Trajectory, one.samples[0]) for one in sets]
            else:
                samples = [dataset.sample(row) for row in rows]
            divergences = models.policy.divergences(samples, self.config.temperature)
            sums[rows], counts[rows] = divergences.sums, divergences.batch.target_counts
        metrics = {}
        for name, part in self.validation_rows("val/loss").items():
            metrics[name] = sums[part].sum() / max(counts[part].sum(), 1)
        if completions:
            metrics |= self.validation_means(validation_lengths(completions))
        return Validation(metrics, records)

    def plain_formulas(self) -> PlainFormulas:
        return distill_formulas(self.context.corpus.train, self.config.temperature)
