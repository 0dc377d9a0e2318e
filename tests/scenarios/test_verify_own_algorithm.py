"""task=verify checks a user's algorithm, which has no plain formulas, by its own objective."""

from dataclasses import replace

import pytest

from nemo_like.engine.model import MegatronModel
from tests.harness import ROOT, layout, write_jsonl

EXAMPLE = ROOT / "examples" / "online_dpo.py"
NOT_CHECKED = "The loss formula itself was not independently checked"
SUM = ".sum() / len(pairs),\n"

# It uses what the example does not: entropy, skipped samples, the sampler's logprobs and sums.
REINFORCE = """
from dataclasses import dataclass, replace

import numpy as np

from nemo_like.algorithms.api import Objective, RolloutAlgorithm, RolloutConfig


@dataclass(frozen=True)
class ReinforceConfig(RolloutConfig):
    @property
    def needs(self):
        return replace(super().needs, entropy=True)


class Reinforce(RolloutAlgorithm):
    Config = ReinforceConfig

    def update(self, groups, models, trainer):
        samples = [trajectory for group in groups for trajectory in group.trajectories]
        gains = np.concatenate([group.rewards - group.rewards.mean() for group in groups])
        weights = np.maximum(gains, 0)
        batch = trainer.place(samples, needed=np.flatnonzero(gains > 0).tolist())
        sums = models.policy.logprobs(samples, self.config.temperature).sums

        def terms(targets):
            ratios = (targets.logprobs - targets.inputs["sampler"]).exp()
            values = targets.inputs["weight"] * (ratios + 0.1 * targets.entropy)
            return {"train/loss": -values.sum() / batch.global_valid_toks}

        inputs = {"sampler": batch.sampler_logprobs, "weight": weights * sums / sums.mean()}
        trainer.update(batch, Objective(terms, self.config.temperature, True), inputs)
"""


@pytest.fixture
def verify(train, tmp_path):
    """The output of verifying the class `name` in this source code."""
    rows = [{"input_ids": list(range(5 + row, 9 + 2 * row))} for row in range(4)]
    prompts = write_jsonl(tmp_path / "prompts.jsonl", rows)

    def verify(source, name, settings="", **options):
        path = tmp_path / "own_algorithm.py"
        path.write_text(source)
        overrides = (
            f"task=verify verify.steps=2 algorithm={path}:{name} data.train={prompts} "
            "trainer.batch_size=4 algorithm.group_size=3 algorithm.max_new_tokens=6 "
            f"algorithm.temperature=0.8 optim.lr=1e-3 {settings}"
        )
        return train(*layout(overrides), **options).output

    return verify


def edited(source, old, new):
    assert old in source
    return source.replace(old, new, 1)


def test_the_example_is_verified_but_for_its_formula(verify):
    output = verify(EXAMPLE.read_text(), "OnlineDpo", "dp=2 pp=2")
    assert output.count(" in model.") == output.count("reference logprobs differ by") == 2
    assert "Verified" in output and NOT_CHECKED in output


@pytest.mark.parametrize("settings", ["dp=2", "precision=bf16"])
def test_entropy_and_skipped_samples_are_verified(verify, settings):
    output = verify(REINFORCE, "Reinforce", settings)
    assert output.count("policy logprobs differ by") == 2 and "Verified" in output


@pytest.mark.parametrize(
    "settings", ["dp=2", "dp=1"]
)  # With one microbatch the job itself is right.
def test_a_mean_within_a_microbatch_fails_with_a_hint(verify, settings):
    source = edited(EXAMPLE.read_text(), SUM, ".mean(),\n")
    output = verify(source, "OnlineDpo", settings, status=1)
    assert "MISMATCH" in output and "Verified" not in output
    assert "the loss in smaller microbatches off by" in output
    assert "take no mean of a microbatch" in output


def test_comparing_samples_that_are_not_together_fails_with_a_hint(verify):
    source = edited(EXAMPLE.read_text(), ", together=True", "")
    output = verify(source, "OnlineDpo", status=1)
    assert "MISMATCH" in output and "SampleSet with together=True" in output


def test_skipping_samples_that_matter_fails_with_a_hint(verify):
    source = edited(REINFORCE, "np.maximum(gains, 0)", "np.abs(gains)")
    source = edited(source, 'inputs["weight"] * (', 'inputs["weight"] * (1 + ')
    output = verify(source, "Reinforce", status=1)
    assert "MISMATCH" in output and "Name them in `needed`" in output


def _use_the_policy_as_its_reference():
    MegatronModel.starting_model = lambda self: self


def _double_the_sums():
    logprobs = MegatronModel.logprobs

    def faulty(*args, **options):
        result = logprobs(*args, **options)
        return replace(result, sums=2 * result.sums)

    MegatronModel.logprobs = faulty


@pytest.mark.parametrize(
    ("plant", "fault"),
    [
        (_use_the_policy_as_its_reference, "began with: the reference logprobs"),
        (_double_the_sums, "began with: the sums of the reference logprobs"),
    ],
)
def test_wrong_logprobs_of_a_frozen_model_fail(verify, plant, fault):
    output = verify(EXAMPLE.read_text(), "OnlineDpo", prepare=plant, status=1)
    assert fault in output and "objective depends" not in output


SQUARED_SFT = """
from nemo_like.algorithms.api import Objective
from nemo_like.algorithms.sft import Sft


class SquaredSft(Sft):
    def update(self, samples, models, trainer):
        batch = trainer.place(samples)

        def terms(targets):
            return {"train/loss": targets.logprobs.square().sum() / batch.global_valid_toks}

        trainer.update(batch, Objective(terms))
"""


def test_a_subclass_is_not_held_to_its_parents_formulas(train, tmp_path):
    path = tmp_path / "squared.py"
    path.write_text(SQUARED_SFT)
    options = ["task=verify", "verify.steps=1", f"algorithm={path}:SquaredSft", *layout("cp=2")]
    output = train(*options).output
    assert "Verified" in output and NOT_CHECKED in output


@pytest.mark.gpu
def test_an_objective_is_verified_on_a_gpu(verify, cuda):
    assert "Verified" in verify(REINFORCE, "Reinforce", "device=cuda")
