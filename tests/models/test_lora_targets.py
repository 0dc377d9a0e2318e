"""LoRA on the LM head, the embedding and experts, against PEFT."""

import json
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch.func import functional_call

from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.engine.state.whole_weights import WholeWeights
from nemo_like.estimate.parameters import count_parameters
from nemo_like.models.adapters import adapter_shapes, initial_adapters
from nemo_like.models.merging import Merger
from nemo_like.models.peft_export import peft_adapter
from nemo_like.models.source import open_model
from tests import harness, reference
from tests.harness import assemble, each_on_ranks, layout, own_pieces
from tests.models.families import ADAMW, BATCHES
from tests.models.test_adapters import write_adapter
from tests.test_derived_models import EXPERTS, make_base, opened
from tests.test_generation import GREEDY, PROMPTS, generate_each, tokens_of
from tests.test_packing_and_loss import as_samples

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")

ROWS = [row for batch in BATCHES for row in batch]
PAD = ROWS[1]["input_ids"][3]  # Its lookup gives its own row no gradient.
TOKENS = sorted({PAD, 50, 51, ROWS[1]["input_ids"][-1]})  # At TP=2 the split lies after 50.
EVERYTHING = LoraConfig(3, 5.0, ["attention", "experts", "embedding", "head"], TOKENS)
UNTIED = {"tie_word_embeddings": False}
NEW_TOKENS = 2


def only(*targets, rank=2, tokens=()):
    return LoraConfig(rank, None, list(targets), list(tokens))


def as_overrides(lora):
    return [f"lora.{key}={json.dumps(value)}" for key, value in vars(lora).items()]


class PeftTraining(torch.nn.Module):
    """PEFT's model, with the two things added that PEFT can load but not train.

    It shares no gradient between tied factors, and trains no rows of a table that has factors.
    """

    def __init__(self, source, lora, initial, place):
        super().__init__()
        place.mkdir()
        write_adapter(source, replace(lora, tokens=[]), initial, place)
        base = reference.load(source.folder)
        self.is_tied = base.config.tie_word_embeddings
        self.tokens = torch.tensor(lora.tokens).long()
        self.trainable_tokens = torch.nn.ParameterDict()
        if lora.tokens:
            self.trainable_tokens["embed_tokens"] = base.model.embed_tokens.weight[self.tokens]
        if lora.tokens and not self.is_tied:
            self.trainable_tokens["lm_head"] = base.lm_head.weight[self.tokens]
        peft = PeftModel.from_pretrained(base, place, torch_device="cpu", is_trainable=True)
        self.model = peft.get_base_model().eval()
        if self.is_tied:
            self.model.lm_head.requires_grad_(False)

    def forward(self, ids):
        weights = {}
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            module = name.removeprefix("model.").removesuffix(".weight").removesuffix(".base_layer")
            if module in ("embed_tokens", "lm_head") and len(self.tokens):
                rows = self.trainable_tokens["embed_tokens" if self.is_tied else module]
                weights[name] = weight.index_copy(0, self.tokens, rows)
        embedding = self.model.model.embed_tokens
        if self.is_tied and hasattr(embedding, "lora_embedding_A"):
            weights["lm_head.lora_A.default.weight"] = embedding.lora_embedding_B["default"].T
            weights["lm_head.lora_B.default.weight"] = embedding.lora_embedding_A["default"].T
        return functional_call(self.model, weights, ids, tie_weights=False)

    def gradients(self):
        """By the names in PEFT's file, and the rows by their table."""
        gradients = {table: rows.grad for table, rows in self.trainable_tokens.items()}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                gradients[name.replace(".default", "")] = weight.grad
        return gradients


def in_pefts_terms(source, lora, tensors):
    converted, config = peft_adapter(source, replace(lora, tokens=[]), tensors)
    if config.get("ensure_weight_tying"):
        del converted["lm_head.lora_A.weight"], converted["lm_head.lora_B.weight"]
    for name, rows in tensors.items():
        if "trainable_tokens" in name:
            converted[name.split(".")[-3]] = rows
    return converted


def all_logprobs(model, rows):
    return torch.cat([reference.logprobs(model, row) for row in rows]).detach()


def greedy(model):
    completions = []
    for prompt in PROMPTS:
        ids = list(prompt)
        for _ in range(NEW_TOKENS):
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        completions.append([ids[len(prompt) :]])
    return completions


