"""Scoring groups of completions with the weighted sum of the reward functions.

A group is scored on the rank that owns its tokens. The ranks then share the scores, so that all of
them compute the same advantages and raise the same errors.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase
from transformers.trainer_callback import TrainerState

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks, own_rank
from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import RunError
from nemo_like.metrics import Metrics
from nemo_like.rewards.calling import Scored
from nemo_like.rollout.answer_columns import row_answer, verl_ground_truth
from nemo_like.rollout.config import RolloutConfig
from nemo_like.rollout.episodes.episode import Episode
from nemo_like.rollout.episodes.episode_set import EpisodeSet
from nemo_like.rollout.groups import Group, GroupScores, Scores, finite_mean
from nemo_like.rollout.records import Record, make_records
from nemo_like.rollout.replies import CompletionDecoder, prefill
from nemo_like.rollout.rewards import FunctionReward, RewardQuery, start_rewards
from nemo_like.sample import Prompt, Trajectory

logger = logging.getLogger(__name__)

_MOST_FAILED_STEPS = 3


@dataclass(frozen=True)
class _OwnedGroup:
    """A group that this rank scores."""

    row: int
    prompt: Prompt
    trajectories: Sequence[Trajectory]
    texts: list[str]
    outcomes: dict[str, Scored | str]  # By reward. Text says why it failed.
    episodes: Sequence[Episode] = ()

    @property
    def prompts(self) -> list[Any]:
        """For each completion, as text or messages. An environment may have added to each."""
        if self.episodes:
            return [episode.prompt.content for episode in self.episodes]
        return [self.prompt.content] * len(self.trajectories)


class Scorer:
    def __init__(
        self,
        config: RolloutConfig,
        tokenizer: PreTrainedTokenizerBase | None,
        columns: Collection[str],
        stop_ids: Collection[int],
        total_steps: int,
        answer_is_named: bool = False,
        environment_scores: bool = False,
    ) -> None:
        """`answer_is_named` says that the user chose the column of the answers.

        `environment_scores` says that the environment has a `get_reward`.
        """
        self._columns = set(columns)
        if "reward_model" in columns:  # verl's rows keep their answer there.
            self._columns.add("answer")
        self._decoder = CompletionDecoder(tokenizer, stop_ids)
        self._total_steps = total_steps
        self._has_environments = bool(config.environment)
        self._answer_is_named = answer_is_named
        self._failed_steps: Counter[str] = Counter()
        self._has_owned_a_group = False
        self.rewards = start_rewards(config, self._columns, environment_scores)
        self.weights = config.weights + [1.0] * environment_scores  # For each of the rewards.

    def score(
        self,
        data: Dataset,
        rows: Sequence[int],
        sampled: Sequence[Sequence[Trajectory]],
        steps_done: int,
        identity: tuple[int, ...] = (),
        episodes: EpisodeSet | None = None,
    ) -> list[Group]:
        """Raises on all ranks alike. `identity` seeds the rewards, with the step and the row."""
        owned = {}
        for index, (row, trajectories) in enumerate(zip(rows, sampled, strict=True)):
            if trajectories[0].owner == own_rank():
                prompt = data.prompt(row)
                texts = self._decoder.texts(prompt, trajectories)
                played = episodes.groups[index] if episodes else ()
                owned[index] = _OwnedGroup(row, prompt, trajectories, texts, {}, played)
        is_scored = self._call_rewards(owned, steps_done, identity, episodes)
        scores = self._share_scores(owned if is_scored else None)

        groups = []
        for index, (row, trajectories) in enumerate(zip(rows, sampled, strict=True)):
            rewards = self._weighted_sum(scores[index])
            records = _records(owned[index], rewards, scores[index]) if index in owned else []
            groups.append(Group(row, trajectories, rewards, scores[index], records))
        for name in self.rewards:
            self._check_scores(name, groups)
        return groups

    def stop_if_failing(self, groups: Sequence[Group]) -> None:
        """Call once a step, with all the groups that it scored."""
        for name in self.rewards:
            failures = _failures(name, groups)
            if len(failures) < len(groups):
                self._failed_steps[name] = 0
                continue
            self._failed_steps[name] += 1
            if (steps := self._failed_steps[name]) >= _MOST_FAILED_STEPS:
                raise RunError(
                    f"Reward {name} failed on every group of {steps} steps in a row: {failures[0]}"
                )

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        metrics: Metrics = {"reward/failures": 0}
        for name in self.rewards:
            metrics[f"rewards/{name}"] = finite_mean(scores_of(name, groups))
            metrics["reward/failures"] += len(_failures(name, groups))
        return metrics

    def _call_rewards(
        self,
        groups: dict[int, _OwnedGroup],
        steps_done: int,
        identity: tuple[int, ...],
        episodes: EpisodeSet | None,
    ) -> bool:
        """Fills in the outcomes. Only some ranks have work here, so it raises nothing.

        False says that the run should stop.
        """
        if not groups:
            if not self._has_owned_a_group:  # Under TP or PP most ranks never score.
                for reward in self.rewards.values():
                    if isinstance(reward, FunctionReward):
                        reward.worker.close()
            return True
        self._has_owned_a_group = True
        state = asdict(TrainerState(global_step=steps_done, max_steps=self._total_steps))
        queries = []
        for index, group in groups.items():
            queries.append(self._query(group, state, (*identity, steps_done)))
            if episodes and self._has_environments:
                queries[-1].arguments["environments"] = episodes.environments(index)
        try:
            for name, reward in self.rewards.items():
                outcomes = reward.score(queries, episodes)
                for group, outcome in zip(groups.values(), outcomes, strict=True):
                    group.outcomes[name] = outcome
        except heartbeat.Interrupted:
            return False
        # A signal to the whole job also ends the processes that rewards start, and spoils scores.
        return not heartbeat.should_interrupt()

    def _query(
        self, group: _OwnedGroup, state: dict[str, Any], identity: tuple[int, ...]
    ) -> RewardQuery:
        prompt = group.prompt
        size = len(group.trajectories)
        row = prompt.columns | {"answer": row_answer(prompt.columns)}
        completions, replies = self._completions(group)
        arguments = {
            **{name: [row.get(name)] * size for name in self._columns},
            "prompts": group.prompts,
            "completions": completions,
            "completion_ids": [trajectory.completion_ids for trajectory in group.trajectories],
            "reply_texts": replies,
            "trainer_state": state,
            "log_extra": None,  # The worker makes these two.
            "log_metric": None,
        }
        ground_truth = verl_ground_truth(row)
        if ground_truth is None or self._answer_is_named:
            ground_truth = row["answer"]
        identity = (*identity, int(group.row))
        return RewardQuery(arguments, group.texts, ground_truth, prefill(prompt), identity)

    def _completions(self, group: _OwnedGroup) -> tuple[list[Any], list[str]]:
        """As TRL gives them, and as the built-in rewards read them.

        Of an episode those read only the last turn, or a tool's reply could earn the reward.
        """
        if group.episodes:
            replies = []
            for episode, trajectory in zip(group.episodes, group.trajectories, strict=True):
                context, turn = episode.last_turn(trajectory)
                replies += self._decoder.replies(context, [turn])
            return [episode.messages for episode in group.episodes], replies
        completions: list[Any] = list(group.texts)
        if not isinstance(group.prompt.content, str):
            completions = [[{"role": "assistant", "content": text}] for text in group.texts]
        return completions, self._decoder.replies(group.prompt, group.trajectories)

    def _share_scores(self, owned: dict[int, _OwnedGroup] | None) -> dict[int, GroupScores]:
        """The scores of every rank's groups. A rank passes None if it was interrupted."""
        own_share = None
        if owned is not None:
            own_share = {index: _group_scores(group) for index, group in owned.items()}
        scores: dict[int, GroupScores] = {}
        for share in from_all_ranks(own_share):
            if share is None:
                raise heartbeat.Interrupted
            scores |= share
        return scores

    def _check_scores(self, name: str, groups: Sequence[Group]) -> None:
        for group in groups:
            if returned := group.scores.refusals.get(name):
                raise self.rewards[name].refusal(returned, len(group.trajectories))
        if failures := _failures(name, groups):
            text = "Warning: reward %s failed on %d of %d groups, which go unscored: %s"
            logger.info(text, name, len(failures), len(groups), failures[0])

    def _weighted_sum(self, scores: GroupScores) -> Scores:
        """A function may pass over a completion, but one that fails leaves no honest sum."""
        table = np.array([scores.by_reward[name] for name in self.rewards])
        rewards = np.nansum(table.T * self.weights, axis=1)
        rewards[np.isnan(table).all(axis=0) | bool(scores.failures)] = np.nan
        for index, episode in enumerate(scores.episodes):
            # A new environment knows of no earlier penalty, so a crash could otherwise pay.
            if episode.has_lost_environment and np.isfinite(rewards[index]):
                rewards[index] = np.nanmin(rewards)
        return rewards


