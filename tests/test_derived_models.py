"""`model.add_tokens` and an adapter as `model.name`, as folders, against transformers and PEFT."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from nemo_like.cli.arguments import with_quotes
from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.export import write_adapter
from nemo_like.models.files import copy_files, edit_json, settings_files
from nemo_like.models.merging import Merger
from nemo_like.models.peft_export import peft_adapter
from nemo_like.models.source import open_model
from nemo_like.models.teacher import require_same_tokens
from nemo_like.models.tiny import byte_tokenizer
from nemo_like.servers.fleet import prepare_for_servers
from nemo_like.training.export_folder import check_contents
from nemo_like.training.inputs import load_corpus
from tests import reference, released
from tests.harness import compose, write_jsonl

KNOWN = 258  # The tokens of the byte tokenizer.
TOKENS = ["<|tool|>", "[END]", "${x} ü"]
IDS = torch.tensor([[5, 1, 30, 17, 2, 9, 40, 3, 3, 21]])
UNTIED = {"tie_word_embeddings": False}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PER_LAYER = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": KNOWN}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def make_base(folder, model_type="llama", **changes):
    reference.make_model(
        folder, model_type, **{"vocab_size": KNOWN, "num_hidden_layers": 2} | changes
    )
    byte_tokenizer().save_pretrained(folder)
    return folder


def opened(folder, weights=True, **settings):
    return open_model(
        ModelConfig(str(folder), **settings), folder.parent / "cache", weights=weights
    )


@pytest.fixture
def base_dir(tmp_path):
    return make_base(tmp_path / "base")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("qwen3", UNTIED | {"dtype": torch.bfloat16}),
        ("phi", UNTIED),  # Its head has a bias.
        ("gemma4_text", PER_LAYER | {"global_head_dim": 8}),
    ],
)
def test_the_tables_grow_as_transformers_resizes_them(tmp_path, model_type, changes):
    folder = make_base(tmp_path / "base", model_type, **changes)
    dtype = changes.get("dtype", torch.float32)
    expected = reference.load(folder, dtype)
    expected.resize_token_embeddings(KNOWN + 3)
    source = opened(folder, add_tokens=TOKENS)
    assert source.architecture.added_tokens == (258, 259, 260)
    assert source.architecture == opened(folder, weights=False, add_tokens=TOKENS).architecture
    grown = reference.load(source.folder, dtype).state_dict()
    torch.testing.assert_close(grown, expected.state_dict(), atol=5e-5, rtol=0.01)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": TOKENS})
    text = "a<|tool|> b [END]${x} ü<|im_end|>"
    for ours in (source.tokenizer(), AutoTokenizer.from_pretrained(source.folder)):
        assert ours.encode(text) == tokenizer.encode(text)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == "a b "
        assert set(TOKENS) <= set(ours.all_special_tokens)


def test_spare_rows_start_afresh_and_other_files_are_only_linked(tmp_path):
    model = reference.load(make_base(tmp_path / "whole", vocab_size=KNOWN + 6, **UNTIED))
    folder = tmp_path / "base"
    model.save_pretrained(folder, max_shard_size="30KB")
    byte_tokenizer().save_pretrained(folder)
    for path in folder.iterdir():
        path.chmod(0o400)
    source = opened(folder, add_tokens=["<|im_end|>", "<|tool|>", "x"])
    assert source.architecture.added_tokens == (257, 258, source.tokenizer().encode("x")[0])
    expected = model.state_dict()
    for name in (EMBEDDING, HEAD):
        expected[name][258] = expected[name].mean(0)
    torch.testing.assert_close(reference.load(source.folder).state_dict(), expected)
    own = [path for path in source.folder.glob("*.safetensors") if not path.is_symlink()]
    assert len(own) == 2 < len(source.weight_index.paths)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o400}


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v3"])
def test_a_tower_stays_and_the_copy_of_a_table_grows(tmp_path, model_type):
    folder = released.write_model(tmp_path / "base", model_type)
    copy = "model.layers.2.embed_tokens.weight"
    if model_type == "deepseek_v3":
        tensors = released.stored_tensors(released.add_mtp(folder))
        released.store(folder, tensors | {copy: tensors[EMBEDDING].clone()})
    byte_tokenizer().save_pretrained(folder)
    expected = released.load_whole(folder)
    expected.resize_token_embeddings(KNOWN + 3)
    source = opened(folder, add_tokens=TOKENS)
    grown = released.load_whole(source.folder).state_dict()
    torch.testing.assert_close(grown, expected.state_dict(), atol=1e-5, rtol=0)
    if model_type == "deepseek_v3":
        assert torch.equal(source.weights().read_stored(copy), grown[EMBEDDING])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["<a>", "<a>"], "'<a>' twice"),
        ([""], "'', which is no token"),
        (["\n"], "which is no token"),
        (["128000"], "text, not an id"),
        (["Ġ"], "own name for the text ' '"),
    ],
)
def test_a_bad_list_of_tokens_is_refused(base_dir, tokens, message):
    with pytest.raises(UserError, match=message):
        opened(base_dir, weights=False, add_tokens=tokens)


def test_the_data_cache_tells_lists_of_tokens_apart(base_dir, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "<a><b>"}])
    config = compose(f"data.train={rows}", f"cache_dir={tmp_path}/cache")
    for tokens, expected in [(["<a>", "<b>"], [258, 259]), (["<b>", "<a>"], [259, 258])]:
        corpus = load_corpus(config, opened(base_dir, weights=False, add_tokens=tokens))
        assert corpus.train.sample(0).input_ids[:2].tolist() == expected


def test_tokens_need_a_tokenizer_and_a_teacher_that_has_them(base_dir, model_dir, tmp_path):
    with pytest.raises(UserError, match="needs a tokenizer"):
        open_model(ModelConfig(str(model_dir), add_tokens=TOKENS), tmp_path, weights=False)
    student = opened(base_dir, add_tokens=TOKENS)
    with pytest.raises(UserError, match="First train it with the same list"):
        require_same_tokens(opened(base_dir), student)
    require_same_tokens(opened(student.folder), student)


def test_servers_that_the_job_does_not_start_cannot_have_its_tokens(base_dir):
    rollout = compose(
        "algorithm=grpo", "rollout=sglang", "rollout.urls=[http://127.0.0.1:1]"
    ).rollout
    with pytest.raises(UserError, match="Let the job start its own servers"):
        prepare_for_servers(rollout, opened(base_dir, weights=False, add_tokens=TOKENS))


def test_tokens_can_be_typed_without_quotes_of_their_own():
    typed = with_quotes('model.add_tokens=[<|tool|>,</tool>,"[END]"]')
    assert compose(typed).model.add_tokens == ["<|tool|>", "</tool>", "[END]"]


def make_adapter(folder, model, config):
    """Saves an adapter with random weights, and returns PEFT's model of it."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted


