"""Scoring groups of completions with the weighted sum of the reward functions."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.trainer_callback import TrainerState

from nemo_like import heartbeat
from nemo_like.config import GrpoConfig
from nemo_like.errors import RunError
from nemo_like.interfaces import Completion, Metrics, Policy
from nemo_like.rewards.calling import Scored
from nemo_like.rollout.answer_columns import row_answer, verl_ground_truth
from nemo_like.rollout.replies import Decoder, prefill
from nemo_like.rollout.rewards import Question, start_rewards
from nemo_like.sample import Prompt

logger = logging.getLogger(__name__)

_MOST_FAILED_STEPS = 3
# Beside those of a record itself, which validation and wandb's table add.
_ADDED_COLUMNS = ("step", "decoding")
# Beside those of a step itself, which the training loop and wandb add.
_ADDED_METRICS = (
    "step",
    "rollouts",
    "train/lr",
    "train/mfu",
    "train/tokens_per_s",
    "train/flops_per_s",
    "time/step_s",
    "time/save_wait_s",
    "memory/peak_gb",
)


@dataclass
class Group:
    """The completions of one prompt, and what scoring found out about them."""

    row: int
    prompt: Prompt
    completions: list[Completion]
    texts: list[str] = field(default_factory=list)
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # NaN is unscored.
    outcomes: dict[str, Scored | str] = field(default_factory=dict)  # By reward. Text is a failure.

    def scores(self, reward: str) -> NDArray[np.float64]:
        """NaN where the reward gave none, or failed."""
        outcome = self.outcomes[reward]
        if isinstance(outcome, str):
            return np.full(len(self.completions), np.nan)
        return np.array(outcome.scores)

    @property
    def scored(self) -> dict[str, Scored]:
        """The outcomes of the rewards that did not fail."""
        return {name: one for name, one in self.outcomes.items() if isinstance(one, Scored)}

    def records(self) -> list[dict[str, Any]]:
        """A row for each completion, for people to read."""
        size = len(self.texts)
        columns: dict[str, list[Any]] = {
            "row": [self.row] * size,
            "prompt": [self.prompt.content] * size,
            "completion": self.texts,
            "answer": [row_answer(self.prompt.columns)] * size,
            "truncated": [completion.truncated for completion in self.completions],
            "reward": _or_none(self.rewards),
        }
        for name in self.outcomes:
            columns[f"rewards/{name}"] = _or_none(self.scores(name))
        for name, outcome in self.scored.items():
            for key, values in outcome.details.items():
                columns[f"rewards/{name}/{key}"] = values
        ours = {*columns, *_ADDED_COLUMNS}
        for reward, outcome in self.scored.items():
            for name, values in outcome.extras.items():
                column = f"logged/{name}" if name in ours else name
                # Two rewards may log columns of one name.
                columns[f"logged/{reward}/{name}" if column in columns else column] = values
        return [
            {name: values[index] for name, values in columns.items() if index < len(values)}
            for index in range(size)
        ]


def _or_none(scores: NDArray[np.float64]) -> list[float | None]:
    return [None if np.isnan(score) else float(score) for score in scores]


def mean(values: Sequence[float] | NDArray[np.float64]) -> float:
    """Of the finite values; NaN if there is none."""
    finite = np.asarray(values, dtype=np.float64)[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else np.nan


def logged_metrics(groups: Sequence[Group], ours: Collection[str]) -> Metrics:
    """The means of what the rewards logged. A name that is one of ours gets `logged/` before it."""
    values = defaultdict(list)
    for group in groups:
        for reward, outcome in group.scored.items():
            for name, value in outcome.logged:
                taken = name in ours or name in _ADDED_METRICS or name.startswith(("val/", "_"))
                values[f"logged/{name}" if taken else name].append(value)
            for key, details in outcome.details.items():
                if numbers := [one for one in details if isinstance(one, int | float)]:
                    values[f"rewards/{reward}/{key}"] += numbers
    return {name: mean(found) for name, found in values.items()}


class Scorer:
    def __init__(
        self,
        config: GrpoConfig,
        tokenizer: PreTrainedTokenizerBase | None,
        columns: Collection[str],
        stop_ids: Collection[int],
        total_steps: int,
        answer_is_named: bool = False,
    ) -> None:
        """`answer_is_named` says that the user chose the column of the answers."""
        self._columns = {*columns, "answer"} if "reward_model" in columns else set(columns)
        self._decoder, self._total_steps = Decoder(tokenizer, stop_ids), total_steps
        self._weights, self._answer_is_named = np.array(config.weights), answer_is_named
        self.rewards = start_rewards(config, self._columns)
        self._failed_steps: Counter[str] = Counter()
        self._has_had_a_share = False

    def score(
        self,
        policy: Policy,
        groups: Sequence[Group],
        steps_done: int,
        identity: tuple[int, ...] = (),
    ) -> list[Group]:
        """Raises on all ranks alike. `identity` seeds the rewards, with the step and the row."""
        shares = policy.map(partial(self._score_share, steps_done, identity), groups)
        if not self._has_had_a_share:  # Under TP, PP or CP most ranks never score.
            for reward in self.rewards.values():
                reward.worker.close()
        groups = []
        for share in shares:
            if share is None:
                raise heartbeat.Interrupted
            groups += share
        for name in self.rewards:
            self._check_outcomes(name, groups)
        for group in groups:
            group.rewards = self._weighted_sum(group)
        return groups

    def stop_if_failing(self, groups: Sequence[Group]) -> None:
        """Call once a step, with all the groups that it scored."""
        for name in self.rewards:
            failures = _failures(name, groups)
            streak = self._failed_steps[name] + 1 if len(failures) == len(groups) else 0
            self._failed_steps[name] = streak
            if streak >= _MOST_FAILED_STEPS:
                raise RunError(
                    f"Reward {name} failed on every group of {streak} steps in a row: {failures[0]}"
                )

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        metrics: Metrics = {"reward/failures": 0}
        for name in self.rewards:
            metrics[f"rewards/{name}"] = mean(np.concatenate([x.scores(name) for x in groups]))
            metrics["reward/failures"] += len(_failures(name, groups))
        return metrics

    def _score_share(
        self, steps_done: int, identity: tuple[int, ...], groups: Sequence[Group]
    ) -> Sequence[Group] | None:
        """On one rank, so it raises nothing. None says that the run should stop."""
        self._has_had_a_share = True
        state = asdict(TrainerState(global_step=steps_done, max_steps=self._total_steps))
        for group in groups:
            group.texts = self._decoder.texts(group.prompt, group.completions)
        questions = [self._question(group, state, (*identity, steps_done)) for group in groups]
        try:
            for name, reward in self.rewards.items():
                for group, outcome in zip(groups, reward.score(questions), strict=True):
                    group.outcomes[name] = outcome
        except heartbeat.Interrupted:
            return None
        # A signal to the whole job also ends the processes that rewards start, and spoils scores.
        return None if heartbeat.should_interrupt() else groups

    def _question(self, group: Group, state: dict[str, Any], identity: tuple[int, ...]) -> Question:
        prompt, size = group.prompt, len(group.completions)
        row = prompt.columns | {"answer": row_answer(prompt.columns)}
        completions: list[Any] = list(group.texts)
        if not isinstance(prompt.content, str):
            completions = [[{"role": "assistant", "content": text}] for text in group.texts]
        arguments = {
            **{name: [row.get(name)] * size for name in self._columns},
            "prompts": [prompt.content] * size,
            "completions": completions,
            "completion_ids": [list(completion.tokens) for completion in group.completions],
            "reply_texts": self._decoder.replies(prompt, group.completions),
            "trainer_state": state,
            "log_extra": None,  # The worker makes these two.
            "log_metric": None,
        }
        ground_truth = verl_ground_truth(row)
        if ground_truth is None or self._answer_is_named:
            ground_truth = row["answer"]
        return Question(arguments, ground_truth, prefill(prompt), (*identity, int(group.row)))

    def _check_outcomes(self, name: str, groups: Sequence[Group]) -> None:
        for group in groups:
            outcome = group.outcomes[name]
            if isinstance(outcome, Scored) and outcome.refused:
                raise self.rewards[name].refusal(outcome.refused, len(group.completions))
        if failures := _failures(name, groups):
            text = "Warning: reward %s failed on %d of %d groups, which go unscored: %s"
            logger.info(text, name, len(failures), len(groups), failures[0])

    def _weighted_sum(self, group: Group) -> NDArray[np.float64]:
        """A function may pass over a completion, but one that fails leaves no honest sum."""
        rewards = np.full(len(group.completions), np.nan)
        if len(group.scored) == len(self.rewards):
            table = np.array([group.scores(name) for name in self.rewards])
            scored = np.isfinite(table).any(0)
            rewards[scored] = np.nansum(table.T * self._weights, axis=1)[scored]
        return rewards


def _failures(reward: str, groups: Sequence[Group]) -> list[str]:
    outcomes = [group.outcomes[reward] for group in groups]
    return [outcome for outcome in outcomes if isinstance(outcome, str)]