def _train(engine):
    from nemo_like.engine.layers import lm_head

    lm_head.vocabulary_blocks = lambda _, rows: [
        slice(at, min(at + 20, rows)) for at in range(0, rows, 20)
    ]
    model, setup = engine.model, engine.model.setup
    result = {"initial": own_pieces(engine, "weight"), "steps": [], "gradients": []}
    for batch in BATCHES:
        result["steps"].append(engine.sft_step(as_samples(batch), ADAMW["lr"]))
        result["gradients"].append(own_pieces(engine, "grad"))
    result["off"] = engine.logprobs(as_samples(BATCHES[0]), reference=True).numpy()
    sampling = replace(GREEDY, max_new_tokens=NEW_TOKENS, stop_ids=frozenset())
    [result["greedy"]] = generate_each([(1, sampling)], engine)

    weights = WholeWeights(setup.source, setup.lora, model.parameter_mappings, model.topology)
    result["sent"] = {}
    for bucket in weights.buckets(6000, only_trained=True):
        for name, tensor in bucket.items():
            if not tensor.is_meta:
                result["sent"][name] = tensor.cpu().numpy().copy()

    trained = [one.parameter for one in model.parameter_mappings if one.parameter.requires_grad]
    counts = count_parameters(engine.config, setup.source.architecture)[engine.topology.pp.rank()]
    result["sizes"] = counts.trained, sum(weight.numel() for weight in trained)
    return result


