"""GRPO's steps and validation, on real data and rewards and a policy that says what it is told."""

import math

import pytest
import torch

from nemo_like.errors import RunError, UserError
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import make_algorithm
from tests import rewards
from tests.harness import compose, write_jsonl
from tests.test_rewards import completion, spec

SUMS = [{"question": "1+0?", "answer": "1"}] * 4
VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "1+1?"}],
    "reward_model": {"style": "rule", "ground_truth": "2"},
    "extra_info": {"index": 0},
}


class Scripted:
    def __init__(self, *replies, norms=(1.0,)):
        self.replies, self.norms, self.updates = replies, norms, 0

    def generate(self, requests, count, sampling):
        self.sampling = sampling
        made = [completion(reply) for reply in self.replies] * len(requests) * count
        return [made[index * count :][:count] for index in range(len(requests))]

    def map(self, function, items):
        return [function(items)]

    def logprobs(self, *_, **__):
        return torch.zeros(1)

    def train_step(self, *_, **__):
        norm = self.norms[self.updates % len(self.norms)]
        self.updates += 1
        return {"train/loss": norm, "train/grad_norm": norm}


@pytest.fixture
def grpo(tmp_path):
    def grpo(functions, *overrides, rows=SUMS):
        """The algorithm and its validation data."""
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = ["model=tiny", "device=cpu", "algorithm=grpo", "algorithm.group_size=2"]
        settings += [f"data.train={path}", f"data.validation={path}"]
        settings += [f"algorithm.rewards=[{','.join(map(spec, functions))}]"]
        job = prepare_job(compose(*settings, *overrides))
        return make_algorithm(job, 10), job.corpus.validation

    return grpo


def test_accuracy_follows_the_first_reward_alone(grpo):
    functions = ["exact_match", rewards.always_one, rewards.brevity]
    algorithm, data = grpo(functions, "algorithm.reward_weights=[0.5,2,1]", "algorithm.pass_at=2")
    found = algorithm.validate(Scripted("1", "x", "x", "x"), data, 0)
    assert (found["val/accuracy"], found["val/pass@1"], found["val/pass@2"]) == (0.25, 0.25, 0.5)
    by_name = [found[f"val/rewards/{x}"] for x in ("exact_match", "always_one", "brevity")]
    assert by_name == pytest.approx([0.25, 1, -0.1])
    assert found["val/reward"] == pytest.approx(0.125 + 2 - 0.1)


@pytest.mark.parametrize("reward", [rewards.raises_on_garbage, rewards.passes_over_garbage])
def test_a_model_never_looks_better_for_being_unscorable(grpo, reward):
    algorithm, data = grpo([reward], "algorithm.pass_at=1")
    wrong = algorithm.validate(Scripted("1", "-1", "-1", "-1"), data, 0)
    garbage = algorithm.validate(Scripted("1", "x", "x", "x"), data, 0)
    assert garbage["val/accuracy"] == garbage["val/pass@1"] == 0.25
    assert garbage == wrong | {"val/unscored": 0.75}


def test_rows_without_an_answer_are_left_out_of_validation(grpo):
    algorithm, data = grpo(["exact_match"], rows=[SUMS[0], {"question": "?", "answer": math.nan}])
    found = algorithm.validate(Scripted("1"), data, 0)
    assert (found["val/reward"], found["val/accuracy"], found["val/unscored"]) == (1, 1, 0.5)


def test_the_default_reward_reads_the_rows_of_gsm8k(grpo):
    algorithm, _ = grpo(["exact_match"], rows=[{"question": "?", "answer": "1+1=2\n#### 2"}])
    assert algorithm.step(Scripted("2", "1"), [0], 1, 0.0)["reward/mean"] == 0.5


def test_the_rows_and_functions_of_verl_run_unchanged(grpo):
    functions = [rewards.compute_score, rewards.score_with_details, rewards.score_a_batch]
    algorithm, _ = grpo([*functions, "exact_match"], rows=[VERL_ROW])
    metrics = algorithm.step(Scripted("2", "It is 2"), [0], 1, 0.0)
    names = [*(function.__name__ for function in functions), "exact_match"]
    scores = [[row[f"rewards/{name}"] for row in algorithm.records] for name in names]
    assert scores == [[1, 1], [1, -1], [1, 0], [1, 0]]
    assert metrics["rewards/score_with_details/acc"] == 0.5
    assert algorithm.records[1]["rewards/score_with_details/pred"] == "It is 2"


