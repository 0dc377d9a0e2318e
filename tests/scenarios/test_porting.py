"""The configs of docs/porting.md, as the page has them, and TRL's own trainers beside them.

A name on the hub is taken for a folder if there is one, so tiny stand-ins are put there.
"""

import numpy as np
import pytest
import trl
from datasets import Dataset
from omegaconf import OmegaConf
from transformers import TrainerCallback

from nemo_like.models.tiny import byte_tokenizer
from tests import harness, porting_page, reference, rewards
from tests.harness import read_jsonl, write_jsonl
from tests.runs import weights
from tests.test_grpo import recorded_steps

STEPS = 3
RATE = 5e-3  # At the page's rates, three steps would hide a wrong weight decay or KL term.
SUMS = [(f"What is {n} + {n**3}?", str(n + n**3)) for n in range(40)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A fifth of its tokens end a completion, so that their lengths differ. None is ASCII."""
    tokenizer = byte_tokenizer()
    folder = reference.make_model(
        tmp_path_factory.mktemp("tiny"),
        "qwen3",
        vocab_size=len(tokenizer),
        num_hidden_layers=2,
        max_position_embeddings=2048,
        attention_bias=True,
        bos_token_id=None,
        eos_token_id=[tokenizer.eos_token_id, *range(100, 150)],
        tie_word_embeddings=False,  # Greedy decoding would repeat one token, and never end.
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _saved_files(tmp_path):
    porting_page.save_files(tmp_path)


def page_config(folder, name):
    return OmegaConf.load(folder / f"my_conf/experiment/{name}.yaml")


@pytest.fixture
def ported(tiny, tmp_path):
    def ported(name, *overrides):
        config = page_config(tmp_path, name)
        model = tmp_path / config.model.name
        model.parent.mkdir(exist_ok=True)
        model.symlink_to(tiny)
        arguments = ["--config-dir", "my_conf", f"experiment={name}", "logger.mode=disabled"]
        run = harness.start(tmp_path, *arguments, *overrides, env={"HOME": str(tmp_path)})
        run.run_dir = tmp_path / config.run_dir
        return run.finish()

    return ported


def user(text):
    return [{"role": "user", "content": text}]


def test_nemo_rls_sft(ported, tiny, tmp_path):
    folder = tmp_path / "rajpurkar/squad"
    folder.mkdir(parents=True)
    rows, expected = [], []
    encode = byte_tokenizer().encode
    for question, answer in SUMS[:32]:
        answers = {"text": [answer, "no"], "answer_start": [0, 0]}
        rows.append({"title": "Sums", "context": "Add. ", "question": question, "answers": answers})
        prompt = encode(f"Context: Add. Question: {question} Answer:")
        expected.append(reference.as_row(prompt, encode(f" {answer}<|im_end|>")))
    write_jsonl(folder / "train.jsonl", [*rows, rows[0] | {"context": "x" * 1000}])
    write_jsonl(folder / "validation.jsonl", rows[:2])

    run = ported("nemo_rl_sft", f"trainer.max_steps={STEPS}")
    loss = reference.sft_loss(reference.load(tiny), expected).item()
    assert run.steps[0]["train/loss"] == pytest.approx(loss, rel=0.01)  # In bf16.
    tokens = sum(len(row["input_ids"]) for row in expected)
    assert [row["train/tokens"] for row in run.steps] == [tokens] * STEPS
    assert run.steps[-1]["val/loss"] and weights(run.run_dir / "hf")


def with_a_dense_reward(folder, name):
    """A random model solves no sum. This is declared as verl's reward for GSM8K is."""
    (folder / "dense.py").write_text(
        "def compute_score(solution_str, ground_truth, method='strict'):\n"
        "    return len(solution_str) / 10\n"
    )
    [reward] = page_config(folder, name).algorithm.rewards
    return f"algorithm.rewards=[{reward},dense.py:compute_score]"


def assert_trains(run, completions):
    assert [row["train/valid_sequences"] for row in run.steps] == [completions] * 2
    assert all(row["train/grad_norm"] > 0 and "train/kl" in row for row in run.steps)
    assert run.steps[-1]["val/unscored"] == 0 and weights(run.run_dir / "hf")


def test_nemo_rls_grpo(ported, tmp_path):
    folder = tmp_path / "nvidia/OpenMathInstruct-2"
    folder.mkdir(parents=True)
    rows = [{"problem": q, "generated_solution": "So.", "expected_answer": a} for q, a in SUMS[:3]]
    write_jsonl(folder / "rows.jsonl", rows)
    split = "configs: [{config_name: default, data_files: [{split: train_1M, path: rows.jsonl}]}]"
    (folder / "README.md").write_text(f"---\n{split}\n---\n")

    dense = with_a_dense_reward(tmp_path, "nemo_rl_grpo")
    run = ported("nemo_rl_grpo", dense, "trainer.max_steps=2")
    assert_trains(run, completions=2 * 16)
    saved = "".join(path.read_text() for path in run.run_dir.glob("completions/*"))
    assert r"the answer in \\boxed{}.\nWhat is" in saved


def test_verls_grpo(ported, tmp_path):
    rows = []
    for question, answer in [*SUMS[:4], ("x" * 500, "0")]:  # The template takes that one past 512.
        rows.append(
            {
                "data_source": "openai/gsm8k",
                "prompt": user(question),
                "reward_model": {"style": "rule", "ground_truth": answer},
                "extra_info": {"index": 0},
            }
        )
    for split in "train", "test":
        Dataset.from_list(rows).to_parquet(tmp_path / f"data/gsm8k/{split}.parquet")

    run = ported("verl_grpo", with_a_dense_reward(tmp_path, "verl_grpo"), "trainer.max_steps=2")
    assert_trains(run, completions=4 * 5)
    assert "longer than 512 tokens" in run.output


class StopAfter(TrainerCallback):
    """Unlike `max_steps`, this leaves the schedule as it is."""

    def __init__(self, updates):
        self.updates = updates

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == self.updates


def trl_config(config_class, folder, name, **changes):
    here = {"output_dir": folder / "trl", "use_cpu": True, "bf16": False, "logging_steps": 1}
    here |= {"save_strategy": "no", "disable_tqdm": True}
    config = config_class(**porting_page.trl_arguments(config_class.__name__) | here | changes)
    assert config.learning_rate == page_config(folder, name).optim.lr
    config.learning_rate = RATE
    return config


def run_like_trl(ported, name, *overrides):
    same = [f"optim.lr={RATE}", "precision=fp32", "data.shuffle=false"]
    return ported(name, *same, f"trainer.stop_after={STEPS}", *overrides)


def assert_trains_as(run, trainer, updates_a_step=1):
    trainer.add_callback(StopAfter(STEPS * updates_a_step))
    trainer.train()
    logged = [row for row in trainer.state.log_history if "grad_norm" in row]
    for ours, theirs in ("lr", "learning_rate"), ("loss", "loss"), ("grad_norm", "grad_norm"):
        expected = np.reshape([row[theirs] for row in logged], (STEPS, -1)).mean(1)
        got = [row[f"train/{ours}"] for row in run.steps]
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6 if ours == "loss" else 0)


