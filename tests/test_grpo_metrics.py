"""GRPO's steps and validation, on real data and rewards and a sampler that says what it is told."""

import math
from functools import partial
from itertools import cycle
from unittest.mock import Mock

import pytest
import torch

from nemo_like.engine.trainer import StepTotals
from nemo_like.errors import RunError, UserError
from nemo_like.interfaces import Models, Objective
from nemo_like.runtime.run_state import RunState
from nemo_like.training.collector import Collector
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import make_algorithm, make_models
from nemo_like.training.step import StepRunner
from tests import rewards
from tests.harness import compose, on_ranks, write_jsonl
from tests.test_packing_and_loss import all_trained
from tests.test_rewards import completion, spec

SUMS = [{"question": "1+0?", "answer": "1"}] * 4
VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "1+1?"}],
    "reward_model": {"style": "rule", "ground_truth": "2"},
    "extra_info": {"index": 0},
}


class Scripted:
    def __init__(self, *replies):
        self.replies = replies

    def sample(self, requests, count, sampling, episodes):
        replies = cycle(self.replies)
        groups = []
        for request in requests:
            groups.append([completion(request.prompt, next(replies)) for _ in range(count)])
        return groups

    def update_weights(self, version):
        pass


class ScriptedRun:
    """A job's real steps and validation, with updates that are only counted."""

    def __init__(self, job):
        self.job = job
        self.algorithm = make_algorithm(job, 10)
        self.algorithm.update = Mock(return_value=None)
        self.state = RunState("", "", "", {})
        self.steps = StepRunner(job, self.state, 10, 10, torch.device("cpu"))

    def step(self, *replies):
        """Its metrics and its records."""
        trainer = Mock(optimizer=Mock(updates=0, snapshot_wait_s=0.0))
        trainer.end_step.return_value = StepTotals(updates=1)
        models = Models(None, Scripted(*replies))
        return self.steps.run(Collector(self.algorithm, models, self.state, 0), trainer)

    def validate(self, *replies, step=0):
        models = Models(None, Scripted(*replies))
        return self.algorithm.validate(self.job.corpus.validation, step, models).metrics


@pytest.fixture
def grpo(tmp_path):
    def grpo(functions, *overrides, rows=SUMS):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = ["model=tiny", "device=cpu", "algorithm=grpo", "algorithm.group_size=2"]
        settings += [f"data.train={path}", f"data.validation={path}", "trainer.batch_size=1"]
        settings += [f"algorithm.rewards=[{','.join(map(spec, functions))}]"]
        return ScriptedRun(prepare_job(compose(*settings, *overrides)))

    return grpo


def test_accuracy_follows_the_first_reward_alone(grpo):
    functions = ["exact_match", rewards.always_one, rewards.brevity]
    run = grpo(functions, "algorithm.reward_weights=[0.5,2,1]", "algorithm.pass_at=2")
    found = run.validate("1", "x", "x", "x")
    assert (found["val/accuracy"], found["val/pass@1"], found["val/pass@2"]) == (0.25, 0.25, 0.5)
    by_name = [found[f"val/rewards/{x}"] for x in ("exact_match", "always_one", "brevity")]
    assert by_name == pytest.approx([0.25, 1, -0.1])
    assert found["val/reward"] == pytest.approx(0.125 + 2 - 0.1)


@pytest.mark.parametrize("reward", [rewards.raises_on_garbage, rewards.passes_over_garbage])
def test_a_model_never_looks_better_for_being_unscorable(grpo, reward):
    run = grpo([reward], "algorithm.pass_at=1")
    wrong = run.validate("1", "-1", "-1", "-1")
    garbage = run.validate("1", "xx", "xx", "xx")
    assert garbage["val/accuracy"] == garbage["val/pass@1"] == 0.25
    assert garbage == wrong | {"val/unscored": 0.75}


def test_rows_without_an_answer_are_left_out_of_validation(grpo):
    run = grpo(["exact_match"], rows=[SUMS[0], {"question": "?", "answer": math.nan}])
    found = run.validate("1")
    assert (found["val/reward"], found["val/accuracy"], found["val/unscored"]) == (1, 1, 0.5)


