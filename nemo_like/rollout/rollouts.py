"""Drawing scored groups of completions: for a training step, and for validation.

Both draw in the same way, so that validation judges a model by the very rewards that train it.
"""

import logging
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_like.data.corpus import Corpus
from nemo_like.data.store.dataset import Dataset
from nemo_like.interfaces import VALIDATION_ROWS, Request, Sampler, Sampling
from nemo_like.metrics import Metrics, Stopwatch
from nemo_like.rollout.answer_columns import check_answers
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes.counts import training_metrics
from nemo_like.rollout.episodes.episode import EpisodeSetup
from nemo_like.rollout.episodes.episode_set import EpisodeSet
from nemo_like.rollout.groups import (
    VALIDATION_ATTEMPT,
    Group,
    completion_metrics,
    episodes_of,
    finite_mean,
)
from nemo_like.rollout.records import GROUPS_SHOWN, Record, gather_records
from nemo_like.rollout.scoring import Scorer, logged_metrics
from nemo_like.rollout.unscored import sampling_of
from nemo_like.rollout.validation import ByRow, ValidationScores

logger = logging.getLogger(__name__)

_FLAT_STEPS_BEFORE_WARNING = 3


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]  # To train on, after any resampling.
    metrics: Metrics  # These describe the step's own rows, since resampling favours some prompts.
    logged: Metrics  # What the reward functions logged for those rows.
    records: list[Record]  # On rank 0, the completions of the first groups.
    is_unscored: bool  # No completion of those rows got a reward.


class Rollouts:
    def __init__(
        self,
        config: RolloutConfig,
        corpus: Corpus,
        tokenizer: PreTrainedTokenizerBase | None,
        seed: int,
        total_steps: int,
        answer_is_named: bool = False,
        episodes: EpisodeSetup | None = None,
    ) -> None:
        self._sampling = sampling_of(config, corpus, tokenizer)
        self._config = config
        self._corpus = corpus
        self._seed = seed
        columns = set(corpus.train.column_names)
        if corpus.validation is not None:
            columns.update(corpus.validation.column_names)
        self._episodes = episodes
        self._failed_tools: set[str] = set()
        self._scorer = Scorer(
            config,
            tokenizer,
            columns,
            corpus.stop_ids,
            total_steps,
            answer_is_named,
            environment_scores=episodes is not None and episodes.toolbox.has_reward,
        )
        self._check_answers()
        self._validation = ValidationScores(config, self._scorer.rewards, self._scorer.weights)
        self._training_sampling = replace(
            self._sampling, reports_routing=config.replay_routing is not False
        )
        self._flat_steps = 0

    def for_training(self, sampler: Sampler, rows: Sequence[int], step: int) -> Rollout:
        data = self._corpus.train
        source = _GroupSource(sampler, self._scorer, self._episodes, data, self._seed, step - 1)
        count, sampling = self._config.group_size, self._training_sampling
        own_groups = source.draw(rows, count, sampling, attempt=0)
        groups = list(own_groups)
        drawn = list(own_groups)
        rng = np.random.default_rng([self._seed, step])
        for attempt in range(1, self._config.resample_rounds + 1):
            flat = [index for index, group in enumerate(groups) if not group.has_signal]
            if not flat:
                break
            other_rows = rng.choice(len(data), len(flat), replace=False).tolist()
            others = source.draw(other_rows, count, sampling, attempt)
            drawn += others
            for index, other in zip(flat, others, strict=True):
                groups[index] = other
        self._scorer.stop_if_failing(drawn)
        self._validation.note_scores(drawn)
        self._warn_of_failed_tools(drawn)

        records = gather_records(groups[:GROUPS_SHOWN])
        self._warn_if_flat(groups, records)
        metrics = self._scorer.metrics(own_groups) | _describe(own_groups)
        metrics["rollout/resampled_groups"] = len(drawn) - len(own_groups)
        return Rollout(
            groups=groups,
            metrics=metrics | source.stopwatch.seconds,
            logged=logged_metrics(own_groups),
            records=records,
            is_unscored=metrics["reward/unscored"] == 1,
        )

    def for_validation(
        self, sampler: Sampler, data: Dataset, step: int
    ) -> tuple[dict[str, ByRow], list[Record]]:
        """Each metric's value for each row, and on rank 0 all the completions."""
        source = _GroupSource(sampler, self._scorer, self._episodes, data, self._seed, step)
        greedy = source.draw_for_every_row(1, replace(self._sampling, temperature=0.0))
        values = self._validation.greedy(greedy)
        self._warn_of_failed_tools(greedy)
        if unscored := values["val/unscored"].sum():
            logger.info("Warning: %d of %d validation rows got no reward.", unscored, len(greedy))
        records = [{"decoding": "greedy", **record} for record in gather_records(greedy)]
        if self._config.pass_at:
            sampled = source.draw_for_every_row(self._config.pass_at, self._sampling)
            values |= self._validation.sampled(sampled)
            records += [{"decoding": "sampled", **record} for record in gather_records(sampled)]
        return values, records

    def _check_answers(self) -> None:
        train, validation = self._corpus.train, self._corpus.validation
        # task=eval has one data set, whose completions are worth having even without answers.
        only_scores = train is validation
        for reward in self._scorer.rewards.values():
            if not (reward.built_in and reward.reads_answers):
                continue
            if not only_scores:
                check_answers("data.train", train, reward.built_in, may_lack=False)
            if validation is not None:
                check_answers("data.validation", validation, reward.built_in, may_lack=only_scores)

    def _warn_of_failed_tools(self, groups: Sequence[Group]) -> None:
        """Once for each tool. Failing may be its job, when the model calls it wrongly."""
        for episode in episodes_of(groups):
            for tool in sorted(episode.causes.keys() - self._failed_tools):
                self._failed_tools.add(tool)
                text = "Warning: the tool %s has failed, and the model was told so: %s"
                logger.info(text, tool, episode.causes[tool])

    def _warn_if_flat(self, groups: Sequence[Group], records: Sequence[Record]) -> None:
        if any(group.has_signal for group in groups):
            self._flat_steps = 0
            return
        self._flat_steps += 1
        if self._flat_steps == _FLAT_STEPS_BEFORE_WARNING and records:
            logger.info(
                "Warning: for %d steps every group's rewards have been equal, so nothing is "
                "learnt. Check algorithm.rewards and %s.\n"
                "  completion: %r\n  expected:   %r\n  reward:     %s",
                self._flat_steps,
                "algorithm.max_new_tokens" if self._config.max_new_tokens else "data.max_length",
                records[0]["completion"],
                records[0]["answer"],
                records[0]["reward"],
            )


