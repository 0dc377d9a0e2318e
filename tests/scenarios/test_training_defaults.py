"""What a run does when it is told nothing: rates, data, lengths and the order of the rows."""

import json

import pytest

from nemo_like.models.tiny import byte_tokenizer
from tests import harness, reference
from tests.harness import write_jsonl

GRPO = ["algorithm=grpo", "algorithm.max_new_tokens=4", "algorithm.group_size=2"]
NOISE = "algorithm.rewards=[tests.rewards:noise]"
TINY = ["model=tiny", "logger=none", "run_dir=run", "trainer.batch_size=2"]


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        (["lora.rank=2"], 2e-4),
        ([*GRPO, NOISE], 1e-6),
        ([*GRPO, NOISE, "lora.rank=2"], 1e-5),
    ],
)
def test_the_rate_follows_the_algorithm_and_lora(tmp_path, overrides, rate):
    run = harness.start(tmp_path, *TINY, "trainer.max_steps=1", *overrides).finish()
    assert run.steps[0]["train/lr"] == rate


def test_a_warm_up_wastes_no_rollout(tmp_path):
    options = ["trainer.max_steps=4", "optim.warmup_steps=3", "optim.lr=4e-3"]
    run = harness.start(tmp_path, *TINY, *GRPO, NOISE, *options).finish()
    assert [row["train/lr"] for row in run.steps] == pytest.approx([1e-3, 2e-3, 3e-3, 4e-3])


@pytest.mark.parametrize("model", ["model.name=tiny", "experiment=qwen3_8b_sft_32k"])
def test_the_demo_rows_are_no_default_for_a_named_model(tmp_path, model):
    options = ["task=preview", model, "model.name=tiny", "run_dir=run"]
    assert "data.train is not set" in harness.start(tmp_path, *options).finish(2).output


def test_a_long_chat_is_trained_to_its_end(tmp_path):
    sizes = {"vocab_size": 258, "num_hidden_layers": 1, "max_position_embeddings": 8192}
    byte_tokenizer().save_pretrained(reference.make_model(tmp_path / "model", **sizes))
    write_jsonl(tmp_path / "rows.jsonl", [{"question": "Go on.", "answer": "z" * 3100}])
    options = ["model.name=model", "data.train=rows.jsonl", "logger=none", "run_dir=run"]
    assert harness.start(tmp_path, *options).finish().steps[0]["train/target_tokens"] == 3101


@pytest.mark.parametrize("setting", ["lora.targets=[attention]", "lora.targets=[attention,mlp]"])
def test_lora_settings_need_a_rank(train, setting):
    assert "Set lora.rank" in train(setting, status=2).output


@pytest.mark.parametrize(("epochs", "steps"), [(0.5, 2), (1.25, 4)])
def test_part_of_an_epoch(train, epochs, steps):
    assert len(train(f"trainer.epochs={epochs}").steps) == steps  # 16 rows, in batches of 6.


@pytest.mark.parametrize("change", ["seed=1", "data.shuffle=false"])
def test_an_epoch_ends_in_the_order_in_which_it_began(train, tmp_path, change):
    def tokens(run):
        return [row["train/tokens"] for row in run.steps]

    options = ["data.shuffle=true", "trainer.epochs=2"]
    train(*options, "trainer.stop_after=1")
    train(*options, change, "trainer.stop_after=2")
    resumed = tokens(train(*options, change))
    assert resumed[:3] == tokens(train(*options, "run_dir=before"))[:3]
    assert resumed[3:] == tokens(train(*options, change, "run_dir=after"))[3:]


def test_lora_trains_the_special_tokens_that_are_targets(tmp_path):
    run = harness.start(tmp_path, *TINY, "trainer.max_steps=1", "lora.rank=2").finish()
    state = json.loads((run.run_dir / "checkpoints/step-000001/state.json").read_text())
    assert state["settings"]["lora.tokens"] == [byte_tokenizer().eos_token_id]
