"""`task=plan`'s estimate against the peak of real GRPO runs, on models that are cheap to run."""

import ctypes
import json

import pytest

from nemo_like.runtime import hardware
from tests import reference
from tests.harness import layout, write_jsonl
from tests.simulated_gpu import state

# Its keys and values take 64 kB a token in fp32, and its matmuls are small.
WIDE_KEYS = {"num_hidden_layers": 8, "num_key_value_heads": 4, "head_dim": 256}
REWARD = "def varied(completion_ids, **_): return list(range(len(completion_ids)))"
M_MMAP_THRESHOLD = -3


def _return_freed_memory():
    """The peak is then that of the live tensors, without the heap's holes, which vary by chance."""
    hardware._keep_freed_memory = lambda: None
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)


@pytest.fixture
def estimate_and_peak(train, tmp_path):
    def measure(prompt_length, settings, prepare=None, **model):
        folder = reference.make_model(tmp_path / "model", max_position_embeddings=8192, **model)
        [row] = reference.make_rows([prompt_length])
        data = write_jsonl(tmp_path / "prompt.jsonl", [{"input_ids": row["input_ids"]}])
        (tmp_path / "reward.py").write_text(REWARD)
        options = ["algorithm=grpo", "algorithm.rewards=['reward.py:varied']", *layout(settings)]
        options += [f"model.name={folder}", f"data.train={data}", "packing.max_tokens=null"]
        planned = train(*options, "task=plan", "run_dir=plan")
        [stage] = json.loads((planned.run_dir / "estimates.json").read_text())["memory_gb"]
        return stage, train(*options, prepare=prepare).steps[0]["memory/peak_gb"]

    return measure


def test_a_group_too_large_for_the_cache_keeps_to_it_and_to_the_estimate(estimate_and_peak):
    """The whole group would take 2.9 GB. Half of the tokens end a completion."""
    settings = "algorithm.group_size=32 algorithm.max_new_tokens=1500 algorithm.kv_cache_gb=0.75"
    settings += " trainer.recompute=true device=cpu"
    stage, peak = estimate_and_peak(5, settings, **WIDE_KEYS, eos_token_id=list(range(50)))
    assert stage["total"] == pytest.approx(peak, rel=0.2) and peak < 1.5


def test_a_long_shared_prompt_is_held_once_and_keeps_to_the_estimate(estimate_and_peak, device):
    """A copy of its keys for each completion would take 1.2 GB in fp32."""
    settings = "algorithm.group_size=32 algorithm.max_new_tokens=4"
    settings += f" device={device} precision={'fp32' if device == 'cpu' else 'bf16'}"
    stage, peak = estimate_and_peak(600, settings, _return_freed_memory, **WIDE_KEYS)
    # The estimate leaves out cuBLAS's workspaces, which are larger than this whole model.
    workspaces = 0.13 if device == "cuda" and not state.device.installed else 0
    assert stage["total"] == pytest.approx(peak, rel=0.2, abs=workspaces) and peak < 0.8
