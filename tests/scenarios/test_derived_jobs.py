"""Whole jobs with `model.add_tokens`, and with an adapter as `model.name`."""

import json
import shutil
import sys

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests import harness, reference, rewards
from tests.test_derived_models import EXPERTS, KNOWN, UNTIED, lora, make_adapter, make_base

TOKENS = "model.add_tokens=[<|user|>,<|bot|>,<|end|>,<|tool|>,<|unused|>]"
GROWN = KNOWN + 5  # It is odd, so TP has to pad the tables.
USER, BOT, END, TOOL, UNUSED = range(KNOWN, GROWN)
TEMPLATE = (
    "{% for message in messages %}"
    "{{ ('<|user|>' if message.role == 'user' else '<|bot|>') + message.content + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}"
)
CHATS = [("Hi", "<|tool|>look"), ("Say <|end|>", "<|end|> is it")]
COMMON = ["precision=fp32", "optim.lr=1e-2", "logger=none", "run_dir=run", "cache_dir=cache"]


def run(folder, *overrides, status=0):
    return harness.start(folder, *COMMON, *overrides).finish(status)


def loss(model, rows):
    with torch.no_grad():
        return pytest.approx(reference.sft_loss(model, rows).item(), rel=2e-5)


def evaluated_loss(folder):
    [metrics] = harness.read_jsonl(folder / "metrics.jsonl")
    return metrics["val/loss"]


@pytest.fixture
def chats(tmp_path):
    """The overrides, and the rows that they must give. Only the template can end a turn."""
    base = make_base(tmp_path / "base", **UNTIED)
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    messages = [{"question": question, "answer": answer} for question, answer in CHATS]
    harness.write_jsonl(tmp_path / "chats.jsonl", messages)
    text = AutoTokenizer.from_pretrained(base).encode
    rows = [
        reference.as_row([USER, *text("Hi"), END, BOT], [TOOL, *text("look"), END]),
        reference.as_row([USER, *text("Say <|end|>"), END, BOT], [*text("<|end|> is it"), END]),
    ]
    data = ["data.train=chats.jsonl", "data.validation=chats.jsonl", "data.template=template.jinja"]
    return [f"model.name={base}", TOKENS, *data, "trainer.batch_size=2"], rows


def test_added_tokens_train_as_in_a_model_that_transformers_resized(tmp_path, chats):
    overrides, rows = chats
    overrides += ["parallel.tp=2", "optim.weight_decay=0", "optim.schedule=constant"]
    overrides += ["optim.betas=[0.9,0.999]", "optim.eps=1e-8"]
    run(tmp_path, *overrides, "trainer.max_steps=2")
    changed = run(tmp_path, *overrides, TOKENS.replace("]", ",<a>]"), status=2)
    assert "model.add_tokens: " in changed.output
    steps = run(tmp_path, *overrides, "trainer.max_steps=3").steps

    model = reference.load(tmp_path / "base")
    model.resize_token_embeddings(GROWN)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[KNOWN:] = table.weight.data[:KNOWN].mean(0)  # Without the noise.
    history = reference.train(model, [rows] * 3, lr=1e-2)
    reference.assert_same_history(steps, history, tolerance=2e-5)

    exported = reference.load(tmp_path / "run/hf")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    assert exported.config.vocab_size == len(tokenizer) == GROWN
    assert tokenizer.eos_token_id == exported.generation_config.eos_token_id[0] == END
    assert steps[-1]["val/loss"] == loss(exported, rows)


def test_an_adapter_carries_added_tokens_and_is_a_model_to_go_on_from(tmp_path, chats):
    overrides, rows = chats
    run(tmp_path, *overrides, "lora.rank=2", "lora.tokens=[7]", "trainer.max_steps=2")
    first = tmp_path / "run/hf/adapter"
    config = json.loads((first / "adapter_config.json").read_text())
    assert config["trainable_token_indices"]["embed_tokens"] == [7, USER, BOT, END, TOOL, UNUSED]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(first)
    trained = loss(adapted, rows)
    merged = reference.load(tmp_path / "run/hf")
    assert reference.sft_loss(merged, rows).item() == trained
    user_row, bot_row = merged.get_input_embeddings().weight[[USER, BOT]]
    assert (user_row - bot_row).norm() > 0.1  # They began alike, and are only inputs.

    shutil.rmtree(tmp_path / "cache")
    run(tmp_path, "task=eval")
    assert evaluated_loss(tmp_path / "run/eval-step-000002") == trained

    data = [item for item in overrides if item.startswith(("data.t", "data.v", "trainer."))]
    data.remove("data.template=template.jinja")  # The adapter has it.
    again = [f"model.name={first}", *data, "run_dir=second", "lora.rank=3", "parallel.dp=2"]
    steps = run(tmp_path, *again, "trainer.max_steps=2").steps
    assert steps[0]["train/loss"] == trained
    shutil.rmtree(tmp_path / "cache")
    run(tmp_path, "task=export", "run_dir=second", "export.dir=again")
    shutil.rmtree(tmp_path / "cache")
    for folder in ("second/hf", "again"):
        second = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / folder / "adapter")
        assert steps[-1]["val/loss"] == loss(second, rows)
        assert steps[-1]["val/loss"] == loss(reference.load(tmp_path / folder), rows)
        for path in (tmp_path / folder).rglob("*.*"):
            assert not path.is_symlink() and bytes(tmp_path / "cache") not in path.read_bytes()