@pytest.mark.parametrize(
    ("reward", "row", "column", "complaint"),
    [
        ("exact_match", VERL_ROW, "reward_model", "Use data.columns.answer=reward_model.ground_t"),
        ("exact_match", {"question": "?", "answer": {"text": ["a"]}}, None, "=answer.text"),
        ("exact_match", {"question": "?", "answer": [[1], [2]]}, None, "Make it text"),
        ("exact_match", {"question": "?", "answer": None}, None, "no row has an answer"),
        ("last_word", {"question": "?", "answer": "New York"}, None, "compares one word"),
    ],
)
def test_answers_that_can_never_match_are_refused(grpo, reward, row, column, complaint):
    with pytest.raises(UserError, match=complaint):
        grpo([reward], f"data.columns.answer={column or 'null'}", rows=[row])


def test_what_a_reward_logs_overwrites_nothing(grpo):
    algorithm, _ = grpo([rewards.logs_our_names])
    metrics = algorithm.step(Scripted("a", "b"), [0], 1, 0.0)
    assert not {"step", "train/lr", "val/reward"} & metrics.keys()
    assert (metrics["reward/failures"], metrics["reward/own"]) == (0, 0.5)
    assert metrics["logged/step"] == metrics["logged/reward/failures"] == 0.5
    record = algorithm.records[1]
    assert (record["reward"], record["completion"]) == (2, "b") and "step" not in record
    assert record["own"] == record["logged/reward"] == record["logged/step"] == "unparsable"


def test_dapo_survives_a_step_in_which_a_reward_is_down(grpo):
    algorithm, _ = grpo([rewards.down_in_the_first_step], "algorithm=dapo")
    steps = [algorithm.step(Scripted("a", "b"), [0, 1], step, 0.0) for step in (1, 2)]
    assert [row["reward/unscored"] for row in steps] == [1, 0]


def test_three_failed_steps_stop_a_run_before_its_update_and_validation_is_no_step(grpo):
    (algorithm, data), policy = grpo([rewards.broken]), Scripted("a")
    for step in (1, 2):
        algorithm.step(policy, [0], step, 0.0)
        assert math.isnan(algorithm.validate(policy, data, step)["val/reward"])
    with pytest.raises(RunError, match=r"Reward broken failed .* ZeroDivisionError"):
        algorithm.step(policy, [0], 3, 0.0)
    assert policy.updates == 2


@pytest.mark.parametrize(
    ("preset", "prompts", "updates"),
    [("gspo", 32, 4), ("gspo", 3, 3), ("dapo", 32, 16), ("dapo", 2, 2), ("dapo", 1, 1)],
)
def test_a_preset_makes_several_updates_and_at_most_one_a_prompt(preset, prompts, updates):
    config = compose(f"algorithm={preset}", f"trainer.batch_size={prompts}")
    assert config.algorithm.minibatches == updates


def test_updates_that_are_not_finite_are_counted(grpo):
    algorithm, _ = grpo(["exact_match"], "algorithm.minibatches=4")
    metrics = algorithm.step(Scripted("1", "0", norms=[1, math.inf, 3, math.nan]), range(4), 1, 0.0)
    assert (metrics["train/grad_norm"], metrics["train/loss"]) == (2, 2)
    assert metrics["train/skipped_updates"] == 2
    metrics = algorithm.step(Scripted("1", "0", norms=[math.inf]), range(4), 2, 0.0)
    assert metrics["train/skipped_updates"] == 4 and math.isnan(metrics["train/grad_norm"])


def test_the_cache_budget_is_in_units_of_2_to_the_30(grpo):
    (algorithm, data), policy = grpo(["exact_match"], "algorithm.kv_cache_gb=1"), Scripted("1")
    algorithm.validate(policy, data, 0)
    assert policy.sampling.kv_cache_bytes == 2**30
