"""Users' reward functions, and what happens when they misbehave."""

import dataclasses
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import TrainerState

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.errors import UserError
from nemo_like.models.tiny import byte_tokenizer
from nemo_like.rollout.scoring import Scorer
from nemo_like.sample import Prompt
from tests import rewards
from tests.harness import trajectory

TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
END = TOKENIZER.eos_token_id


def spec(reward):
    return f"tests.rewards:{reward.__name__}" if callable(reward) else reward


def make_scorer(functions, **settings):
    config = GrpoConfig(rewards=list(map(spec, functions)), **settings)
    return Scorer(config, TOKENIZER, ["answer", "solution"], [END], 10)


def completion(prompt_ids, text):
    return trajectory(prompt_ids, [*TOKENIZER.encode(text), END])


def score(scorer, *texts_by_group, answer=4, opening="", is_prefill=False, step=3):
    """`opening` is what the prompt ends with."""
    messages = [{"role": "user", "content": "?"}]
    if is_prefill:
        messages.append({"role": "assistant", "content": opening})
    ids = np.int32(TOKENIZER.encode(f"?<|im_end|><|im_start|>assistant\n{opening}"))
    prompt = Prompt(ids, messages, {"answer": answer, "solution": "$4$"})
    sampled = [[completion(ids, text) for text in texts] for texts in texts_by_group]
    data = SimpleNamespace(prompt=lambda row: prompt)
    return scorer.score(data, range(len(sampled)), sampled, step)


def rewards_of(groups):
    return [[row["reward"] for row in group.records] for group in groups]


def test_weighted_sums_are_logged_by_name():
    functions = ["exact_match", "format", rewards.partial_scores]
    scorer = make_scorer(functions, reward_weights=[1, 0.5, 2], format_regex=r"\d")
    groups = score(scorer, ["4", "5", "x"])
    assert rewards_of(groups) == [[21.5, 0.5, 0]]
    assert [row["note"] for row in groups[0].records] == ["a", "b", "c"]
    expected = {"rewards/exact_match": 1 / 3, "rewards/format": 2 / 3, "rewards/partial_scores": 10}
    assert scorer.metrics(groups) == pytest.approx({**expected, "reward/failures": 0})
    alone = make_scorer([rewards.partial_scores])
    assert rewards_of(score(alone, ["4", "5", "x"])) == [[10, None, None]]


def test_the_trainer_state_is_that_of_trl():
    [group] = score(make_scorer([rewards.reads_the_state]), ["a"])
    expected = dataclasses.asdict(TrainerState(global_step=3, max_steps=10))
    assert group.records[0]["state"] == expected


@pytest.mark.parametrize("reward", [rewards.troubled, rewards.troubled_async])
def test_a_call_that_raises_or_hangs_fails_alone(reward, monkeypatch):
    shown = []
    monkeypatch.setattr("nemo_like.rollout.scoring.logger.info", lambda *a: shown.append(a))
    scorer = make_scorer([reward, "exact_match"], reward_timeout_s=0.5)
    groups = score(scorer, ["raise", "4"], ["hang", "4"], ["ok", "4"])
    assert rewards_of(groups) == [[None, None], [None, None], [1, 1]]
    assert scorer.metrics(groups)["reward/failures"] == 2
    assert "KeyError('planted') at" in shown[0][-1]
    assert "reward_timeout_s" in groups[1].scores.failures[reward.__name__]


@pytest.mark.parametrize("reward", [rewards.troubled, rewards.troubled_async])
def test_a_call_that_exits_fails_alone(reward):
    groups = score(make_scorer([reward]), *([x, ""] for x in ("exit", "exit hard", "ok", "crash")))
    assert rewards_of(groups) == [[None, None], [None, None], [1, 0], [None, None]]
    reasons = [groups[index].scores.failures[reward.__name__] for index in (0, 1, 3)]
    assert "sys.exit(0)" in reasons[0] and "status 0" in reasons[1] and "signal 9" in reasons[2]


def test_the_time_limit_holds_in_compiled_code_and_from_another_thread():
    scorer = make_scorer([rewards.troubled], reward_timeout_s=0.5)
    with ThreadPoolExecutor(1) as threads:
        groups = threads.submit(score, scorer, ["compiled", ""], ["ok", ""]).result()
    assert rewards_of(groups) == [[None, None], [1, 0]]
    assert "reward_timeout_s" in groups[0].scores.failures["troubled"]


def test_math_can_be_called_from_a_thread():
    scorer = make_scorer([rewards.math_in_a_thread])
    assert rewards_of(score(scorer, ["\\boxed{8/2}", "5"])) == [[1, 0]]