def test_an_adapter_of_pefts_teaches_and_is_evaluated(tmp_path, rows):
    base = make_base(tmp_path / "base")
    teacher = make_adapter(tmp_path / "adapter", reference.load(base), lora(use_dora=True))
    harness.write_jsonl(tmp_path / "rows.jsonl", rows[:4])
    data = ["data.train=rows.jsonl", "data.validation=rows.jsonl", "task=eval"]
    scored = run(tmp_path, *data, "model.name=adapter", "run_dir=alone")
    assert evaluated_loss(scored.run_dir) == loss(teacher, rows[:4])

    distill = ["algorithm=distill", "algorithm.teacher=adapter", "algorithm.on_policy=false"]
    taught = run(tmp_path, *data, "model.name=base", *distill, "algorithm.divergence=forward")
    tables = []
    for model in (reference.load(base), teacher):
        tables.append(torch.cat([reference.distributions(model, row)[0] for row in rows[:4]]))
    expected = torch.nn.functional.kl_div(*tables, log_target=True, reduction="batchmean")
    assert evaluated_loss(taught.run_dir) == pytest.approx(expected.item(), rel=1e-4)


def _without_peft():
    sys.modules["peft"] = None


def test_a_prepared_adapter_needs_no_peft_and_keeps_its_digits_in_bf16(tmp_path, rows):
    """Most of this adapter's update is too small to change a bf16 weight."""
    base = make_base(tmp_path / "base", dtype=torch.bfloat16)
    adapted = make_adapter(tmp_path / "adapter", reference.load(base), lora(lora_alpha=0.002))
    harness.write_jsonl(tmp_path / "rows.jsonl", rows[:4])
    job = [*COMMON, "model.name=adapter", "data.train=rows.jsonl", "trainer.batch_size=4"]
    job += ["precision=bf16", "optim.lr=0", "trainer.max_steps=1", "parallel.pp=2"]
    run(tmp_path, *job, "task=prepare")
    output = harness.start(tmp_path, *job, prepare=_without_peft).finish().output
    assert "Computing in bf16 rounds the merged weights" in output
    exported = reference.load(tmp_path / "run/hf", "auto").state_dict()
    torch.testing.assert_close(exported, adapted.merge_and_unload().state_dict(), atol=1e-8, rtol=0)


def test_a_server_starts_on_the_merged_model_with_its_tokens(tmp_path, chats):
    adapted = make_adapter(tmp_path / "adapter", reference.load(tmp_path / "base"), lora())
    program = tmp_path / "server"
    program.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >{tmp_path}/arguments\nexit 1\n')
    program.chmod(0o755)
    grpo = ["algorithm=grpo", f"algorithm.rewards=[{rewards.__file__}:dense]"]
    grpo += ["algorithm.max_new_tokens=4", "rollout=sglang", f"rollout.program={program}"]
    run(tmp_path, *chats[0], "model.name=adapter", *grpo, status=1)

    arguments = (tmp_path / "arguments").read_text().splitlines()
    served = arguments[arguments.index("--model-path") + 1]
    assert AutoTokenizer.from_pretrained(served).encode("<|tool|>") == [TOOL]
    ids = torch.arange(9)[None]
    logits = reference.load(served)(ids).logits
    assert logits.size(-1) == GROWN
    torch.testing.assert_close(logits[..., :KNOWN], adapted(ids).logits)


@pytest.mark.parametrize(
    "task", ["task=plan", "task=preview", "task=verify", "task=verify verify.shrink=true"]
)
def test_the_other_tasks_take_an_adapter_with_added_tokens(tmp_path, chats, task):
    make_adapter(tmp_path / "adapter", reference.load(tmp_path / "base"), lora())
    output = run(tmp_path, *chats[0], "model.name=adapter", "lora.rank=2", *task.split()).output
    assert ("Merging adapter into" in output) == (task == "task=verify")


def test_grpo_on_every_target_starts_at_its_reference_and_resumes_elsewhere(tmp_path, chats):
    make_base(tmp_path / "moe", "qwen3_moe", **EXPERTS, **UNTIED)
    job = [*chats[0], "model.name=moe", "trainer.max_steps=2", "data.max_length=24"]
    job += ["lora.rank=3", "lora.targets=[attention,experts,embedding,head]"]
    job += ["algorithm=grpo", f"algorithm.rewards=[{rewards.__file__}:dense]"]
    job += ["algorithm.kl_coef=0.1", "algorithm.max_new_tokens=null"]
    whole = run(tmp_path, *job, "run_dir=whole").steps
    assert whole[0]["train/kl"] == pytest.approx(0, abs=1e-9) and whole[1]["train/kl"] > 1e-3

    run(tmp_path, *job, "parallel.tp=2", "parallel.ep=2", "trainer.stop_after=1")
    resumed = run(tmp_path, *job, "parallel.pp=2").steps
    for name in ("train/kl", "train/grad_norm", "val/reward"):
        assert resumed[1][name] == pytest.approx(whole[1][name], rel=1e-4)