def test_three_steps_equal_those_of_trls_sft_trainer(ported, tiny, tmp_path):
    """The third batch is short, and the limit cuts one row."""
    rows = [{"prompt": question, "completion": f" It is {answer}."} for question, answer in SUMS]
    rows[20]["completion"] *= 100
    write_jsonl(tmp_path / "train.jsonl", rows)
    run = run_like_trl(ported, "trl_sft")
    config = trl_config(trl.SFTConfig, tmp_path, "trl_sft", train_sampling_strategy="sequential")
    assert_trains_as(run, trl.SFTTrainer(str(tiny), config, train_dataset=Dataset.from_list(rows)))


def test_the_trained_tokens_differ_from_trls_as_the_page_says(ported, tiny, tmp_path):
    reply = [{"role": "assistant", "content": "Yo"}]
    rows = [
        {"text": "Hi"},
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"prompt": user("Hi"), "completion": reply},
        {"messages": user("Hi") + reply},
    ]
    write_jsonl(tmp_path / "train.jsonl", rows)
    run = ported("trl_sft", "task=preview")
    tokenizer, config = byte_tokenizer(), trl_config(trl.SFTConfig, tmp_path, "trl_sft")

    def trained(sample):
        return tokenizer.decode([label for label in sample["labels"][1:] if label != -100])

    theirs = []
    for row in rows:
        trainer = trl.SFTTrainer(str(tiny), config, train_dataset=Dataset.from_list([row]))
        theirs.append(trained(trainer.train_dataset[0]))
    ours = list(map(trained, read_jsonl(run.run_dir / "preview.jsonl")))
    assert ours == [*theirs[:2], "Yo<|im_end|>", "Yo<|im_end|>"]
    assert theirs[2] == "Yo<|im_end|>\n" and theirs[3].startswith("user\nHi")


TWO_CLIPPED_UPDATES = (
    {
        "num_iterations": 2,
        "lr_scheduler_type": "constant",
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "temperature": 0.8,
        "epsilon": 0.01,
        "epsilon_high": 0.02,
        "delta": 1.03,
    },
    "algorithm.epochs=2 optim.schedule=constant algorithm.average=constant "
    "algorithm.scale_advantages=false algorithm.temperature=0.8 algorithm.clip_low=0.01 "
    "algorithm.clip_high=0.02 algorithm.dual_clip=1.03",
)


@pytest.mark.parametrize(
    ("changes", "overrides"), [({}, ""), TWO_CLIPPED_UPDATES], ids=["as_written", "clipped"]
)
@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_updates_equal_those_of_trls_grpo_trainer(ported, tiny, tmp_path, changes, overrides):
    rows = [{"prompt": user(question), "row": row} for row, (question, _) in enumerate(SUMS[:12])]
    write_jsonl(tmp_path / "prompts.jsonl", rows)
    (tmp_path / "my_rewards.py").write_text(
        f"import runpy\nreward = runpy.run_path({rewards.__file__!r})['recorded']\n"
    )
    run = run_like_trl(ported, "trl_grpo", *overrides.split())
    steps = iter(recorded_steps(tmp_path))

    def our_completions(prompts, trainer):
        groups = next(steps)
        assert prompts == [rows[row]["prompt"] for row, group in groups.items() for _ in group]
        encoded = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)
        completions = [ids for group in groups.values() for ids in group]
        return {"prompt_ids": encoded["input_ids"], "completion_ids": completions, "logprobs": None}

    def reward(completion_ids, **_):
        return rewards.dense(completion_ids)

    config = trl_config(trl.GRPOConfig, tmp_path, "trl_grpo", shuffle_dataset=False, **changes)
    data = Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(str(tiny), reward, config, data, rollout_func=our_completions)
    assert_trains_as(run, trainer, config.num_iterations)
    assert (run.steps[-1]["train/clip_fraction"] > 0) == bool(changes)