@dataclass(frozen=True)
class _GroupSource:
    """Samples and scores the rows of one data set, at one point of the run."""

    sampler: Sampler
    scorer: Scorer
    episodes: EpisodeSetup | None
    data: Dataset
    seed: int
    steps_done: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def draw(
        self, rows: Sequence[int], count: int, sampling: Sampling, attempt: int
    ) -> list[Group]:
        requests = []
        for row in rows:
            identity = (self.seed, self.steps_done, attempt, row)
            requests.append(Request(self.data.token_ids(row), identity))
        episodes = self._episode_set(rows, count, attempt)
        with closing(episodes) if episodes else nullcontext():
            with self.stopwatch.timing("time/generate_s"):
                sampled = self.sampler.sample(requests, count, sampling, episodes)
            if episodes:
                episodes.finish(sampled)
            with self.stopwatch.timing("time/reward_s"):
                return self.scorer.score(
                    self.data, rows, sampled, self.steps_done, (self.seed, attempt), episodes
                )

    def draw_for_every_row(self, count: int, sampling: Sampling) -> list[Group]:
        rows_at_once = VALIDATION_ROWS
        if self.episodes:  # Each may take a process, and a session on an environment's server.
            rows_at_once = min(rows_at_once, max(1, self.episodes.episodes_in_a_step // count))
        groups = []
        for rows in self.data.row_ranges(rows_at_once):
            groups += self.draw(rows, count, sampling, VALIDATION_ATTEMPT)
        return groups

    def _episode_set(self, rows: Sequence[int], count: int, attempt: int) -> EpisodeSet | None:
        if self.episodes is None:
            return None
        # An environment that draws its own tasks should set every validation the same ones.
        steps_done = 0 if attempt == VALIDATION_ATTEMPT else self.steps_done
        return EpisodeSet(self.episodes, self.data, rows, count, (self.seed, steps_done, attempt))


def _describe(groups: Sequence[Group]) -> Metrics:
    rewards = np.concatenate([group.rewards for group in groups])
    mean_reward = finite_mean(rewards)
    return {
        "reward/mean": mean_reward,
        "reward/std": finite_mean((rewards - mean_reward) ** 2) ** 0.5,
        "reward/unscored": finite_mean(np.isnan(rewards)),
        "reward/groups_without_signal": finite_mean([not group.has_signal for group in groups]),
        **completion_metrics(groups),
        **training_metrics(episodes_of(groups)),
    }
