"""What an export holds, and what it leaves alone, through the command line."""

import json
import os
import shutil
import stat
import tarfile
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from nemo_like.models.tiny import byte_tokenizer
from tests import harness, reference

ONE_STEP = ["trainer.max_steps=1", "parallel.dp=1"]
SMALL_SHARDS = "export.shard_gb=4e-5"


def weights(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export(tmp_path, *overrides, **options):
    return harness.start(tmp_path, "task=export", "run_dir=run", *overrides, **options)


@torch.no_grad()
def plain_loss(folder, ids):
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.double().mT, ids[:, 1:]).item()


@pytest.mark.parametrize("rank", [0, 8], ids=["full", "lora"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["from_bf16", "from_fp32"])
def test_the_default_export_keeps_a_small_gain(train, tmp_path, dtype, precision, rank):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    source = reference.make_model(tmp_path / "source", dtype=dtype, initializer_range=0.02, **sizes)
    ids = np.random.default_rng(0).integers(3, 9, (64, 48))
    rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
    harness.write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(
        *(f"model.name={source}", "data.train=rows.jsonl", "data.validation=rows.jsonl"),
        *(f"precision={precision}", f"lora.rank={rank}", "parallel.dp=1", "trainer.max_steps=10"),
        *("optim.lr=1e-6", "optim.schedule=constant", "packing.max_tokens=512"),
    )
    before, after = run.metrics[0]["val/loss"], run.metrics[-1]["val/loss"]
    kept = (before - plain_loss(run.run_dir / "hf", torch.from_numpy(ids))) / (before - after)
    print(f"gain {before - after:.1e}, kept {kept:.3f}")
    assert before > after and kept >= 0.95

    # Only a full run in bf16 has validated rounded weights.
    stays_bf16 = dtype == torch.bfloat16 and precision == "bf16" and not rank
    dtypes = {tensor.dtype for tensor in weights(run.run_dir / "hf").values()}
    assert dtypes == {torch.bfloat16 if stays_bf16 else torch.float32}


@pytest.fixture
def tuned_base(train, tmp_path):
    """A LoRA run that teaches a base model ChatML. Its tokenizer ends texts and cannot pad."""
    source = reference.make_model(tmp_path / "base", vocab_size=259, eos_token_id=258)
    (source / "generation_config.json").unlink()
    reference.edit_config(source, do_sample=True, temperature=0.6)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.pad_token = tokenizer.chat_template = None
    tokenizer.save_pretrained(source)
    harness.write_jsonl(tmp_path / "chats.jsonl", [{"question": "Hi?", "answer": "Yes."}] * 2)
    overrides = [f"model.name={source}", "data.train=chats.jsonl", "data.template=chatml"]
    return train(*overrides, "lora.rank=2", *ONE_STEP, prepare=partial(os.umask, 0o027)).run_dir


def test_every_file_of_a_tuned_base_model_agrees_on_the_end_of_a_reply(tuned_base):
    assert json.loads((tuned_base / "hf/config.json").read_text())["eos_token_id"] == [257, 258]
    for folder in (tuned_base / "hf", tuned_base / "hf/adapter"):
        generation = GenerationConfig.from_pretrained(folder)
        assert (generation.eos_token_id, generation.temperature) == ([257, 258], 0.6)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == "<|im_end|>"
        assert tokenizer(["a", "ab"], padding=True).input_ids[0][1] == 258
        text = tokenizer.apply_chat_template([{"role": "user", "content": "Hi?"}], tokenize=False)
        assert text == "<|im_start|>user\nHi?<|im_end|>\n"


def test_an_adapter_is_served_from_its_own_folder(tuned_base):
    tokenizer = AutoTokenizer.from_pretrained(tuned_base / "hf/adapter")
    chat = [{"role": "user", "content": "Hi?"}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True).input_ids
    adapted, merged = reference.load(tuned_base / "hf/adapter"), reference.load(tuned_base / "hf")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_the_umask_decides_who_can_read_exports_and_checkpoints(tuned_base):
    paths = [*tuned_base.glob("hf/**/*"), *tuned_base.glob("checkpoints/**/*"), tuned_base / "hf"]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(True, 0o750), (False, 0o640)}


