"""GRPO through the command line, replayed on the same rollouts in plain torch."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests import reference, rewards
from tests.harness import layout, read_jsonl, write_jsonl

PROMPTS = [row["input_ids"] for row in reference.make_rows([5, 21, 3, 17, 30, 9, 2, 8, 12], seed=5)]
TEMPERATURE = 0.8


@pytest.fixture
def grpo(tmp_path):
    """Overrides for three steps of three prompts."""
    rows = [{"input_ids": prompt, "row": row} for row, prompt in enumerate(PROMPTS)]
    return [
        "algorithm=grpo",
        f"data.train={write_jsonl(tmp_path / 'prompts.jsonl', rows)}",
        f"algorithm.rewards=[{rewards.__file__}:recorded]",
        f"algorithm.temperature={TEMPERATURE}",
        "algorithm.average=token",
        "algorithm.group_size=4",
        "algorithm.max_new_tokens=14",
        "trainer.batch_size=3",
    ]


def recorded_steps(folder):
    """For each step, each row's completions."""
    steps = defaultdict(lambda: defaultdict(list))
    for path in folder.glob("rollouts-*.jsonl"):
        for rollout in read_jsonl(path):
            steps[rollout["step"]][rollout["row"]].append(rollout["ids"])
    return [dict(sorted(steps[step].items())) for step in sorted(steps)]


def as_row(row, ids):
    return reference.as_row(PROMPTS[row], ids)


class PlainGrpo:
    def __init__(self, model_dir, kl_coef):
        self.start, self.kl_coef, self.old = reference.load(model_dir), kl_coef, {}

    def __call__(self, model, groups):
        losses = []
        for row, group in groups.items():
            scores = torch.tensor([rewards.mean_id(ids) for ids in group])
            advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
            for ids, advantage in zip(group, advantages, strict=True):
                new = reference.logprobs(model, as_row(row, ids), TEMPERATURE)
                ratio = (new - self.old.setdefault((row, *ids), new.detach())).exp()
                gap = reference.logprobs(self.start, as_row(row, ids), TEMPERATURE).detach() - new
                surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                losses.append(self.kl_coef * (gap.exp() - gap - 1) - surrogate)
        return torch.cat(losses).mean()


@pytest.mark.parametrize(
    "settings", ["dp=1", "tp=2", "pp=2", "cp=2", "dp=2", "tp=2 pp=2 cp=2 dp=2", "pp=2 vpp=2 dp=4"]
)
def test_updates_equal_plain_torch(train, grpo, model_dir, tmp_path, device, settings):
    options = ["algorithm.kl_coef=0.3", f"device={device}"]
    run = train(*grpo, *options, *layout(settings))
    steps = recorded_steps(tmp_path)
    assert [[len(group) for group in step.values()] for step in steps] == [[4] * 3] * 3
    model = reference.load(model_dir)
    history = reference.train(model, steps, lr=1e-3, loss=PlainGrpo(model_dir, 0.3))
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, history, rtol=1e-4, atol=1e-6)
    trained = reference.load(run.run_dir / "hf")
    reference.assert_same_tensors(trained.state_dict(), model.state_dict())
    assert run.steps[0]["train/kl"] == pytest.approx(0, abs=1e-9) and run.steps[2]["train/kl"] > 0
    for row, step in zip(run.steps, steps, strict=True):
        pairs = [(number, ids) for number, group in step.items() for ids in group]
        assert row["reward/mean"] == pytest.approx(np.mean([rewards.mean_id(x) for _, x in pairs]))
        assert row["train/tokens"] == sum(len(PROMPTS[number] + ids) for number, ids in pairs)


@pytest.mark.parametrize("settings", ["dp=2 ep=2", "pp=3 vpp=2", "pp=2 vpp=3 dp=2 ep=2"])
def test_updates_of_experts_equal_plain_torch(train, grpo, tmp_path, device, settings):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    folder = reference.make_model(tmp_path / "moe", "qwen3_moe", num_hidden_layers=6, **experts)
    options = [f"model.name={folder}", "algorithm.kl_coef=0.3", f"device={device}"]
    run = train(*grpo, *options, *layout(settings))
    loss = PlainGrpo(folder, 0.3)
    history = reference.train(reference.load(folder), recorded_steps(tmp_path), 1e-3, loss)
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, history, rtol=1e-4, atol=1e-6)