@pytest.mark.parametrize("reward", [rewards.pool, rewards.time_limited_check])
def test_a_reward_can_end_its_own_processes(reward):
    """A rank handles SIGTERM, and may have it blocked."""
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        groups = score(make_scorer([reward], reward_timeout_s=10), ["a", "b"])
    finally:
        signal.signal(signal.SIGTERM, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    assert rewards_of(groups) == [rewards.dense([x.completion_ids for x in groups[0].trajectories])]


def test_async_calls_run_at_the_same_time():
    scorer = make_scorer([rewards.needs_company], reward_timeout_s=5)
    assert rewards_of(score(scorer, ["a"], ["b"])) == [[1], [1]]


def test_the_functions_of_a_module_keep_and_share_its_state():
    scorer = make_scorer([rewards.counts_calls, rewards.reads_the_count], reward_weights=[1, 10])
    assert [rewards_of(score(scorer, ["a"])) for _ in range(2)] == [[[11]], [[22]]]


@pytest.mark.parametrize("reward", [rewards.noise, rewards.numpy_noise])
def test_a_new_worker_draws_the_same_random_numbers(reward):
    scorer = make_scorer([reward])
    first, second = (rewards_of(score(scorer, ["a"], ["a"], step=step)) for step in (1, 2))
    assert len({*np.ravel([first, second])}) == 4
    assert rewards_of(score(make_scorer([reward]), ["a"], ["a"], step=2)) == second


def test_importing_does_not_count_against_a_call(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1)\ndef one(**_): return [1]")
    scorer = make_scorer([f"{tmp_path}/slow.py:one"], reward_timeout_s=0.7)
    assert rewards_of(score(scorer, ["a"])) == [[1]]


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args()", r"sys.exit\(2\) at .*y.py:1"),
        ("import sys; sys.exit(0)", r"sys.exit\(0\).*__main__"),
        ("import os; os._exit(0)", "exited with status 0"),
    ],
)
def test_a_file_that_exits_on_import_is_named(tmp_path, monkeypatch, code, complaint):
    monkeypatch.setattr("sys.argv", ["train.py", "algorithm=grpo"])
    (tmp_path / "hasty.py").write_text(code)
    with pytest.raises(UserError, match=f"cannot import .*hasty.py for judge: .*{complaint}"):
        make_scorer([f"{tmp_path}/hasty.py:judge"])


@pytest.mark.parametrize(
    "returned", ["{0: 0.5, 1: 0.5}", "'10'", "b'10'", "{0, 1}", "['1', '0']", "None", "1.0"]
)
def test_what_is_no_list_of_scores_is_refused(returned):
    with pytest.raises(UserError, match=r"returns_what_it_reads returned .* for 2 completions"):
        score(make_scorer([rewards.returns_what_it_reads]), [returned, ""])


def test_a_missing_column_is_named_up_front():
    with pytest.raises(UserError, match="needs `difficulty`"):
        make_scorer([rewards.needs_a_column])


@pytest.mark.parametrize(
    ("opening", "is_prefill", "written"),
    [
        ("", False, "<think>\n5?</think>4"),
        ("<think>\n", False, "5?</think>4"),
        ("<think>\n5", True, "?</think>4"),
    ],
)
def test_rewards_see_the_reply_as_the_model_and_its_template_wrote_it(opening, is_prefill, written):
    functions = ["format", "exact_match", rewards.shows_the_texts]
    scorer = make_scorer(functions, format_regex=r"<think>.*</think>\d")
    unfinished = "4" if opening else "<think>4"
    [group] = score(scorer, [written, unfinished], opening=opening, is_prefill=is_prefill)
    assert rewards_of([group]) == [[2, 0]]
    record = group.records[0]
    assert record["whole"] == "<think>\n5?</think>4"
    assert record["given"] == (written if is_prefill else record["whole"])


def test_after_a_prefill_the_answer_is_what_the_model_adds():
    scorer = make_scorer(["exact_match"])
    assert rewards_of(score(scorer, [" 4", " 5"], opening="It is", is_prefill=True)) == [[1, 0]]


def test_a_digest_follows_a_reward_and_its_helpers_without_running_them(tmp_path, monkeypatch):
    from nemo_like.rewards.digests import code_digests

    monkeypatch.chdir(tmp_path)
    (tmp_path / "judges").mkdir()
    (tmp_path / "judges/__init__.py").write_text("raise SystemExit")
    (tmp_path / "judges/strict.py").write_text("from .rules import LIMIT")
    (tmp_path / "judges/rules.py").write_text("LIMIT = 1")
    specs = ["judges/strict.py:judge", "judges.strict:judge"]
    before = code_digests(["math", *specs])
    (tmp_path / "judges/unused.py").write_text("")
    assert list(before) == specs and code_digests(specs) == before
    (tmp_path / "judges/rules.py").write_text("LIMIT = 2")
    assert all(digest != before[name] for name, digest in code_digests(specs).items())
