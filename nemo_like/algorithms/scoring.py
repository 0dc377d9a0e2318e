"""Scoring groups of completions with the weighted sum of the reward functions."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.trainer_callback import TrainerState

from nemo_like.algorithms.rewards import Arguments, Outcome, Reward
from nemo_like.config import GrpoConfig
from nemo_like.errors import RunError
from nemo_like.policy import Completion, Metrics, Policy
from nemo_like.sample import Prompt

logger = logging.getLogger(__name__)

_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MOST_FAILED_BATCHES = 3


@dataclass
class Group:
    """The completions of one prompt, and what scoring found out about them."""

    row: int
    prompt: Prompt
    completions: list[Completion]
    texts: list[str] = field(default_factory=list)
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # NaN is unscored.
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By reward name.
    logged: list[tuple[str, float]] = field(default_factory=list)  # From `log_metric`.
    extras: dict[str, list[Any]] = field(default_factory=dict)  # From `log_extra`.

    def records(self) -> list[dict[str, Any]]:
        """A row for each completion, for people to read."""
        columns = {f"rewards/{k}": v for k, v in self.outcomes.items() if not isinstance(v, str)}
        scores = {"reward": self.rewards, **columns}
        return [
            {
                "row": self.row,
                "prompt": self.prompt.content,
                "completion": text,
                "answer": self.prompt.columns.get("answer"),
                "truncated": self.completions[index].truncated,
                **{k: None if np.isnan(v[index]) else float(v[index]) for k, v in scores.items()},
                **{k: v[index] for k, v in self.extras.items() if index < len(v)},
            }
            for index, text in enumerate(self.texts)
        ]


def mean(values: Sequence[float] | NDArray[np.float64]) -> float:
    """Of the finite values; NaN if there is none."""
    finite = np.asarray(values, dtype=np.float64)[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else np.nan


class Scorer:
    def __init__(
        self,
        config: GrpoConfig,
        tokenizer: PreTrainedTokenizerBase | None,
        columns: Collection[str],
        stop_ids: Collection[int],
        total_steps: int,
    ) -> None:
        self._tokenizer, self._columns, self._stop_ids = tokenizer, columns, stop_ids
        self._total_steps = total_steps
        self._weights = np.array(config.reward_weights or [1.0] * len(config.rewards))
        self._rewards: dict[str, Reward] = {}
        for number, spec in enumerate(config.rewards, 1):
            reward = Reward(spec, config)
            reward.check_needs({*_KEYWORDS, *columns})
            name = f"{reward.name}_{number}" if reward.name in self._rewards else reward.name
            self._rewards[name] = reward
        self._failed_batches: Counter[str] = Counter()

    def score(self, policy: Policy, groups: Sequence[Group], steps_done: int) -> list[Group]:
        shares = policy.map(partial(self._score_share, steps_done=steps_done), groups)
        groups = [group for share in shares for group in share]
        for name in self._rewards:
            failures = [o for group in groups if isinstance(o := group.outcomes[name], str)]
            streak = self._failed_batches[name] + 1 if len(failures) == len(groups) else 0
            self._failed_batches[name] = streak
            if streak == _MOST_FAILED_BATCHES:
                raise RunError(f"Reward {name} failed on {streak} whole batches: {failures[0]}")
            if failures:
                text = "Warning: reward %s failed on %d of %d groups, which go unscored: %s"
                logger.info(text, name, len(failures), len(groups), failures[0])
        return groups

    def metrics(self, groups: Sequence[Group]) -> Metrics:
        values = defaultdict(list)
        failures = 0
        for group in groups:
            for name, value in group.logged:
                values[name].append(value)
            for name, outcome in group.outcomes.items():
                failures += isinstance(outcome, str)
                values[f"rewards/{name}"] += [] if isinstance(outcome, str) else list(outcome)
        return {name: mean(found) for name, found in values.items()} | {"reward/failures": failures}

    def _score_share(self, groups: Sequence[Group], steps_done: int) -> Sequence[Group]:
        state = TrainerState(global_step=steps_done, max_steps=self._total_steps)
        for group in groups:
            group.texts = [self._text(completion) for completion in group.completions]
        for name, reward in self._rewards.items():
            outcomes = reward.score([self._arguments(group, state) for group in groups])
            for group, outcome in zip(groups, outcomes, strict=True):
                group.outcomes[name] = outcome
        for group in groups:
            # A function may pass over a completion, but one that fails leaves no honest sum.
            group.rewards = np.full(len(group.texts), np.nan)
            if not any(isinstance(outcome, str) for outcome in group.outcomes.values()):
                table = np.array(list(group.outcomes.values()))
                scored = np.isfinite(table).any(0)
                group.rewards[scored] = np.nansum(table.T * self._weights, axis=1)[scored]
        return groups

    def _arguments(self, group: Group, state: TrainerState) -> Arguments:
        prompt, size = group.prompt, len(group.completions)
        chat = not isinstance(prompt.content, str)
        return {
            **{name: [prompt.columns.get(name)] * size for name in self._columns},
            "prompts": [prompt.content] * size,
            "completions": [
                [{"role": "assistant", "content": t}] if chat else t for t in group.texts
            ],
            "completion_ids": [list(completion.tokens) for completion in group.completions],
            "trainer_state": state,
            "log_extra": lambda column, values: group.extras.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: group.logged.append((name, float(value))),
        }

    def _text(self, completion: Completion) -> str:
        tokens = completion.tokens
        tokens = tokens[:-1] if tokens[-1] in self._stop_ids else tokens
        return (
            str(self._tokenizer.decode(tokens, skip_special_tokens=True)) if self._tokenizer else ""
        )