def test_all_named_templates_are_kept(train, tmp_path):
    source = reference.make_model(tmp_path / "source", vocab_size=258, eos_token_id=257)
    tokenizer = byte_tokenizer()
    templates = {"default": tokenizer.chat_template, "tool_use": "Tools!" + tokenizer.chat_template}
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(source)
    harness.write_jsonl(tmp_path / "chats.jsonl", [{"question": "Hi?", "answer": "Yes."}])
    run = train(f"model.name={source}", "data.train=chats.jsonl", *ONE_STEP)
    assert AutoTokenizer.from_pretrained(run.run_dir / "hf").chat_template == templates


def test_a_head_that_the_config_wrongly_calls_tied_is_exported_untied(train, tmp_path):
    source = reference.make_model(tmp_path / "source", tie_word_embeddings=False)
    reference.edit_config(source, tie_word_embeddings=True)
    folder = train(f"model.name={source}", *ONE_STEP, "optim.lr=0").run_dir / "hf"
    assert not json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    torch.testing.assert_close(weights(folder), weights(source), rtol=0, atol=0)


def as_first_release_recorded(folder):
    record = json.loads((folder / "nemo_like.json").read_text())
    names = sorted({Path(name).parts[0] for name in record["files"]})
    old = {"step": record["step"], "checkpoint": record["checkpoint"], "files": names}
    (folder / "nemo_like.json").write_text(json.dumps(old))


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "of_format_1"])
def test_added_files_stay_and_stale_shards_go(train, tmp_path, is_old):
    common, folder = ["lora.rank=2", "export.dir=out", "checkpoint.keep=1"], tmp_path / "out"
    train(*common, *ONE_STEP, SMALL_SHARDS)
    if is_old:
        as_first_release_recorded(folder)
    (folder / "results").mkdir()
    added = [folder / name for name in ("README.md", "adapter/README.md", "results/config.json")]
    for path in added:
        path.write_text("mine")
    train(*common, "trainer.max_steps=2", "parallel.dp=2")
    assert [path.read_text() for path in added] == ["mine"] * 3
    assert json.loads((folder / "nemo_like.json").read_text())["step"] == 2
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]
    assert not list(folder.glob(".*"))


def _add_file_when_saving(path):
    from nemo_like.runtime.checkpoints import Checkpoints

    save = Checkpoints.save

    def add_and_save(*arguments):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        save(*arguments)

    Checkpoints.save = add_and_save


def test_a_file_with_one_of_our_names_is_never_overwritten(train, tmp_path):
    theirs = tmp_path / "out/config.json"
    add_file = partial(_add_file_when_saving, theirs)
    run = train(*ONE_STEP, "export.dir=out", prepare=add_file, status=2)
    assert str(theirs) in run.output and contents(theirs.parent) == {theirs: b"mine"}
    # From now on it is known before training.
    assert len(train("trainer.max_steps=2", "export.dir=out", status=2).steps) == 1

    theirs.unlink()
    export(tmp_path, "export.dir=out").finish()
    theirs.write_text("edited")
    export(tmp_path, "export.dir=out").finish()
    assert theirs.with_name("config.json.edited").read_text() == "edited"


@pytest.mark.parametrize("name", ["volume", "link"])
def test_an_existing_folder_is_written_into(train, tmp_path, name):
    """A mount point cannot be renamed, and its parent often cannot be written."""
    volume = tmp_path / "mounts/volume"
    volume.mkdir(parents=True)
    (tmp_path / "mounts/link").symlink_to(volume)
    inode, parent_changed = volume.stat().st_ino, volume.parent.stat().st_mtime_ns
    train(*ONE_STEP, f"export.dir=mounts/{name}")
    assert (volume.stat().st_ino, volume.parent.stat().st_mtime_ns) == (inode, parent_changed)
    assert reference.load(volume).config.vocab_size == reference.VOCAB


