"""The recipes for large models suit those models' shapes, and are estimated to fit their GPUs."""

import json
import math

import pytest
from transformers import AutoConfig

from nemo_like.config.model import ModelConfig
from nemo_like.training.inputs import load_source
from tests import harness, released_configs

# Type, layers, hidden size, heads, KV heads, head size, MLP width, vocabulary; and the GPUs.
MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
RECIPES = {
    "qwen2_5_0_5b_grpo_gsm8k": (("qwen2", 24, 896, 14, 2, 64, 4864, 151936), 1),
    "qwen3_8b_sft_32k": (("qwen3", 36, 4096, 32, 8, 128, 12288, 151936), 8),
    "llama3_1_70b_sft": (("llama", 80, 8192, 64, 8, 128, 28672, 128256), 32),
    "qwen3_30b_a3b_sft": (("qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151936), 16),
}
# The length that each recipe is meant for.
LENGTHS = dict(zip(RECIPES, (1024, 32768, 8192, 4096), strict=True))
KEYS = ["num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"]
KEYS += ["head_dim", "intermediate_size", "vocab_size"]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_with_every_sample_at_full_length(name, tmp_path):
    (family, *sizes), gpus = RECIPES[name]
    shape = dict(zip(KEYS, sizes, strict=True), **(MOE if family == "qwen3_moe" else {}))
    AutoConfig.for_model(family, max_position_embeddings=32768, **shape).save_pretrained(tmp_path)
    assert planned_peak_gb(name, tmp_path, gpus, LENGTHS[name]) < 0.9 * 80


@pytest.mark.parametrize(
    ("name", "settings", "billions", "gpus", "length"),
    [
        ("qwen3_5_9b_sft", released_configs.QWEN3_5_9B, 8.95, 8, 8192),
        ("gpt_oss_20b_sft", released_configs.GPT_OSS_20B, 20.9, 8, 8192),
        ("deepseek_v3_sft", released_configs.DEEPSEEK_V3, 671, 256, 4096),
    ],
)
def test_a_recipe_for_transformers_layers_fits(name, settings, billions, gpus, length, tmp_path):
    released_configs.write_config(settings, tmp_path)
    model = load_source(ModelConfig(name=str(tmp_path)), None, weights=False).architecture
    parameters = sum(map(math.prod, model.tensor_shapes().values()))
    assert parameters == pytest.approx(billions * 1e9, rel=1e-3)
    assert planned_peak_gb(name, tmp_path, gpus, length) < 0.8 * 80


@pytest.mark.parametrize("name", ["qwen3_8b_grpo_16k", "qwen3_8b_grpo_16k_servers"])
def test_grpo_at_16k_fits_one_node_with_every_completion_at_full_length(name, tmp_path):
    (family, *sizes), _ = RECIPES["qwen3_8b_sft_32k"]
    shape = dict(zip(KEYS, sizes, strict=True))
    AutoConfig.for_model(family, max_position_embeddings=40960, **shape).save_pretrained(tmp_path)
    (tmp_path / "lengths").write_text("200\n2000\n" * 32)
    options = [f"experiment={name}", f"model.name={tmp_path}", "plan.lengths=lengths"]
    run = harness.start(tmp_path, "task=plan", "run_dir=run", "plan.gpus=8", *options).finish()
    found = json.loads((run.run_dir / "estimates.json").read_text())
    assert max(stage["total"] for stage in found["memory_gb"]) < 0.8 * 80
    assert found["time"]["gpus"] == 8 and found["time"]["decoding_at_once"] > 16
    assert "does not fit" not in run.output
    (step,) = json.loads((run.run_dir / "plan.json").read_text())["steps"]
    assert {length for rank in step for microbatch in rank for length in microbatch} == {16384}


def planned_peak_gb(name, tmp_path, gpus, length):
    config = harness.compose(f"experiment={name}")
    (tmp_path / "lengths").write_text(
        f"{length - config.algorithm.needs.new_tokens}\n" * config.trainer.batch_size
    )
    options = [f"experiment={name}", f"model.name={tmp_path}", "plan.lengths=lengths"]
    options += [f"parallel.dp={gpus // config.parallel.replica_size}", "partition.budget=0"]
    run = harness.start(tmp_path, "task=plan", "run_dir=run", *options).finish()
    stages = json.loads((run.run_dir / "estimates.json").read_text())["memory_gb"]
    return max(stage["total"] for stage in stages)
