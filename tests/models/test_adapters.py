"""LoRA on transformers' layers: which layers get adapters, and that PEFT loads them."""

import json
import warnings
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.adapters import adapter_shapes, check_targets, initial_adapters
from nemo_like.models.merging import Merger
from nemo_like.models.peft_export import peft_adapter
from nemo_like.models.shrink import random_model, shrunk_config, write_random_model
from nemo_like.models.source import open_model
from nemo_like.models.structure import read_structure
from nemo_like.verify.plain_loading import load_plain_model
from scripts.model_types import tiny_models
from tests import harness, reference
from tests.harness import layout
from tests.models.small import TOWERS, save_small, small_config

TOKENS = [3, 300]
LORA = LoraConfig(rank=2, tokens=TOKENS)
IDS = torch.tensor([[5, 3, 17, 300, 9, 3, 41]])


def adapted(model_type, target):
    """The names within their layers of the modules that get an adapter."""
    model = read_structure(small_config(model_type))
    shapes = adapter_shapes(model, LoraConfig(rank=2, targets=[target]))
    return {name.split(".", 3)[3].partition(".lora_")[0] for name in shapes}


def within(module, names):
    return {f"{module}.{name}" for name in names.split()}


def test_mlp_is_the_dense_mlps_and_shared_experts():
    projections = "gate_proj up_proj down_proj"
    dense = within("mlp", projections)
    assert adapted("deepseek_v3", "mlp") == dense | within("mlp.shared_experts", projections)
    assert adapted("qwen3_next", "mlp") == within("mlp.shared_expert", projections)
    assert adapted("gemma4_text", "mlp") == dense
    assert adapted("gpt_oss", "mlp") == set()


def test_attention_includes_mixers_but_no_weight_that_a_kernel_may_read():
    attention = within("self_attn", "q_proj k_proj v_proj o_proj")
    delta_net = within("linear_attn", "in_proj_qkvz in_proj_ba out_proj")
    assert adapted("qwen3_next", "attention") == attention | delta_net
    assert adapted("jamba", "attention") == attention | within("mamba", "in_proj x_proj")


def test_an_adapter_on_the_head_does_not_hide_that_the_layers_get_none():
    gpt2 = read_structure(small_config("gpt2"))
    check_targets(gpt2, LoraConfig(rank=2, targets=["head"]))
    with pytest.raises(UserError, match="no plain linear layer"):
        check_targets(gpt2, LoraConfig(rank=2, targets=["attention", "mlp", "head"]))


def write_adapter(source, lora, adapters, folder):
    tensors, config = peft_adapter(source, lora, adapters)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "gpt_oss", "gemma3", "qwen3_5_moe", "nemotron_h", "phi", "laguna"]
)
@pytest.mark.parametrize(
    "more_targets", [[], ["experts", "embedding", "head"]], ids=["layers", "all"]
)
def test_peft_gives_the_merged_models_logits(model_type, more_targets, tmp_path):
    lora = replace(LORA, targets=LORA.targets + more_targets)
    folder = save_small(model_type, tmp_path / "base")
    source = open_model(
        ModelConfig(str(folder), implementation="transformers"), tmp_path, weights=True
    )
    shapes = adapter_shapes(source.architecture, lora)
    adapters = {name: torch.randn(shape) / 10 for name, shape in shapes.items()}
    merged = load_plain_model(source, torch.float32).requires_grad_(False)
    before = merged(IDS).logits
    merger = Merger(source.architecture, lora)
    for name, weight in merged.named_parameters():
        weight.copy_(merger.merge(name, weight, adapters))
    expected = merged(IDS).logits
    assert (expected - before).abs().max() > 0.05

    write_adapter(source, lora, adapters, tmp_path)
    auto_classes = [AutoModelForCausalLM]
    if model_type in TOWERS:
        auto_classes.append(AutoModelForImageTextToText)
    for auto_class in auto_classes:
        base = auto_class.from_pretrained(folder, attn_implementation="eager")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*unexpected adapter keys")  # The other class's.
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = PeftModel.from_pretrained(base, tmp_path, torch_device="cpu")
        factors = [name for name, _ in model.named_parameters() if ".lora_" in name]
        tied_copies = 2 if more_targets and source.architecture.tied else 0
        assert len(factors) == sum(".lora_" in name for name in shapes) + tied_copies
        torch.testing.assert_close(model(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # The other class's.
def test_a_text_config_that_has_no_auto_class_is_still_found_within_its_model(tmp_path):
    tiny_models.write_tiny_model("emu3", tmp_path)
    source = open_model(ModelConfig(str(tmp_path)), tmp_path, weights=True)
    whole = tiny_models.load_plain_model(tmp_path)
    plain = load_plain_model(source, torch.float32)
    torch.testing.assert_close(plain(IDS).logits, whole(IDS).logits, atol=1e-4, rtol=0)

    lora = LoraConfig(rank=2, targets=["embedding"])
    shapes = adapter_shapes(source.architecture, lora)
    write_adapter(source, lora, {name: torch.ones(size) for name, size in shapes.items()}, tmp_path)
    loaded = PeftModel.from_pretrained(whole, tmp_path, torch_device="cpu")
    assert loaded.get_input_embeddings().lora_embedding_A["default"].all()


@pytest.mark.parametrize("model_type", ["emu3", "mllama"])
def test_the_reference_has_the_weights_of_a_text_model_saved_alone(model_type, tmp_path):
    config = shrunk_config(tiny_models.default_config(model_type), layers=4, tp=1)
    write_random_model(config, tmp_path)
    source = open_model(ModelConfig(str(tmp_path)), tmp_path, weights=True)
    loaded = load_plain_model(source, torch.float32)
    torch.testing.assert_close(loaded.state_dict(), random_model(config, seed=0).state_dict())


def test_a_run_trains_as_peft_does_and_exports_both_forms(train, rows, tmp_path):
    folder = save_small("gemma3", tmp_path / "base")
    options = [f"model.name={folder}", "lora.rank=2", "lora.tokens=[3,60,300]"]
    run = train(*options, *layout("tp=2"))

    # The run's adapters begin as these.
    source = open_model(ModelConfig(str(folder)), tmp_path, weights=True)
    lora = LoraConfig(rank=2, tokens=[3, 60, 300])
    initial = initial_adapters(source, lora, seed=harness.compose().seed)
    write_adapter(source, lora, {name: initial.read(name) for name in initial.shapes}, tmp_path)
    expected = PeftModel.from_pretrained(reference.load(folder), tmp_path, is_trainable=True).eval()
    history = reference.train(expected, reference.in_batches(rows, 6), lr=1e-3)
    reference.assert_same_history(run.steps, history)

    merged = reference.load(run.run_dir / "hf")
    adapted = PeftModel.from_pretrained(reference.load(folder), run.run_dir / "hf" / "adapter")
    for model in (merged, adapted):
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, atol=1e-3, rtol=0)
