"""Opening a model's folder: its settings, tied weights, tokenizer and fingerprint."""

import io
import json
import os
import resource
import shutil
import stat
import tomllib
from contextlib import contextmanager

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.source import open_model
from tests import reference
from tests.harness import ROOT
from tests.reference import edit_config

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TEXTS = ["the cat sat on the mat , and ran", "def f(x):\n    return x + 12\n\n1. café"]
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture
def folder(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


def opened(folder, **settings):
    config = ModelConfig(str(folder), **settings)
    return open_model(config, folder.parent / "cache", weights=True)


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ({"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights=other"),
        ({"per_layer_config": {"1": {"intermediate_size": 16}}}, "per_layer_config"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ({"model_type": "mistral", "layer_types": [FULL] * 4 + [SLIDING]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": [FULL] * 4 + [SLIDING]}, "layer_types"),
    ],
)
def test_a_setting_that_megatrons_layers_do_not_follow_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        opened(folder, implementation="megatron")


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral", "layer_types": [FULL] * 5, "sliding_window": 2},
        {"is_causal": True, "hidden_act": "swish", "per_layer_config": {}},
    ],
)
def test_a_setting_that_changes_nothing_is_accepted(folder, model_dir, changes):
    edit_config(folder, **changes)
    ids = torch.arange(9)[None]
    logits = [reference.load(one)(ids).logits for one in (folder, model_dir)]
    torch.testing.assert_close(*logits)
    assert opened(folder).architecture == opened(model_dir).architecture


@pytest.mark.parametrize("stored", ["head alone", "own head", "both in other dtypes"])
def test_tied_embeddings_are_read_as_transformers_reads_them(folder, stored):
    with edited_tensors(folder) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].bfloat16()
        tensors[EMBEDDING] = tensors[HEAD].float()
        if stored == "head alone":
            del tensors[EMBEDDING]
        elif stored == "own head":
            tensors[HEAD][-1] += 1
    source, model = opened(folder), reference.load(folder)
    assert source.architecture.tied == (model.lm_head.weight is model.model.embed_tokens.weight)
    for name in source.architecture.tensor_shapes():
        assert torch.equal(source.weights().read(name).float(), model.state_dict()[name])
    assert source.matches(source.fingerprint())


def test_the_fingerprint_covers_the_last_byte_and_the_settings(folder):
    seen = {opened(folder).fingerprint()}
    with edited_tensors(folder) as tensors:
        tensors[EMBEDDING].view(torch.uint8)[-1, -4] ^= 1
    seen.add(opened(folder).fingerprint())
    edit_config(folder, num_attention_heads=8, num_key_value_heads=4, head_dim=4)  # Same shapes.
    seen.add(opened(folder).fingerprint())
    assert len(seen) == 3


def test_the_fingerprint_ignores_sharding_and_place(folder, tmp_path):
    reference.load(folder).save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert opened(tmp_path / "shards").matches(opened(folder).fingerprint())


def test_a_file_is_hashed_again_only_after_it_is_written_to(folder, monkeypatch):
    monkeypatch.setattr("nemo_like.storage.file_memo.SETTLED_S", -1)
    saved, path = opened(folder).fingerprint(), folder / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.delattr(os, "pread")
        assert opened(folder).matches(saved)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` does.
    assert not opened(folder).matches(saved)


def test_a_fingerprint_of_format_1_still_matches(tmp_path, model_dir):
    saved = "e97cd1b69d1894edcd2b1a661e708f32ba1be93a2103af00c382c76fa9f544c8"
    assert open_model(ModelConfig("tiny"), tmp_path, weights=True).matches(saved)
    assert not opened(model_dir).matches(saved)


def byte_level_tokenizer(folder, **settings):
    """As deepseek-coder's: it splits digits off, and its class is not the one that it names."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>", "<|endoftext|>"], show_progress=False)
    core.train_from_iterator(TEXTS, trainer)
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return core


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "GPT2Tokenizer"])
def test_the_ids_are_those_of_tokenizer_json(folder, model_type, declared):
    settings = {"eos_token": "</s>", "clean_up_tokenization_spaces": True}
    core = byte_level_tokenizer(folder, tokenizer_class=declared, **settings)
    edit_config(folder, model_type=model_type)
    tokenizer = open_model(ModelConfig(str(folder)), folder, weights=False).tokenizer()
    for text in TEXTS:
        assert tokenizer.encode(text) == core.encode(text).ids
        assert tokenizer.decode(core.encode(text).ids) == text
    assert len(tokenizer) == core.get_vocab_size()


def test_special_tokens_that_only_the_class_names_are_kept(folder):
    byte_level_tokenizer(folder, tokenizer_class="GPT2Tokenizer")
    assert opened(folder).tokenizer().eos_token_id == 1


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("llama", "bpe", None),
        ("llama", "bpe", {"tokenizer_class": "LlamaTokenizer"}),
        ("mistral", "bpe", {"tokenizer_class": "LlamaTokenizer"}),
        pytest.param(
            *("llama", "unigram", {"tokenizer_class": "LlamaTokenizer"}),
            marks=pytest.mark.xfail(
                transformers.__version__.startswith("5.17."),
                reason="no class of this version converts it rightly, so it is refused",
                raises=UserError,
            ),
        ),
    ],
)
def test_a_sentencepiece_model_is_enough(folder, family, kind, settings):
    reference.make_model(folder, family, sliding_window=None)
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=proto,
        model_type=kind,
        hard_vocab_limit=False,
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    own = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    tokenizer = opened(folder).tokenizer()
    for text in [*TEXTS, "naïve  ☃"]:
        assert tokenizer.encode(text, add_special_tokens=False) == own.encode(text)
        assert tokenizer.decode(own.encode(text)) == text
    assert tokenizer.eos_token_id == own.eos_id()
    installed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "sentencepiece" in str(installed) and "protobuf" in str(installed)


@pytest.mark.parametrize(
    ("removed", "message"),
    [([], "a whole model too"), (["model.safetensors"], r"no adapter_model\.safetensors")],
)
def test_an_adapter_needs_its_own_weights_and_no_others(folder, removed, message):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    for name in removed:
        (folder / name).unlink()
    with pytest.raises(UserError, match=message):
        opened(folder)


def test_a_revision_of_a_folder_is_refused(folder):
    with pytest.raises(UserError, match=r"model\.revision=v2 .* is a local model"):
        opened(folder, revision="v2")


@pytest.mark.parametrize("room", [0, 2000, 100_000])  # For the config, and the tokenizer too.
def test_the_tiny_model_on_a_full_disk_gets_a_message(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match=r"model=tiny cannot be written .* set cache_dir"):
            open_model(ModelConfig("tiny"), tmp_path, weights=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert open_model(ModelConfig("tiny"), tmp_path, weights=True).tokenizer() is not None


def test_others_can_read_the_tiny_model(tmp_path):
    umask = os.umask(0o022)
    try:
        folder = open_model(ModelConfig("tiny"), tmp_path, weights=True).folder
    finally:
        os.umask(umask)
    assert all(path.stat().st_mode & stat.S_IROTH for path in [folder, *folder.iterdir()])