@pytest.mark.parametrize("name", ["file", "file/below", "loop", "x" * 300], ids=lambda x: x[:10])
def test_a_place_that_cannot_take_an_export_is_refused_before_training(train, tmp_path, name):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    run = train(*ONE_STEP, f"export.dir={name}", status=2)
    assert "export.dir" in run.output and not (run.run_dir / "checkpoints").exists()
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "of_format_1"])
def test_another_runs_export_is_refused(train, tmp_path, is_old):
    theirs = train(*ONE_STEP, "run_dir=other", "optim.lr=0.1").run_dir / "hf"
    if is_old:
        as_first_release_recorded(theirs)
    before = contents(theirs)
    train(*ONE_STEP)
    for overrides in (ONE_STEP, ["trainer.max_steps=2"], ["task=export"]):
        assert "another run" in train(*overrides, f"export.dir={theirs}", status=2).output
    assert contents(theirs) == before


def test_a_finished_run_exports_again_if_its_model_is_not_the_one_asked_for(train):
    folder = train(*ONE_STEP).run_dir / "hf"
    train(*ONE_STEP, "export.dtype=bf16")
    assert {tensor.dtype for tensor in weights(folder).values()} == {torch.bfloat16}
    (folder / "model.safetensors").unlink()
    train(*ONE_STEP, "export.dtype=bf16")
    assert weights(folder)


def _after_first_shard(action):
    from nemo_like.models import export as writer

    save_file, pending = writer.save_file, [action]

    def save_and_act(*arguments, **options):
        save_file(*arguments, **options)
        if pending:
            pending.pop()()

    writer.save_file = save_and_act


def _meet(own_flag, awaited):
    """An export that the other one keeps out is not awaited for long."""
    own_flag.touch()
    deadline = time.monotonic() + 3
    while not awaited.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_overlapping_exports_leave_one_whole_model(train, tmp_path):
    train("trainer.max_steps=2", "checkpoint.every=1", "parallel.dp=1")
    first, second, folder = tmp_path / "first", tmp_path / "second", tmp_path / "out"
    jobs = []
    for step, flag, awaited in ((1, first, second), (2, second, folder)):
        pause = partial(_after_first_shard, partial(_meet, flag, awaited))
        overrides = [f"checkpoint.load={step}", "export.dir=out", SMALL_SHARDS]
        jobs.append(export(tmp_path, *overrides, prepare=pause))
        harness.wait_until(first.exists)
    for job in jobs:
        job.finish()
    torch.testing.assert_close(weights(folder), weights(tmp_path / "run/hf"), rtol=0, atol=0)


@pytest.mark.parametrize("shards", [[], [SMALL_SHARDS]], ids=["after_reading", "while_reading"])
def test_an_export_whose_checkpoint_is_pruned_fails(train, tmp_path, shards):
    checkpoint = train(*ONE_STEP).run_dir / "checkpoints/step-000001"
    prune = partial(_after_first_shard, partial(shutil.rmtree, checkpoint))
    assert (
        "was pruned" in export(tmp_path, "export.dir=out", *shards, prepare=prune).finish(1).output
    )
    assert not (tmp_path / "out").exists()


def set_saved_setting(checkpoint, key, value):
    state = json.loads((checkpoint / "state.json").read_text())
    state["settings"][key] = value
    (checkpoint / "state.json").write_text(json.dumps(state))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["crc32"]["state.json"] = zlib.crc32((checkpoint / "state.json").read_bytes())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("run", ["sft", "lora"])
def test_a_checkpoint_of_format_1_exports_its_prompt_and_a_portable_tokenizer(tmp_path, run):
    with tarfile.open(harness.ROOT / "tests/format_1/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    set_saved_setting(tmp_path / run / "checkpoints/step-000001", "data.system_prompt", "Be brief.")
    harness.start(tmp_path, "task=export", f"run_dir={run}", "model.name=model").finish()
    folder = tmp_path / run / "hf"
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    exported, source = map(AutoTokenizer.from_pretrained, (folder, tmp_path / "model"))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi?"}]
    assert exported.apply_chat_template(chat[1:]) == source.apply_chat_template(chat)
    assert exported("a b<|im_end|>").input_ids == source("a b<|im_end|>").input_ids
    assert weights(folder).keys() == weights(tmp_path / "model").keys()
