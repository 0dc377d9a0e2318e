"""SFT of a base model, its export, GRPO from that export, and task=eval on each."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from nemo_like.models.tiny import byte_tokenizer
from tests import harness, reference
from tests.harness import read_jsonl, write_jsonl
from tests.scenarios.test_wandb import history, read_records

ANSWERS = {"a": "one", "b": "two", "c": "six"}
GRPO = ["algorithm=grpo", "algorithm.max_new_tokens=8", "algorithm.group_size=4"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model has no template, and its EOS is not the template's end of turn."""
    folder = tmp_path_factory.mktemp("chain")
    reference.make_model(folder / "base", vocab_size=259, num_hidden_layers=2, eos_token_id=258)
    tokenizer = byte_tokenizer()
    (folder / "chat.jinja").write_text(tokenizer.chat_template)
    tokenizer.chat_template = None
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained(folder / "base")
    write_jsonl(folder / "rows.jsonl", [{"question": q, "answer": a} for q, a in ANSWERS.items()])
    options = ["model.name=base", "data.template=chat.jinja", "optim.lr=1e-2", "run_dir=sft"]
    options += ["trainer.max_steps=60", "checkpoint.every=59", "data.validation=rows.jsonl"]
    harness.start(
        folder, "data.train=rows.jsonl", "precision=fp32", "logger=none", *options
    ).finish()
    return folder


def run_in(folder, *overrides):
    return harness.start(folder, "data.train=rows.jsonl", "precision=fp32", *overrides).finish()


def test_grpo_from_an_sft_export_stops_at_the_trained_end_token(tuned):
    assert AutoTokenizer.from_pretrained(tuned / "sft/hf").chat_template
    assert 257 in json.loads((tuned / "sft/hf/generation_config.json").read_text())["eos_token_id"]
    options = ["model.name=sft/hf", "algorithm.temperature=0.3", "data.validation=rows.jsonl"]
    run = run_in(tuned, *GRPO, *options, "run_dir=grpo", "parallel.pp=2")
    before, row = run.metrics
    assert (row["rollout/truncated"], row["rollout/length_mean"], row["reward/mean"]) == (0, 4, 1)
    assert before["val/reward"] == row["val/accuracy"] == 1
    shown = read_jsonl(run.run_dir / "completions/train-step-000001.jsonl")
    assert len(shown) == 8 and all(one["completion"] == one["answer"] for one in shown)
    [path] = run.run_dir.glob("wandb/offline-run-*/*.wandb")
    assert any(key.startswith("rollouts") for key in history(read_records(path))[1])
    [table] = run.run_dir.glob("wandb/offline-run-*/files/media/table/*.json")
    assert len(json.loads(table.read_text())["data"]) == 8


def test_eval_of_a_model_gives_accuracy_pass_at_k_and_the_completions(tuned):
    options = ["algorithm.pass_at=16", "algorithm.temperature=2", "algorithm.stop=[tw]"]
    run = run_in(
        tuned, "task=eval", *GRPO, *options, "model.name=sft/hf", "run_dir=e", "parallel.dp=2"
    )
    [row], saved = run.metrics, read_jsonl(run.run_dir / "completions.jsonl")
    assert [one["completion"] for one in saved[:3]] == ["one", "tw", "six"]
    assert row["val/accuracy"] == row["val/pass@16"] == pytest.approx(2 / 3)
    correct = [one["completion"].strip() == one["answer"] for one in saved[3:]]
    assert (
        len(correct) == 48
        and 0 < row["val/pass@1"] == pytest.approx(sum(correct) / 48)
        and not all(correct[:16])
    )


def test_eval_of_a_checkpoint_leaves_the_run_alone(tuned, tmp_path):
    run_dir = shutil.copytree(tuned / "sft", tmp_path / "sft")
    trained = read_jsonl(run_dir / "metrics.jsonl")
    for choice in ("latest", "59"):
        run_in(tuned, "task=eval", f"run_dir={run_dir}", f"checkpoint.load={choice}")
    last, earlier = (read_jsonl(run_dir / f"eval-step-0000{n}/metrics.jsonl")[0] for n in (60, 59))
    assert last["val/loss"] == pytest.approx(trained[-1]["val/loss"], rel=1e-4)
    assert earlier["val/loss"] == pytest.approx(trained[-1]["train/loss"], rel=1e-4)
    assert read_jsonl(run_dir / "metrics.jsonl") == trained


def test_rows_without_a_reward_are_counted_and_not_taken_for_wrong(tuned):
    write_jsonl(tuned / "open.jsonl", [{"question": "a"}])
    options = ["task=eval", *GRPO, "model.name=sft/hf", "run_dir=unscored"]
    mixture = "data.train=[{path:rows.jsonl,weight:1},{path:open.jsonl,weight:1}]"
    [row] = run_in(tuned, *options, mixture).metrics
    assert (row["val/accuracy"], row["val/unscored"], row["val/unscored/open"]) == (1, 0.25, 1)
    options += ["data.train=never-read.jsonl", "data.validation=open.jsonl"]
    write_jsonl(tuned / "open.jsonl", [{"question": "a", "answer": None}])
    assert "No completion got a reward" in harness.start(tuned, *options).finish(1).output


def test_eval_tells_two_runs_checkpoints_of_one_step_apart(train, tmp_path):
    losses = []
    for lr in ("1e-3", "1e-1"):
        train(f"optim.lr={lr}", f"run_dir=lr{lr}", "trainer.max_steps=1")
        train("task=eval", f"checkpoint.load=lr{lr}/checkpoints/step-000001")
        losses += [read_jsonl(tmp_path / "run/eval-step-000001/metrics.jsonl")[0]["val/loss"]]
    assert losses[0] != losses[1]


def test_eval_in_a_slurm_job_keeps_the_metrics_of_its_training(train, tmp_path):
    for task in ("train", "eval"):
        train(f"task={task}", "run_dir=null", env={"SLURM_JOB_ID": "7"})
    results = tmp_path.glob("outputs/slurm-7*/metrics.jsonl")
    assert sorted(len(read_jsonl(path)) for path in results) == [1, 3]
