"""The weights that a server is sent are those of the model's own files, from every layout."""

import pytest
import torch
from safetensors.torch import load_file

from nemo_like.engine.state.whole_weights import WholeWeights
from tests import reference
from tests.harness import each_on_ranks, layout, on_ranks
from tests.models.families import BATCHES
from tests.test_packing_and_loss import as_samples

BUCKET_BYTES = 6000


def _buckets(engine, only_trained=False):
    model = engine.model
    setup = model.setup
    weights = WholeWeights(setup.source, setup.lora, model.parameter_mappings, model.topology)
    model.prepare_inference()
    buckets = list(weights.buckets(BUCKET_BYTES, only_trained))
    if torch.distributed.get_rank():
        assert all(tensor.is_meta for bucket in buckets for tensor in bucket.values())
        return None
    return [{name: one.cpu().numpy().copy() for name, one in bucket.items()} for bucket in buckets]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["qwen3_moe", "deepseek_v3", "gpt_oss", "mixtral"], "tp=2 pp=2 ep=2"),
        (["qwen3_moe", "qwen3_5_moe_text"], "pp=2 vpp=2 dp=2 ep=2"),
    ],
)
def test_buckets_hold_each_stored_tensor_once(base, family, device, names, settings):
    options = [f"device={device}", *layout(settings)]
    jobs = {name: [*base, *family(name).overrides, *options] for name in names}
    for name, (buckets, *_) in each_on_ranks(_buckets, jobs).items():
        stored = load_file(family(name).folder / "model.safetensors")
        sent = [item for bucket in buckets for item in bucket.items()]
        # The bias that balances DeepSeek's experts is never trained.
        assert sorted(key for key, _ in sent) == sorted(k for k in stored if "e_score" not in k)
        for key, values in sent:
            assert torch.equal(torch.from_numpy(values), stored[key]), (name, key)
        for bucket in buckets:
            assert len(bucket) == 1 or sum(one.nbytes for one in bucket.values()) <= BUCKET_BYTES


def _after_a_step_of_lora(engine):
    engine.sft_step(as_samples(BATCHES[0]), lr=1e-2)
    return _buckets(engine, only_trained=True), engine.logprobs(as_samples(BATCHES[0])).numpy()


@pytest.mark.parametrize("implementation", ["megatron", "transformers"])
def test_adapters_are_merged_and_frozen_tensors_left_out(base, family, device, implementation):
    llama = family("llama")
    options = ["lora.rank=2", "lora.targets=[attention]", "lora.tokens=[3,70]", f"device={device}"]
    options += [f"model.implementation={implementation}", *layout("tp=2 pp=2")]
    (buckets, logprobs), *_ = on_ranks(_after_a_step_of_lora, *base, *llama.overrides, *options)
    sent = {name: torch.from_numpy(one) for bucket in buckets for name, one in bucket.items()}
    assert all("self_attn" in name or "embed_tokens" in name for name in sent)
    model = reference.load(llama.folder)
    before = torch.cat([reference.logprobs(model, row) for row in BATCHES[0]])
    model.load_state_dict(sent, strict=False)
    merged = torch.cat([reference.logprobs(model, row) for row in BATCHES[0]])
    torch.testing.assert_close(merged, torch.from_numpy(logprobs), rtol=0, atol=1e-4)
    assert (merged - before).abs().max() > 0.1