def lora(*targets, **settings):
    targets = list(targets or ["q_proj", "down_proj"])
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules=targets, **settings)


def assert_same_logits(source, adapted, load=reference.load):
    with torch.no_grad():
        logits = load(source.folder)(IDS).logits
        torch.testing.assert_close(logits, adapted(input_ids=IDS).logits, atol=5e-5, rtol=1e-5)


ADAPTERS = {
    "patterns": lora(use_rslora=True, rank_pattern={"q_proj": 3}, alpha_pattern={"down_proj": 1}),
    "dora": lora(use_dora=True),
    "tied head": lora("lm_head"),
    "tied embedding": lora("embed_tokens"),
    "both tied": lora("embed_tokens", "lm_head", ensure_weight_tying=True),
    "saved modules": lora(modules_to_save=["lm_head", "norm"]),
    "trained tokens": lora(trainable_token_indices=[1, 30]),
    "experts": lora("o_proj", target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_adapter_is_pefts_model(tmp_path, kind):
    model_type, changes = ("qwen3_moe", EXPERTS) if kind == "experts" else ("llama", {})
    base = make_base(tmp_path / "base", model_type, dtype=torch.bfloat16, **changes)
    adapted = make_adapter(tmp_path / "adapter", reference.load(base), ADAPTERS[kind])
    source = opened(tmp_path / "adapter")
    assert_same_logits(source, adapted)
    is_untied = kind in ("tied head", "tied embedding", "saved modules")
    assert source.architecture.tied == source.hf_config.tie_word_embeddings == (not is_untied)
    assert source.tokenizer().chat_template == byte_tokenizer().chat_template


@pytest.mark.parametrize(
    "settings", [{}, {"trainable_token_indices": [258]}, {"modules_to_save": ["embed_tokens"]}]
)
def test_an_adapter_brings_its_tokenizer_and_its_resized_tables(base_dir, tmp_path, settings):
    model, tokenizer = reference.load(base_dir), byte_tokenizer()
    tokenizer.add_tokens(["<|tool|>"])
    tokenizer.chat_template = "its own"
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    adapted = make_adapter(tmp_path / "adapter", model, lora(**settings))
    tokenizer.save_pretrained(tmp_path / "adapter")
    for weights in (False, True):
        source = opened(tmp_path / "adapter", weights)
        assert source.architecture.vocab == 264
        assert source.tokenizer().chat_template == "its own"
        assert source.tokenizer().encode("<|tool|>") == [258]
    assert_same_logits(source, adapted)
    assert opened(tmp_path / "adapter", add_tokens=["<a>"]).architecture.added_tokens == (259,)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("target", ["attention", "embedding", "head", "experts"])
def test_our_own_adapter_with_added_tokens_comes_back_as_we_merge_it(tmp_path, target, tied):
    model_type, changes = ("qwen3_moe", EXPERTS) if target == "experts" else ("llama", {})
    base = make_base(tmp_path / "base", model_type, tie_word_embeddings=tied, **changes)
    source = opened(base, add_tokens=TOKENS)
    model = source.architecture
    settings = LoraConfig(2, targets=[target], tokens=[5, *model.added_tokens])
    torch.manual_seed(0)
    shapes = adapter_shapes(model, settings)
    adapters = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    copy_files(source.folder, settings_files(source.folder), tmp_path / "hf")
    write_adapter(tmp_path / "hf", *peft_adapter(source, settings, adapters))

    back = opened(tmp_path / "hf/adapter")
    assert (back.architecture.vocab, back.architecture.tied) == (KNOWN + 3, tied)
    merger, before, after = Merger(model, settings), source.weights(), back.weights()
    for name in model.tensor_shapes():
        expected = merger.merge(name, before.read(name), adapters)
        torch.testing.assert_close(after.read(name), expected, atol=1e-6, rtol=0, msg=name)


def test_a_folder_in_the_way_of_an_exported_base_is_refused_before_training(base_dir, tmp_path):
    make_adapter(tmp_path / "tuned", reference.load(base_dir), lora())
    check_contents(tmp_path, "a run", None, opened(base_dir))
    with pytest.raises(UserError, match=r"base/config\.json was not written by an export"):
        check_contents(tmp_path, "a run", None, opened(tmp_path / "tuned"))


@pytest.mark.parametrize("load", [released.load_whole, reference.load])
def test_an_adapter_may_be_for_a_model_with_or_without_its_tower(tmp_path, load):
    base = released.write_model(tmp_path / "base", "qwen3_5")
    adapted = make_adapter(tmp_path / "adapter", load(base), lora())
    source = opened(tmp_path / "adapter")
    assert_same_logits(source, adapted, released.load_whole)
    assert bool(source.weight_index.placement.carried) == (load is released.load_whole)


@pytest.mark.parametrize(
    ("model_type", "quantise"),
    [("gpt_oss", released.quantise_mxfp4), ("qwen3", released.quantise_fp8)],
)
def test_a_quantised_base_is_dequantised(tmp_path, model_type, quantise):
    base = released.write_model(tmp_path / "base", model_type)
    adapted = make_adapter(tmp_path / "adapter", reference.load(quantise(base)), lora("q_proj"))
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    assert_same_logits(opened(tmp_path / "adapter"), adapted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone"}, "its base /gone cannot be opened.*adapter_config"),
        ({"base_model_name_or_path": "adapter"}, "is an adapter too"),
        ({"task_type": "SEQ_CLS"}, "task_type=SEQ_CLS"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "num_virtual_tokens=4"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"target_modules": ["q_proj"]}, r"down_proj\.lora_A\.weight has no place"),
        ({"target_modules": ["q_proj", "k_proj", "down_proj"]}, "it lacks .*k_proj"),
        ({"r": 3}, "PEFT cannot merge it.*size mismatch"),
        ({"use_future_scaling": True}, "use_future_scaling"),
    ],
)
def test_an_adapter_that_would_differ_is_refused(base_dir, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    make_adapter(tmp_path / "adapter", reference.load(base_dir), lora())
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "adapter")