def scores_of(reward: str, groups: Sequence[Group]) -> Scores:
    return np.concatenate([group.scores.by_reward[reward] for group in groups])


def logged_metrics(groups: Sequence[Group]) -> Metrics:
    """The means of what the reward functions logged themselves."""
    values = defaultdict(list)
    for group in groups:
        for name, value in group.scores.logged:
            values[name].append(value)
    return {name: finite_mean(logged) for name, logged in values.items()}


def _group_scores(group: _OwnedGroup) -> GroupScores:
    """The numbers among the outcomes. The text that rewards log stays on this rank."""
    scores = GroupScores(episodes=[episode.counts for episode in group.episodes])
    for reward, outcome in group.outcomes.items():
        scores.by_reward[reward] = np.full(len(group.trajectories), np.nan)
        if isinstance(outcome, str):
            scores.failures[reward] = outcome
        elif outcome.refused:
            scores.refusals[reward] = outcome.refused
        else:
            scores.by_reward[reward][:] = outcome.scores
            scores.logged += outcome.logged + _numeric_details(reward, outcome)
    return scores


def _numeric_details(reward: str, outcome: Scored) -> list[tuple[str, float]]:
    numbers = []
    for key, details in outcome.details.items():
        for detail in details:
            if isinstance(detail, int | float):
                numbers.append((f"rewards/{reward}/{key}", float(detail)))
    return numbers


def _records(group: _OwnedGroup, rewards: Scores, scores: GroupScores) -> list[Record]:
    size = len(group.trajectories)
    columns: dict[str, Sequence[Any]] = {
        "prompt": group.prompts,
        "completion": group.texts,
        "answer": [row_answer(group.prompt.columns)] * size,
        "truncated": [trajectory.truncated for trajectory in group.trajectories],
    }
    if group.episodes:
        columns["transcript"] = [episode.messages for episode in group.episodes]
        columns["turns"] = [episode.counts.turns for episode in group.episodes]
        columns["tool_calls"] = [episode.counts.calls for episode in group.episodes]
        columns["tool_failures"] = [episode.counts.failures for episode in group.episodes]
    named_scores = {"reward": rewards}
    outcomes = {}
    for reward, outcome in group.outcomes.items():
        named_scores[f"rewards/{reward}"] = scores.by_reward[reward]
        if isinstance(outcome, Scored):
            outcomes[reward] = outcome
    return make_records(group.row, columns, named_scores, outcomes)


def _failures(reward: str, groups: Sequence[Group]) -> list[str]:
    return [group.scores.failures[reward] for group in groups if reward in group.scores.failures]
