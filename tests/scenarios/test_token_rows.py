"""The rows of the embedding and the LM head that LoRA trains for `lora.tokens`, against PEFT."""

import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.models.source import open_model
from tests import reference
from tests.harness import assemble, layout, on_ranks, own_pieces
from tests.test_families import make
from tests.test_generation import GREEDY, generate_each, greedy_reference, tokens_of
from tests.test_packing_and_loss import as_samples

# 7 is the pad token. At TP=2 the split lies after 50, and at TP=4 the last rank has no token.
TOKENS = [7, 9, 50, 51]
LORA = LoraConfig(rank=4, tokens=TOKENS)
OVERRIDES = ["lora.rank=4", "lora.tokens=[7,9,50,51]", "optim.weight_decay=0.1"]
LR = 2e-3


def with_tokens(rows):
    """Every other token is one of the trained ones."""
    for row in rows:
        ids, labels = list(row["input_ids"]), list(row["labels"])
        for at in range(0, len(ids), 2):
            ids[at] = TOKENS[ids[at] % len(TOKENS)]
            labels[at] = -100 if labels[at] == -100 else ids[at]
        yield {"input_ids": ids, "labels": labels}


BATCHES = reference.in_batches(list(with_tokens(reference.make_rows([9, 30, 14, 41] * 3))), 4)


def _train(engine):
    from nemo_like.engine.layers import lm_head

    lm_head.vocabulary_blocks = lambda _, rows: [
        slice(at, min(at + 9, rows)) for at in range(0, rows, 9)
    ]
    initial, steps = own_pieces(engine, "weight"), []
    for samples in map(as_samples, BATCHES):
        steps.append(engine.sft_step(samples, lr=LR))
    off = engine.logprobs(as_samples(BATCHES[0]), reference=True).numpy()
    [greedy] = generate_each([(1, GREEDY)], engine)
    return initial, own_pieces(engine, "weight"), steps, off, greedy


def in_peft(folder, adapters, place, lora=LORA):
    from nemo_like.models.peft_export import peft_adapter

    source = open_model(ModelConfig(str(folder)), place, weights=True)
    tensors, config = peft_adapter(source, lora, adapters)
    place.mkdir()
    (place / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(tensors, place / "adapter_model.safetensors")
    options = {"torch_device": "cpu", "is_trainable": True}
    return PeftModel.from_pretrained(reference.load(folder), place, **options)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", "dp=1"),
        ("llama2", "tp=4 sp=false"),
        ("llama3", "tp=2 pp=2 vpp=2 dp=2 trainer.recompute=true"),
        ("llama2", "pp=2 cp=2"),
        ("llama3", "pp=2 precision=bf16"),
    ],
)
def test_training_decoding_and_the_reference_equal_peft(base, tmp_path, device, name, settings):
    folder = make(name, tmp_path)
    options = [f"model.name={folder}", f"device={device}", *OVERRIDES, *layout(settings)]
    initial, trained, steps, off, greedy = zip(*on_ranks(_train, *base, *options), strict=True)
    model = in_peft(folder, assemble(initial), tmp_path / "initial")
    history = reference.train(model, BATCHES, LR, weight_decay=0.1)
    in_bf16 = "bf16" in settings
    reference.assert_same_history(steps[0], history, 3e-2 if in_bf16 else 1e-4)
    ours = in_peft(folder, assemble(trained), tmp_path / "trained")
    rows = [
        {key: value for key, value in one.named_parameters() if "trainable_tokens" in key}
        for one in (ours, model)
    ]
    assert len(rows[0]) == (1 if name == "llama3" else 2)
    reference.assert_same_tensors(*rows, tolerance=5e-2 if in_bf16 else 1e-4)
    expected = torch.cat([reference.logprobs(reference.load(folder), row) for row in BATCHES[0]])
    torch.testing.assert_close(
        torch.tensor(off[0]), expected, atol=0.15 if in_bf16 else 1e-4, rtol=0
    )
    if not in_bf16:
        assert tokens_of(greedy[0]) == greedy_reference(model)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("head", ["tied", "untied", "untied against its config"])
@pytest.mark.parametrize("target", ["mlp", "embedding", "head"])
def test_peft_and_the_merge_give_the_same_model(tmp_path, head, target):
    from nemo_like.models.adapters import adapter_shapes
    from nemo_like.models.merging import Merger

    lora = replace(LORA, targets=["attention", target])
    folder = make("llama3" if head == "tied" else "llama2", tmp_path)
    reference.edit_config(folder, tie_word_embeddings=head != "untied")
    architecture = open_model(ModelConfig(str(folder)), tmp_path, weights=True).architecture
    shapes = adapter_shapes(architecture, lora)
    adapters = {name: torch.randn(shape) / 10 for name, shape in shapes.items()}
    model = reference.load(folder)
    for name, weight in load_file(folder / "model.safetensors").items():
        merged = Merger(architecture, lora).merge(name, weight, adapters)
        model.get_parameter(name).data.copy_(merged)
    if target == "mlp":
        assert torch.equal(model.lm_head.weight[TOKENS], adapters[list(shapes)[-1]])
    ids = torch.tensor([BATCHES[0][1]["input_ids"]])
    logits = in_peft(folder, adapters, tmp_path / "adapter", lora)(ids).logits
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-4, rtol=0)