def test_a_merge_follows_its_files_and_measures_what_bf16_loses(tmp_path):
    base, folder = make_base(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "adapter"
    make_adapter(folder, reference.load(base), lora())
    first = opened(folder)
    saved = first.fingerprint()
    assert first.share_lost_in_bf16() < 0.05
    assert opened(folder).folder == first.folder

    moved = shutil.copytree(base, tmp_path / "moved")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(moved))
    assert opened(folder).matches(saved)
    assert not opened(folder, add_tokens=["<a>"]).matches(saved)

    path = folder / "adapter_model.safetensors"
    save_file({name: tensor / 1000 for name, tensor in load_file(path).items()}, path)
    faint = opened(folder)
    assert not faint.matches(saved)
    assert faint.share_lost_in_bf16() > 0.9
    assert json.loads((faint.folder / "config.json").read_text())["dtype"] == "float32"
    assert_same_logits(faint, peft.PeftModel.from_pretrained(reference.load(base), folder))


def test_only_the_weights_need_peft(base_dir, tmp_path, monkeypatch):
    make_adapter(tmp_path / "adapter", reference.load(base_dir), lora())
    monkeypatch.setattr("nemo_like.models.adapter_folder.find_spec", lambda _: None)
    (base_dir / "model.safetensors").rename(tmp_path / "weights")
    assert opened(tmp_path / "adapter", weights=False).architecture.vocab == KNOWN
    (tmp_path / "weights").rename(base_dir / "model.safetensors")
    with pytest.raises(UserError, match="pip install peft"):
        opened(tmp_path / "adapter")
