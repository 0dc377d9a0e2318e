"""The base of algorithms that learn from scored completions, such as GRPO.

It does the sampling, the scoring and the validation, so such an algorithm is only its `update`.
"""

from abc import abstractmethod
from collections.abc import Sequence

from nemo_like.algorithms.base import Algorithm, Experience, RunContext, Validation
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import Models, Trainer
from nemo_like.metrics import Metrics
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes.chat import EpisodeChat
from nemo_like.rollout.episodes.episode import EpisodeSetup
from nemo_like.rollout.episodes.toolbox import Toolbox
from nemo_like.rollout.groups import Group
from nemo_like.rollout.rollouts import Rollouts


class RolloutAlgorithm(Algorithm):
    """Samples and scores a group for each row. A subclass defines `update`."""

    Config = RolloutConfig

    def __init__(self, config: RolloutConfig, context: RunContext) -> None:
        super().__init__(config, context)
        sources = context.data_config.sources("train")
        self._rollouts = Rollouts(
            config,
            context.corpus,
            context.source.tokenizer(),
            context.seed,
            context.total_steps,
            answer_is_named=any("answer" in source.columns for source in sources),
            episodes=_episode_setup(config, context),
        )

    def collect(self, rows: Sequence[int], step: int, models: Models) -> Experience:
        rollout = self._rollouts.for_training(models.sampler, rows, step)
        return Experience(
            rollout.groups, rollout.metrics, rollout.logged, rollout.records, rollout.is_unscored
        )

    @abstractmethod
    def update(self, groups: Sequence[Group], models: Models, trainer: Trainer) -> Metrics | None:
        """Learn from one group for each of the step's rows."""

    def validate(self, dataset: Dataset, step: int, models: Models) -> Validation:
        values, records = self._rollouts.for_validation(models.sampler, dataset, step)
        metrics = self.validation_means(values)
        return Validation(metrics, records, is_unscored=metrics["val/unscored"] == 1)


def _episode_setup(config: RolloutConfig, context: RunContext) -> EpisodeSetup | None:
    if context.corpus.tools is None:
        return None
    return EpisodeSetup(
        config,
        EpisodeChat(
            context.source, context.data_config, context.corpus.tools, config.response_template
        ),
        Toolbox(config),
        longest_prompt=context.longest_sample - config.needs.new_tokens,
        episodes_in_a_step=context.batch_size * config.group_size,
    )
