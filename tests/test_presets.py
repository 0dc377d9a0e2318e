"""The recipes for large models suit those models' shapes, and are estimated to fit their GPUs."""

import json

import pytest
from transformers import AutoConfig

from tests import harness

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
    config = harness.compose(f"experiment={name}")
    (tmp_path / "lengths").write_text(
        f"{LENGTHS[name] - config.algorithm.needs.new_tokens}\n" * config.trainer.batch_size
    )
    options = [f"experiment={name}", f"model.name={tmp_path}", "plan.lengths=lengths"]
    options += [f"parallel.dp={gpus // config.parallel.replica_size}", "partition.budget=0"]
    run = harness.start(tmp_path, "task=plan", "run_dir=run", *options).finish()
    stages = json.loads((run.run_dir / "estimates.json").read_text())["memory_gb"]
    assert max(stage["total"] for stage in stages) < 0.9 * 80, run.output
