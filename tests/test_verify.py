"""task=verify passes what is right and catches what is not."""

import pytest
import torch

from nemo_like.engine.decoding import patterns
from nemo_like.engine.layers import norm as layers
from tests import harness
from tests.harness import layout
from tests.reference import edit_config
from tests.test_families import make
from tests.test_grpo import grpo  # noqa: F401


@pytest.mark.parametrize(
    "settings",
    [
        "tp=2 pp=2 optim.weight_decay=0.1",
        "cp=2 precision=bf16",
        "tp=2 lora.rank=2 lora.tokens=[3,60]",
        "precision=bf16",
    ],
)
def test_a_right_layout_passes(train, device, settings):
    run = train("task=verify", f"device={device}", *layout(settings))
    assert run.output.count(" in model.") == 3 and "Verified" in run.output
    assert not run.run_dir.exists()


@pytest.mark.parametrize("settings", ["pp=2", "precision=bf16"])
def test_grpo_is_verified_on_its_own_rollouts(train, grpo, device, settings):  # noqa: F811
    options = ["task=verify", "algorithm.kl_coef=0.1", f"device={device}"]
    output = train(*grpo, *options, *layout(settings)).output
    assert output.count("sampled logprobs differ by") == 3 and "Verified" in output


@pytest.mark.gpu
def test_a_gpu_is_verified_in_fp32_and_in_the_precision_that_it_trains_in(train, cuda):
    output = train("task=verify", "device=cuda", "precision=auto", "parallel.dp=1").output
    assert output.count(" in model.") == 6 and output.count("Verified") == 1
    assert "in fp32 to 0.0001" in output and "in bf16 to 3 times what" in output


def test_in_bf16_the_reference_rounds_small_updates_away_as_the_job_does(train, tmp_path):
    folder = make("qwen3", tmp_path, dtype=torch.bfloat16)
    options = ["task=verify", f"model.name={folder}", "trainer.batch_size=16", "optim.lr=2e-5"]
    gains = []
    for precision in ("fp32", "bf16"):
        lines = train(*options, f"precision={precision}").output.splitlines()
        first, _, last = (float(line.split()[2]) for line in lines if " in model." in line)
        gains.append(first - last)
    assert 0 < gains[1] < gains[0] / 2


def _forget_the_prompts_values():
    attend = patterns.Prefill.attend

    def faulty(self, layer, *args):
        output = attend(self, layer, *args)
        self._cache.layers[layer].values.zero_()
        return output

    patterns.Prefill.attend = faulty


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_broken_kv_cache_fails(train, grpo, precision):  # noqa: F811
    options = ["task=verify", "verify.steps=1", f"precision={precision}"]
    output = train(*grpo, *options, prepare=_forget_the_prompts_values, status=1).output
    [line] = [line for line in output.splitlines() if "MISMATCH" in line]
    assert "sampled logprobs" in line and "Verified" not in output


def _forget_to_sum_the_norms_gradients():
    build = layers.RMSNorm.__init__

    def faulty(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.weight.sequence_parallel = False

    layers.RMSNorm.__init__ = faulty


def test_a_planted_gradient_fault_fails(train):
    options = ["task=verify", "verify.steps=1", "parallel.tp=2"]
    output = train(*options, prepare=_forget_to_sum_the_norms_gradients, status=1).output
    [line] = [line for line in output.splitlines() if "MISMATCH" in line]
    _, loss, plain_loss, *_ = line.split()
    assert "norm.weight" in line
    assert float(loss) == pytest.approx(float(plain_loss), rel=1e-5)  # The loss alone looks right.


def test_a_large_model_is_shrunk_from_its_config_alone(tmp_path):
    folder = make("moe", tmp_path)
    (folder / "model.safetensors").unlink()
    sizes = {"num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936, "head_dim": 128}
    edit_config(folder, **sizes, num_attention_heads=32, num_key_value_heads=4)
    options = ["task=verify", "verify.shrink=true", "model.router_aux_coef=0.1"]
    run = harness.start(tmp_path, *options, f"model.name={folder}", *layout("tp=2 pp=2 dp=64 ep=4"))
    assert "Shrunk to 3 layers and dp=2" in run.finish().output and "Verified" in run.output
