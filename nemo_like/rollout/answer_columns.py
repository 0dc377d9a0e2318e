"""Where a row keeps its answer, and whether a built-in reward could ever match it.

A run whose answers cannot be matched would train for hours on rewards of 0, so it is refused first.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from nemo_like.data.store.dataset import Dataset
from nemo_like.errors import UserError
from nemo_like.rewards.answers import accepted_answers


def verl_ground_truth(columns: Mapping[str, Any]) -> Any:
    reward_model = columns.get("reward_model")
    return reward_model.get("ground_truth") if isinstance(reward_model, dict) else None


def row_answer(columns: Mapping[str, Any]) -> Any:
    answer = columns.get("answer")
    return verl_ground_truth(columns) if answer is None else answer


def check_answers(key: str, data: Dataset, reward: str, *, may_lack: bool) -> None:
    """Refuse data in which `reward` can match no row. Single rows may be meant for another."""
    example = None
    for row in range(len(data)):
        columns = data.prompt(row).columns
        answer = row_answer(columns)
        if _can_match(answer, reward):
            return
        if example is None and answer is not None:
            example = columns
    if example is None:
        if may_lack:
            return
        raise UserError(
            f"{key}: no row has an answer, which the reward {reward} needs. "
            "Name the column of the answers with data.columns.answer."
        )
    answer = row_answer(example)
    if accepted_answers(answer):
        cure = "It compares one word. Use algorithm.rewards=[exact_match] or [math]."
    elif nested := _nested_columns(example, reward):
        cure = "Use " + " or ".join(f"data.columns.answer={name}" for name in nested) + "."
    else:
        cure = "Make it text, a number or a list of them, or write a reward of your own."
    raise UserError(
        f"{key}: the reward {reward} can match no row's answer, such as {reprlib.repr(answer)}. "
        + cure
    )


def _can_match(answer: Any, reward: str) -> bool:
    accepted = accepted_answers(answer)
    if reward == "last_word":
        return any(len(text.split()) == 1 for text in accepted)
    return bool(accepted)


def _nested_columns(columns: Mapping[str, Any], reward: str) -> list[str]:
    """The dotted names of the parts of the row's answer that would work."""
    answer = row_answer(columns)
    if answer is verl_ground_truth(columns):
        column = "reward_model.ground_truth"
    else:  # A column that the user named is in the row under both names.
        column = "answer"
        for name, value in _by_dotted_name(columns):
            if value == answer and name != "answer":
                column = name
                break
    if not isinstance(answer, dict):
        return []
    names = []
    for name, value in _by_dotted_name(answer, f"{column}."):
        if _can_match(value, reward):
            names.append(name)
    return [name for name in names if name.endswith(".ground_truth")] or names[:3]


def _by_dotted_name(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _by_dotted_name(value, f"{prefix}{name}.")
