"""Whole DPO jobs: against TRL, stopped and resumed, evaluated, planned and verified."""

import json
import signal

import numpy as np
import pytest

from nemo_like.algorithms.reference import ReferenceLogprobs
from nemo_like.models.tiny import byte_tokenizer
from tests import harness, reference
from tests.algorithm_steps import LORA
from tests.harness import layout, read_jsonl, write_jsonl
from tests.runs import SCHEDULE, assert_identical, weights

TEXTS = [("Sky is", " blue", " not blue"), ("2+2=", "4", "22"), ("Say hi: ", "hello", "help me")]
AS_TEXT = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
AS_CHATS = [
    {
        side: [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row[side]},
        ]
        for side in ("chosen", "rejected")
    }
    for row in AS_TEXT
]
TRL_NAMES = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/margin": "rewards/margins",
    "train/chosen_reward": "rewards/chosen",
    "train/rejected_reward": "rewards/rejected",
}


def trl_steps(folder, rows, loss, sft_coef, out):
    import trl
    from datasets import Dataset
    from trl.experimental import cpo

    settings = {"output_dir": out, "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"num_train_epochs": 3, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "beta": 0.2}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "gradient_checkpointing": False}
    common = {"train_dataset": Dataset.from_list(rows), "processing_class": byte_tokenizer()}
    common["processing_class"].chat_template = (folder / "chat_template.jinja").read_text()
    if loss == "simpo":
        config = cpo.CPOConfig(loss_type=loss, cpo_alpha=0, simpo_gamma=0.5, **settings)
        trainer = cpo.CPOTrainer(str(folder), config, **common)
    else:
        config = trl.DPOConfig(loss_type=[loss, "sft"], loss_weights=[1, sft_coef], **settings)
        trainer = trl.DPOTrainer(str(folder), args=config, **common)
    trainer.train()
    return trainer.state.log_history[:3]


@pytest.mark.parametrize(
    ("loss", "sft_coef", "data"),
    [("sigmoid", 0.3, AS_CHATS), ("ipo", 0, AS_TEXT), ("hinge", 0, AS_TEXT), ("simpo", 0, AS_TEXT)],
)
def test_three_steps_equal_trls(train, tmp_path, loss, sft_coef, data):
    tokenizer = byte_tokenizer()
    # TRL also scores what a template writes after a reply's end token. This one writes nothing.
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    folder = reference.make_model(tmp_path / "model", num_hidden_layers=2, **sizes)
    tokenizer.save_pretrained(folder)
    options = [f"model.name={folder}", f"data.train={write_jsonl(tmp_path / 'rows.jsonl', data)}"]
    options += [f"algorithm.loss={loss}", f"algorithm.sft_coef={sft_coef}", "algorithm.beta=0.2"]
    run = train("algorithm=dpo", "trainer.epochs=3", *options)

    expected = trl_steps(folder, data, loss, sft_coef, tmp_path / "trl")
    for ours, theirs in TRL_NAMES.items():
        got = [row[ours] for row in run.steps]
        np.testing.assert_allclose(got, [row[theirs] for row in expected], rtol=1e-4, atol=1e-5)
    assert run.steps[2]["train/accuracy"] == pytest.approx(expected[2]["rewards/accuracies"])


@pytest.fixture(scope="module")
def job(dpo, pairs, tmp_path_factory):
    held_out = write_jsonl(tmp_path_factory.mktemp("data") / "held_out.jsonl", pairs[3:10])
    return [*dpo, *SCHEDULE, "optim.lr=3e-4", f"data.validation={held_out}"]


@pytest.fixture(scope="module")
def whole(base, job, tmp_path_factory):
    return harness.start(tmp_path_factory.mktemp("whole"), *base, *job).finish()


def validation_of(row):
    return {name: value for name, value in row.items() if name.startswith("val/")}


def test_validation_equals_plain_torch(whole, model_dir, pairs):
    start, trained = reference.load(model_dir), reference.load(whole.run_dir / "hf")
    sums, before = (reference.reply_logprobs(one, pairs[3:10])[0] for one in (trained, start))
    chosen, rejected = 0.1 * (sums - before).T
    expected = {
        "val/loss": reference.dpo_loss(start, trained, pairs[3:10]),
        "val/margin": (chosen - rejected).mean(),
        "val/accuracy": (chosen > rejected).double().mean(),
        "val/chosen_reward": chosen.mean(),
        "val/logprob_accuracy": (sums[:, 0] > sums[:, 1]).double().mean(),
    }
    for name, value in expected.items():
        assert whole.metrics[-1][name] == pytest.approx(value.item(), abs=1e-5), name
    assert (whole.metrics[0]["val/accuracy"], whole.metrics[0]["val/margin"]) == (0, 0)


def test_a_resume_in_another_layout_changes_nothing(train, job, whole, device):
    """The second job must score its pairs with the starting model, though it loads a checkpoint."""
    first = train(*job, f"device={device}", "trainer.stop_after=1", *layout("tp=2 dp=2"))
    (first.run_dir / "reference_logprobs.npz").write_bytes(b"PK\x03\x04 damaged")
    run = train(*job, f"device={device}", *layout("pp=2 cp=2"))
    expected = [(row["train/loss"], row["train/grad_norm"]) for row in whole.steps]
    reference.assert_same_history(run.steps, expected)
    reference.assert_same_tensors(weights(run.run_dir / "hf"), weights(whole.run_dir / "hf"))


def _signal_in_the_third_scoring():
    score, calls = ReferenceLogprobs.score, []

    def signalled(self, *args):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return score(self, *args)

    ReferenceLogprobs.score = signalled


def test_a_signal_while_the_pairs_are_scored_loses_none_of_them(train, job, whole):
    stopped = train(*job, prepare=_signal_in_the_third_scoring)
    assert "Stopped before step 1" in stopped.output
    with np.load(stopped.run_dir / "reference_logprobs.npz") as saved:
        assert sorted(int(np.isfinite(table[:, 0]).sum()) for table in saved.values()) == [6, 7]
    assert_identical(train(*job), whole)


@pytest.mark.parametrize("more", [[], [*LORA, "lora.tokens=[3,60]"]])
def test_eval_scores_a_run_against_its_starting_model(train, job, more):
    trained = train(*job, *more, "trainer.max_steps=3", "optim.warmup_steps=0")
    train(*job, "task=eval", *layout("pp=2"))
    [row] = read_jsonl(trained.run_dir / "eval-step-000003/metrics.jsonl")
    assert validation_of(row) == pytest.approx(validation_of(trained.metrics[-1]), abs=1e-5)
    assert row["val/margin"] > 1e-3


def test_the_plan_is_what_training_runs_with_each_prompt_once(train, dpo, pairs):
    options = [*dpo, *layout("dp=2")]
    planned = train(*options, "task=plan")
    steps = json.loads((planned.run_dir / "plan.json").read_text())["steps"]
    run = train(*options)
    for step, row in zip(steps, run.steps, strict=True):
        for number, rank in enumerate(step):
            assert row[f"tokens/dp_rank_{number}"] == sum(map(sum, rank))
    once = sum(len(ids) for pair in pairs[:6] for ids in pair.values())
    assert run.steps[0]["train/computed_tokens"] == once


@pytest.mark.parametrize("settings", ["tp=2 algorithm.loss=simpo", "precision=bf16"])
def test_verify_passes(train, dpo, device, settings):
    output = train(
        *dpo, "task=verify", f"device={device}", "algorithm.sft_coef=0.5", *layout(settings)
    ).output
    assert output.count(" in model.") == 3 and "Verified" in output


def _swap_the_sides():
    from nemo_like.sample import Pair, SampleSet

    Pair.as_set = lambda pair: SampleSet(pair.sides[::-1], pair.prefix, together=True)


def test_verify_catches_swapped_sides(train, dpo):
    assert "MISMATCH" in train(*dpo, "task=verify", prepare=_swap_the_sides, status=1).output