def test_minibatches_and_epochs_clip_against_the_rollout_policy(train, grpo, model_dir, tmp_path):
    run = train(*grpo, "algorithm.epochs=2", "algorithm.minibatches=3", *layout("cp=2 dp=2"))
    model, loss = reference.load(model_dir), PlainGrpo(model_dir, 0.0)

    def minibatches():
        for step in recorded_steps(tmp_path):
            loss(model, step)  # Takes the old logprobs before any update.
            yield from [{row: group} for row, group in step.items()] * 2

    history = reference.train(model, minibatches(), lr=1e-3, loss=loss)
    got = [(row["train/loss"], row["train/grad_norm"]) for row in run.steps]
    np.testing.assert_allclose(got, np.reshape(history, (3, 6, 2)).mean(1), rtol=1e-4, atol=1e-6)
    assert all(row["train/clip_fraction"] > 0.01 for row in run.steps)


def test_the_trainer_agrees_with_a_truncated_sampler(train, grpo):
    options = ["algorithm.temperature=0.7", "algorithm.top_p=0.8", "algorithm.kl_coef=1"]
    run = train(*grpo, *options, "algorithm.epochs=2", "optim.lr=0", "parallel.tp=2")
    for row in run.steps:
        assert row["train/logprob_gap"] < 1e-5 and abs(row["train/kl"]) < 1e-7
        assert row["train/clip_fraction"] == 0 and 1 < row["rollout/entropy"] < np.log(101)


def test_equal_prompts_are_separate_groups_with_their_own_samples(train, grpo, tmp_path):
    rows = [{"input_ids": [5, 6, 7], "row": row} for row in range(3)]
    train(*grpo, f"data.train={write_jsonl(tmp_path / 'same.jsonl', rows)}", "parallel.dp=3")
    [step] = recorded_steps(tmp_path)
    assert len({tuple(ids) for group in step.values() for ids in group}) == 12


def test_dapo_replaces_groups_without_signal_a_bounded_number_of_times(train, grpo):
    options = [*grpo, "algorithm=dapo", "algorithm.overlong_fraction=0"]
    run = train(*options, "algorithm.rewards=[tests.rewards:flat_for_early_rows]")
    assert [row["reward/groups_without_signal"] for row in run.steps] == [1, 0, 0]
    first, second, _ = run.steps
    assert 3 <= first["rollout/resampled_groups"] <= 6 and first["train/grad_norm"] > 0
    assert second["rollout/resampled_groups"] == 0
    run = train(
        *options, "algorithm.rewards=[tests.rewards:constant]", "run_dir=flat", "parallel.dp=2"
    )
    assert [row["rollout/resampled_groups"] for row in run.steps] == [6, 6, 6]
    assert run.output.count("nothing is learnt") == 1 and "expected:" in run.output


def test_a_reward_that_keeps_failing_stops_all_ranks(train, grpo):
    run = train(*grpo, "algorithm.rewards=[tests.rewards:broken]", *layout("pp=2 dp=2"), status=1)
    assert [row["reward/failures"] for row in run.steps] == [3, 3]
    assert run.steps[0]["reward/mean"] is None and "ZeroDivisionError" in run.output


@pytest.mark.parametrize(
    ("reward", "complaint"),
    [
        ("exact", "exact is unknown. Use exact_match"),
        ("exact_match", "needs `answer`"),
        ("missing.py:score", "cannot import missing.py"),
        ("json:score", "json has no function named score"),
        (f"{rewards.__file__}:too_few", "returned [1.0] for 4 completions"),
    ],
)
def test_a_bad_reward_is_named(train, grpo, reward, complaint):
    run = train(*grpo, f"algorithm.rewards=[{reward}]", "parallel.dp=2", status=2)
    assert run.output.count(complaint) == 1 and "Traceback" not in run.output
