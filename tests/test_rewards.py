"""Reward functions, and what happens when they misbehave."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_like.algorithms.scoring import Group, Scorer
from nemo_like.config import GrpoConfig
from nemo_like.errors import RunError, UserError
from nemo_like.models.tiny import byte_tokenizer
from nemo_like.policy import Completion
from nemo_like.rewards import built_in as built_in_rewards
from nemo_like.sample import Prompt

ONE_RANK = SimpleNamespace(map=lambda function, items: [function(items)])
TOKENIZER = byte_tokenizer()


def score(rewards, *texts_by_group, scorer=None, **settings):
    specs = [f"{__name__}:{one.__name__}" if callable(one) else one for one in rewards]
    config = GrpoConfig(rewards=specs, **settings)
    scorer = scorer or Scorer(config, TOKENIZER, ["answer", "solution"], [257], 10)
    prompt = Prompt(
        np.int32([1]), [{"role": "user", "content": "?"}], {"answer": 4, "solution": "$4$"}
    )
    groups = [
        Group(row, prompt, [Completion([*TOKENIZER.encode(t), 257], [], 0, False) for t in texts])
        for row, texts in enumerate(texts_by_group)
    ]
    return scorer, scorer.score(ONE_RANK, groups, 3)


def rewards_of(groups):
    return [[row["reward"] for row in group.records()] for group in groups]


@pytest.mark.parametrize(
    ("name", "text", "answer", "expected"),
    [
        ("exact_match", " 75\n", 75, 1),
        ("exact_match", "75.", "75", 0),
        ("exact_match", "75", None, None),
        ("last_word", "It is 75.", "75", 1),
        ("last_word", "75 is it", "75", 0),
        ("last_word", "", "75", 0),
        ("math", "3 * 400 = 1200, or 100 dozen\n#### 1,200", "Add 2 and 3.\n#### 1200", 1),
        ("math", "So she has 72 clips.", "48 + 24 = <<48+24=72>>72\n#### 72", 1),
        ("math", "It was 72, less one.\n#### 71", "#### 72", 0),
        ("math", "#### Step 1\nHalve 9 to get $\\boxed{4.5}$, not 3", "\\frac{9}{2}", 1),
        ("math", "\\boxed{x + 1}", "Hence \\boxed{1 + x}.", 1),
        ("math", "no idea", "7", 0),
        ("math", "7", "", None),
    ],
)
def test_built_in_rewards(name, text, answer, expected):
    assert getattr(built_in_rewards, name)([text], [answer]) == [expected]


def test_a_completion_is_never_executed(tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    texts = [code, f"\\boxed{{{code}}}", f"#### {code}", f"$\\text{{{code}}}$"]
    assert built_in_rewards.math(texts, ["123456789"] * 4) == [0] * 4
    assert not (tmp_path / "ran").exists()


def partial_scores(completions, trainer_state, log_metric, log_extra):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("note", ["a", "b", "c"])
    return [10, None, float("inf")]


def test_weighted_sums_are_logged_by_name():
    rewards = ["exact_match", "format", partial_scores]
    scorer, groups = score(rewards, ["4", "5", "x"], reward_weights=[1, 0.5, 2], format_regex=r"\d")
    assert rewards_of(groups) == [[21.5, 0.5, 0]]
    assert [row["note"] for row in groups[0].records()] == ["a", "b", "c"]
    expected = {"rewards/exact_match": 1 / 3, "rewards/format": 2 / 3, "rewards/partial_scores": 10}
    assert scorer.metrics(groups) == pytest.approx(
        {**expected, "progress": 0.3, "reward/failures": 0}
    )
    assert rewards_of(score([partial_scores], ["4", "5", "x"])[1]) == [[10, None, None]]


def test_trls_own_rewards_run_unchanged():
    rewards = ["trl.rewards:think_format_reward", "trl.rewards:accuracy_reward"]
    _, groups = score(rewards, ["<think>2+2</think> \\boxed{4}", "\\boxed{4}", "\\boxed{5}"])
    assert rewards_of(groups) == [[2, 1, 0]]


def troubled(completions, **_):
    text = completions[0][0]["content"]
    if text == "raise":
        raise KeyError("planted")
    while text == "hang":
        try:
            time.sleep(100)
        except Exception:
            continue
    return [1, 0]


async def troubled_async(completions, **_):
    if completions[0][0]["content"] == "hang":
        await asyncio.sleep(100)
    return troubled(completions)


@pytest.mark.parametrize("reward", [troubled, troubled_async])
def test_a_reward_that_raises_or_hangs_is_counted_and_shown(reward, monkeypatch):
    shown = []
    monkeypatch.setattr("nemo_like.algorithms.scoring.logger.info", lambda *a: shown.append(a))
    texts = ["raise", "4"], ["ok", "4"], ["hang", "4"]
    scorer, groups = score([reward, "exact_match"], *texts, reward_timeout_s=0.5)
    assert rewards_of(groups) == [[None, None], [1, 1], [None, None]]
    assert scorer.metrics(groups)["reward/failures"] == 2
    assert "KeyError('planted') at" in shown[0][-1]
    assert "reward_timeout_s" in groups[2].outcomes[reward.__name__]
    score([], texts[0], scorer=scorer)
    score([], texts[0], scorer=scorer)
    with pytest.raises(RunError, match="planted"):
        score([], texts[0], scorer=scorer)


MEETING = asyncio.Barrier(2)


async def needs_company(completions):
    await MEETING.wait()
    return [1]


def test_async_calls_run_at_the_same_time():
    assert rewards_of(score([needs_company], ["a"], ["b"], reward_timeout_s=5)[1]) == [[1], [1]]


def needs_a_column(completions, difficulty):
    return difficulty


def test_a_missing_column_is_named_up_front():
    with pytest.raises(UserError, match="needs `difficulty`"):
        score([needs_a_column])
