"""Sampling and scoring groups of completions, for training and for evaluation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_like.algorithms.advantages import has_signal
from nemo_like.algorithms.base import Phases, validation_batches, with_parts
from nemo_like.config import GrpoConfig
from nemo_like.data.corpus import Corpus
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import UserError
from nemo_like.interfaces import Metrics, Policy, Request, Sampling
from nemo_like.rollout.answer_columns import check_answers
from nemo_like.rollout.scoring import Group, Scorer, mean
from nemo_like.rollout.validation import Judge

logger = logging.getLogger(__name__)


def _ends_in(stops: Sequence[str], tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> bool:
    window = max(len(stop.encode()) for stop in stops) + 1  # A token is at least one byte.
    text = tokenizer.decode(tokens[-window:])
    return any(stop in text for stop in stops)


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]  # To train on, after any resampling.
    own_groups: list[Group]  # Of the step's own rows.
    metrics: Metrics  # Of those too, since resampling favours some prompts.


class Rollouts:
    def __init__(
        self,
        config: GrpoConfig,
        corpus: Corpus,
        tokenizer: PreTrainedTokenizerBase | None,
        seed: int,
        total_steps: int,
        answer_is_named: bool = False,
    ) -> None:
        if config.stop and tokenizer is None:
            raise UserError("algorithm.stop needs a tokenizer, and model.name has none.")
        self._config, self._corpus, self._seed = config, corpus, seed
        datasets = [data for data in (corpus.train, corpus.validation) if data is not None]
        columns = {name for data in datasets for name in data.column_names}
        self._scorer = Scorer(
            config, tokenizer, columns, corpus.stop_ids, total_steps, answer_is_named
        )
        self._check_answers()
        self._judge = Judge(config, self._scorer.rewards)
        self._sampling = Sampling(
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            stop_ids=frozenset(corpus.stop_ids),
            kv_cache_bytes=config.kv_cache_bytes,
            top_p=config.top_p,
            top_k=config.top_k,
            ends=partial(_ends_in, config.stop, tokenizer) if tokenizer and config.stop else None,
        )

    def for_training(
        self, policy: Policy, rows: Sequence[int], step: int, phases: Phases
    ) -> Rollout:
        data, count = self._corpus.train, self._config.group_size
        draw = partial(self._draw, policy, data, count, self._sampling, step - 1, phases)
        groups = draw(rows, 0)
        drawn = list(groups)
        rng = np.random.default_rng([self._seed, step])
        for attempt in range(1, self._config.resample_rounds + 1):
            flat = [index for index, group in enumerate(groups) if not has_signal(group.rewards)]
            if not flat:
                break
            others = draw(rng.choice(len(data), len(flat), replace=False).tolist(), attempt)
            drawn += others
            for index, other in zip(flat, others, strict=True):
                groups[index] = other
        self._scorer.stop_if_failing(drawn)
        self._judge.note_scores(drawn)
        own = drawn[: len(rows)]
        metrics = self._describe(own) | {"rollout/resampled_groups": len(drawn) - len(own)}
        return Rollout(groups, own, metrics)

    def evaluate(
        self, policy: Policy, data: Dataset, step: int
    ) -> tuple[Metrics, list[dict[str, Any]]]:
        def draw(count: int, sampling: Sampling) -> list[Group]:
            share = partial(self._draw, policy, data, count, sampling, step, Phases())
            # No training attempt has this number, so the random streams are evaluation's own.
            return [group for rows in validation_batches(data) for group in share(rows, 2**31)]

        greedy = draw(1, replace(self._sampling, temperature=0.0))
        values = self._judge.greedy(greedy)
        if unscored := values["val/unscored"].sum():
            logger.info("Warning: %d of %d validation rows got no reward.", unscored, len(greedy))
        records = [{"decoding": "greedy", **row} for group in greedy for row in group.records()]
        if self._config.pass_at:
            sampled = draw(self._config.pass_at, self._sampling)
            values |= self._judge.sampled(sampled)
            records += [{"decoding": "sampled", **row} for g in sampled for row in g.records()]
        metrics: Metrics = {}
        for name, by_row in values.items():
            for key, rows in with_parts(name, self._corpus.validation_parts).items():
                metrics[key] = mean(by_row[rows])
        return metrics, records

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

    def _draw(
        self,
        policy: Policy,
        data: Dataset,
        count: int,
        sampling: Sampling,
        steps_done: int,
        phases: Phases,
        rows: Sequence[int],
        attempt: int,
    ) -> list[Group]:
        prompts = [data.prompt(row) for row in rows]
        identities = [(self._seed, steps_done, attempt, row) for row in rows]
        requests = [Request(p.input_ids, i) for p, i in zip(prompts, identities, strict=True)]
        with phases.timed("generate"):
            completions = policy.generate(requests, count, sampling)
        with phases.timed("reward"):
            groups = list(map(Group, rows, prompts, completions))
            return self._scorer.score(policy, groups, steps_done, (self._seed, attempt))

    def _describe(self, groups: Sequence[Group]) -> Metrics:
        rewards = np.concatenate([group.rewards for group in groups])
        completions = [completion for group in groups for completion in group.completions]
        lengths = [len(completion.tokens) for completion in completions]
        return self._scorer.metrics(groups) | {
            "reward/mean": mean(rewards),
            "reward/std": mean((rewards - mean(rewards)) ** 2) ** 0.5,
            "reward/unscored": mean(np.isnan(rewards)),
            "reward/groups_without_signal": mean([not has_signal(g.rewards) for g in groups]),
            "rollout/length_mean": mean(lengths),
            "rollout/length_max": max(lengths),
            "rollout/truncated": mean([completion.truncated for completion in completions]),
            "rollout/entropy": sum(completion.entropy for completion in completions) / sum(lengths),
        }