def with_sent_weights(folder, sent):
    stored = load_file(folder / "model.safetensors")
    assert sent.keys() < stored.keys()
    stored |= {name: torch.from_numpy(values) for name, values in sent.items()}
    model = reference.load(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return type(model).from_pretrained(None, config=model.config, state_dict=stored, **options)


def assert_equals_peft(by_rank, source, lora, place):
    result = by_rank[0]
    model = PeftTraining(source, lora, assemble(one["initial"] for one in by_rank), place)
    before = all_logprobs(reference.load(source.folder), BATCHES[0])
    history, with_gradient = [], set()
    for index, step in enumerate(reference.each_step(model, BATCHES, **ADAMW)):
        history.append(step)
        ours = assemble(one["gradients"][index] for one in by_rank)
        reference.assert_same_tensors(in_pefts_terms(source, lora, ours), model.gradients(), 2e-4)
        with_gradient.update(name for name, one in model.gradients().items() if one.any())
    assert with_gradient == model.gradients().keys()
    reference.assert_same_history(result["steps"], history)

    torch.testing.assert_close(torch.tensor(result["off"]), before, atol=1e-4, rtol=0)
    assert tokens_of(result["greedy"]) == greedy(model)
    after = all_logprobs(model, BATCHES[0])
    assert (after - before).abs().max() > 2e-3
    served = with_sent_weights(source.folder, result["sent"])
    torch.testing.assert_close(all_logprobs(served, BATCHES[0]), after, atol=1e-4, rtol=0)
    if "attention" not in lora.targets:  # The estimate leaves out how TP splits those adapters.
        for estimated, real in (one["sizes"] for one in by_rank):
            assert estimated == pytest.approx(real, rel=0.01)


# For each layout: the model, changes to its config, the adapters, and whose layers run it.
WITH_TP = {
    "tied": ("qwen3_moe", {}, EVERYTHING, "megatron"),
    "transposed experts": ("gpt_oss", {}, EVERYTHING, "transformers"),
    "scaled": ("gemma4_moe", {}, only("head", "experts", tokens=TOKENS), "transformers"),
}
WITH_CP = {
    "untied": ("qwen3_moe", UNTIED, only("experts", "head", rank=8, tokens=TOKENS), "megatron"),
    "a dense layer": ("deepseek_v3", {}, only("experts", "embedding"), "transformers"),
}
INTERLEAVED = {
    "tied": ("llama", {}, only("embedding", tokens=TOKENS), "megatron"),
    "nothing on the last stage": ("llama", UNTIED, only("embedding"), "megatron"),
    "nothing on the first stage": ("llama", UNTIED, only("head"), "transformers"),
}


@pytest.mark.parametrize(
    ("settings", "cases"),
    [
        ("tp=2 pp=2 ep=2", WITH_TP),
        ("cp=2 ep=2 trainer.recompute=true", WITH_CP),
        ("pp=2 vpp=2 dp=2", INTERLEAVED),
    ],
    ids=["tp", "cp", "interleaved"],
)
def test_gradients_decoding_and_sent_weights_equal_peft(
    base, family, tmp_path, device, settings, cases
):
    jobs, sources = {}, {}
    for case, (name, changes, lora, implementation) in cases.items():
        model = family(name, pad_token_id=PAD, **changes)
        options = [f"model.implementation={implementation}", f"device={device}", *layout(settings)]
        jobs[case] = [*base, *model.overrides, *as_overrides(lora), *options]
        config = ModelConfig(str(model.folder), implementation=implementation)
        sources[case] = open_model(config, tmp_path, weights=True)
    for case, by_rank in each_on_ranks(_train, jobs).items():
        print(f"Comparing {case}.")
        assert_equals_peft(by_rank, sources[case], cases[case][2], tmp_path / case)


def test_a_run_resumes_with_other_layers_and_exports_both_forms(train, family, tmp_path):
    tied = family("qwen3_moe", pad_token_id=PAD)
    options = [*tied.overrides, *as_overrides(EVERYTHING), "export.shard_gb=1e-5"]
    train(*options, *layout("tp=2 ep=2"), "trainer.stop_after=2")
    run = train(*options, "model.implementation=transformers")

    source = open_model(ModelConfig(str(tied.folder)), tmp_path, weights=True)
    initial = initial_adapters(source, EVERYTHING, harness.compose().seed)
    tensors = {name: initial.read(name) for name in initial.shapes}
    model = PeftTraining(source, EVERYTHING, tensors, tmp_path / "initial")
    reference.assert_same_history(run.steps, reference.train(model, BATCHES, **ADAMW))

    merged = reference.load(run.run_dir / "hf")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    adapter = run.run_dir / "hf" / "adapter"
    adapted = PeftModel.from_pretrained(reference.load(tied.folder), adapter, torch_device="cpu")
    expected = all_logprobs(model, ROWS)
    as_model_name = open_model(ModelConfig(str(adapter)), tmp_path / "cache", weights=True)
    for exported in (merged, adapted, reference.load(as_model_name.folder)):
        torch.testing.assert_close(all_logprobs(exported, ROWS), expected, atol=1e-3, rtol=0)


def test_verify_passes_distillation_through_an_adapted_head(train, family, distill):
    tied = family("qwen3_moe", pad_token_id=PAD)
    options = [*tied.overrides, *distill, *as_overrides(EVERYTHING)]
    train("task=verify", *options, *layout("tp=2"))


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("target", ["embedding", "head"])
def test_an_adapter_with_added_tokens_is_the_merged_model(tmp_path, target, is_tied):
    folder = make_base(tmp_path / "base", "qwen3_moe", tie_word_embeddings=is_tied, **EXPERTS)
    source = opened(folder, add_tokens=["<a>", "<b>"])
    lora = only("experts", target, tokens=[7, *source.architecture.added_tokens])
    torch.manual_seed(0)
    shapes = adapter_shapes(source.architecture, lora)
    adapters = {name: torch.randn(shape) / 10 for name, shape in shapes.items()}
    merged = reference.load(source.folder).requires_grad_(False)
    merger = Merger(source.architecture, lora)
    for name, weight in merged.named_parameters():
        weight.copy_(merger.merge(name, weight, adapters))
    ids = torch.tensor([[5, *lora.tokens, 9]])

    place = tmp_path / "adapter"
    source.tokenizer().save_pretrained(place)
    write_adapter(source, lora, adapters, place)
    as_model_name = opened(place)
    assert as_model_name.architecture.tied == is_tied
    in_peft = AutoPeftModelForCausalLM.from_pretrained(place)
    for model in (in_peft, reference.load(as_model_name.folder)):
        torch.testing.assert_close(model(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_new_adapters_have_pefts_distributions(family, tmp_path):
    from peft import LoraConfig as PeftConfig
    from peft import get_peft_model

    folder = family("gpt_oss", pad_token_id=PAD).folder
    source = open_model(ModelConfig(str(folder)), tmp_path, weights=True)
    lora = only("experts", "embedding", "head", rank=16)
    initial = initial_adapters(source, lora, seed=0)
    ours = in_pefts_terms(source, lora, {name: initial.read(name) for name in initial.shapes})

    torch.manual_seed(0)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = PeftConfig(r=16, target_modules=["embed_tokens", "lm_head"], target_parameters=stacks)
    theirs = {}
    for name, weight in get_peft_model(reference.load(folder), config).named_parameters():
        if weight.requires_grad:
            theirs[name.removeprefix("base_model.model.").replace(".default", "")] = weight
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        assert ours[name].shape == weight.shape
        assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.15), name


@pytest.mark.parametrize(
    ("targets", "message"),
    [("[attention,experts]", "no routed experts"), ("[lm_head]", "embedding, head")],
)
def test_a_target_that_the_model_lacks_is_refused(train, targets, message):
    assert message in train("lora.rank=2", f"lora.targets={targets}", status=2).output