def test_the_default_reward_reads_the_rows_of_gsm8k(grpo):
    run = grpo(["exact_match"], rows=[{"question": "?", "answer": "1+1=2\n#### 2"}])
    metrics, _ = run.step("2", "1")
    assert metrics["reward/mean"] == 0.5


def test_the_rows_and_functions_of_verl_run_unchanged(grpo):
    functions = [rewards.compute_score, rewards.score_with_details, rewards.score_a_batch]
    run = grpo([*functions, "exact_match"], rows=[VERL_ROW])
    metrics, records = run.step("2", "It is 2")
    names = [*(function.__name__ for function in functions), "exact_match"]
    scores = [[row[f"rewards/{name}"] for row in records] for name in names]
    assert scores == [[1, 1], [1, -1], [1, 0], [1, 0]]
    assert metrics["rewards/score_with_details/acc"] == 0.5
    assert records[1]["rewards/score_with_details/pred"] == "It is 2"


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
    run = grpo([rewards.logs_our_names])
    metrics, records = run.step("a", "b")
    assert metrics["step"] == 1 and metrics["train/lr"] != 0.5 and "val/reward" not in metrics
    assert (metrics["reward/failures"], metrics["reward/own"]) == (0, 0.5)
    assert metrics["logged/step"] == metrics["logged/reward/failures"] == 0.5
    record = records[1]
    assert (record["reward"], record["completion"]) == (2, "b") and "step" not in record
    assert record["own"] == record["logged/reward"] == record["logged/step"] == "unparsable"


def test_dapo_survives_a_step_in_which_a_reward_is_down(grpo):
    run = grpo([rewards.down_in_the_first_step], "algorithm=dapo", "trainer.batch_size=2")
    steps = [run.step("a", "b")[0] for _ in range(2)]
    assert [row["reward/unscored"] for row in steps] == [1, 0]


def test_three_failed_steps_stop_a_run_before_its_update_and_validation_is_no_step(grpo):
    run = grpo([rewards.broken])
    for step in (1, 2):
        run.step("a")
        assert math.isnan(run.validate("a", step=step)["val/reward"])
    with pytest.raises(RunError, match=r"Reward broken failed .* ZeroDivisionError"):
        run.step("a")
    assert run.algorithm.update.call_count == 2


@pytest.mark.parametrize(
    ("preset", "prompts", "updates"),
    [("gspo", 32, 4), ("gspo", 3, 3), ("dapo", 32, 16), ("dapo", 2, 2), ("dapo", 1, 1)],
)
def test_a_preset_makes_several_updates_and_at_most_one_a_prompt(preset, prompts, updates):
    config = compose(f"algorithm={preset}", f"trainer.batch_size={prompts}")
    assert config.algorithm.minibatches == updates


def _loss_of(value, targets):
    return {"train/loss": targets.logprobs.sum() * 0 + value}


def _steps_with_scripted_norms(engine):
    """Each update's loss is its gradient's norm too."""
    trainer = engine.trainer
    steps = []
    for norms in ([1, math.inf, 3, math.nan], [math.inf] * 4):
        engine.optimizer.step = Mock(side_effect=norms)
        for norm in norms:
            trainer.update(
                trainer.place(all_trained([5, 6, 7])), Objective(partial(_loss_of, norm))
            )
        totals = trainer.end_step()
        steps.append((totals.log.reduced(), totals.skipped_updates))
    return steps


def test_updates_that_are_not_finite_are_counted(base):
    [[(metrics, skipped), (diverged, all_skipped)]] = on_ranks(_steps_with_scripted_norms, *base)
    assert (metrics["train/grad_norm"], metrics["train/loss"]) == (2, 2)
    assert skipped == 2
    assert all_skipped == 4 and math.isnan(diverged["train/grad_norm"])


def test_the_cache_budget_is_in_units_of_2_to_the_30(grpo):
    job = grpo(["exact_match"], "algorithm.kv_cache_gb=1").job
    assert make_models(job, Mock()).sampler._kv_cache_bytes == 2**30
