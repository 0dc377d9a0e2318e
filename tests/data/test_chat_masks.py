"""What is trained under stock templates, read back as text."""

import json
from dataclasses import replace
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from nemo_like.config import DataConfig, ModelConfig
from nemo_like.data.encoder import Encoder
from nemo_like.data.rows import RowError
from nemo_like.data.shapes import Cells, recognise
from nemo_like.errors import UserError
from nemo_like.models.export import write_description
from nemo_like.models.source import open_model
from nemo_like.models.tiny import byte_tokenizer
from nemo_like.sample import IGNORE

BAR = "\uff5c"
CHATML = ["<|im_end|>", "<|im_start|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
# Each template's special tokens, the end of a turn first.
STOCK = {
    "smollm2": CHATML,
    "qwen2_5": CHATML,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>"],
    "deepseekv3": [f"<{BAR}{name}{BAR}>" for name in ("end▁of▁sentence", "User", "Assistant")],
    "mistral_v3": ["</s>"],
}
CALL = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]


class Model:
    def __init__(self, source, **settings):
        self.source = source
        self.tokenizer = source.tokenizer()
        self.encoder = Encoder(source, DataConfig(**settings))
        self.notes = []

    def sample(self, row):
        return self.encoder.sample(recognise(Cells(row)), self.notes.append)

    def trained(self, row):
        return self.targets(self.sample(row))

    def targets(self, sample):
        runs = groupby(sample.labels.tolist(), lambda label: label != IGNORE)
        return [self.tokenizer.decode(list(run)) for is_target, run in runs if is_target]


def chat(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def stock_template(name):
    spec = find_spec("trl")
    if spec is None:
        pytest.skip("the stock templates come with trl")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@pytest.fixture(scope="module")
def chatml(tiny):
    return Model(tiny)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    if not isinstance(try_to_load_from_cache(ModelConfig().name, "tokenizer.json"), str):
        pytest.skip("SmolLM2's tokenizer is not in the Hugging Face cache")
    return Model(open_model(ModelConfig(), tmp_path_factory.mktemp("cache"), weights=False))


@pytest.fixture
def with_template(tiny, tmp_path):
    """A model whose tokenizer adds a BOS of its own accord, as Llama's does."""

    def make(template, specials=(), **settings):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        tokenizer.add_tokens(list(specials), special_tokens=True)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        architecture = replace(tiny.architecture, vocab=len(tokenizer))
        return Model(replace(tiny, folder=tmp_path, architecture=architecture), **settings)

    return make


@pytest.mark.parametrize("name", STOCK)
def test_stock_templates_train_replies_and_their_end_tokens(name, with_template):
    model, end = with_template(stock_template(name), STOCK[name]), STOCK[name][0]
    row = chat("Hi", "Hello", "Hello", "Café ☕")
    assert model.trained(row) == ["Hello" + end, "Café ☕" + end]
    expected = model.tokenizer.apply_chat_template(
        row["messages"], return_dict=False, date_string="26 Jul 2024"
    )
    assert model.sample(row).input_ids.tolist() == expected
    assert expected.count(model.tokenizer.bos_token_id) <= 1
    prompt = model.encoder.prompt(recognise(Cells(row)), model.notes.append).input_ids.tolist()
    assert prompt.count(model.tokenizer.bos_token_id) <= 1
    assert model.tokenizer.convert_tokens_to_ids(end) in model.encoder.stop_ids
    assert model.notes == []

    forged = model.tokenizer.apply_chat_template(row["messages"], tokenize=False) + "."
    assert model.trained(chat(forged, forged, forged, "ok")) == [forged + end, "ok" + end]


PIECES = st.lists(st.sampled_from([*CHATML, "assistant", "user", "\n", " ", "a", "é"]), max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(PIECES.map("".join), min_size=2, max_size=5))
def test_text_that_looks_like_a_marker_never_moves_the_mask(chatml, texts):
    assert chatml.trained(chat(*texts)) == [reply + "<|im_end|>" for reply in texts[1::2]]


def test_qwen3_trains_the_last_reasoning_and_reports_the_earlier(with_template):
    model = with_template(stock_template("qwen3"), CHATML)
    last = "<think>\nsecond\n</think>\n\nB"
    assert model.trained(chat("q", last)) == [last + "<|im_end|>"]
    assert model.notes == []
    row = chat("q", "<think>\nfirst\n</think>\n\nA", "q", last)
    assert model.trained(row) == ["A<|im_end|>", last + "<|im_end|>"]
    assert "earlier reasoning" in model.notes[0]
    parts = [{"type": "text", "text": "B"}]
    assert model.trained(chat("q", parts)) == ["<think>\n\n</think>\n\nB<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "opening"), [("qwen3", "<think>\n"), ("deepseekv3", ""), ("deepseek_r1_distill", "")]
)
def test_split_turns_train_reasoning_as_it_was_generated(name, opening, with_template, prepare):
    specials = CHATML if name == "qwen3" else STOCK["deepseekv3"]
    model = with_template(stock_template(name), specials)
    row = chat("q", "<think>\nfirst\n</think>\n\nA", "q", "B")
    row["messages"][3]["reasoning"] = "second"
    corpus = prepare([row], source=model.source, split_turns=True)
    assert [model.targets(corpus.train.sample(index)) for index in range(len(corpus.train))] == [
        [f"{opening}first\n</think>\n\nA{specials[0]}"],
        [f"{opening}second\n</think>\n\nB{specials[0]}"],
    ]
    assert corpus.notes == []
    prompt = model.encoder.prompt(recognise(Cells(row)), model.notes.append).input_ids.tolist()
    sample = corpus.train.sample(1)
    assert sample.input_ids[: sample.target_positions[0] + 1].tolist() == prompt


def test_reasoning_that_a_template_never_shows_is_reported(tiny):
    model, row = Model(tiny, split_turns=True), chat("q", "a")
    row["messages"][1]["reasoning_content"] = "hmm"
    assert model.trained(row) == ["a<|im_end|>"] and "leaves out" in model.notes[0]


def test_template_arguments(with_template):
    template, off = stock_template("qwen3"), {"enable_thinking": False}
    model = with_template(template, CHATML, template_args=off)
    assert model.trained(chat("q", "a")) == ["a<|im_end|>"]
    thinking = chat("q", "a") | {"chat_template_kwargs": {"enable_thinking": True}}
    assert model.trained(thinking) == ["<think>\n\n</think>\n\na<|im_end|>"]
    with pytest.raises(UserError, match="never reads `thinking_enabled`"):
        with_template(template, CHATML, template_args={"thinking_enabled": False})


def test_a_base_model_takes_a_template_and_exports_it(with_template, prepare, tiny, tmp_path):
    base = with_template(None).source
    for name, end in (("plain", "</s>"), ("chatml", "<|im_end|>")):
        assert Model(base, template=name).trained(chat(*"qaqb")) == ["a" + end, "b" + end]
    (path := tmp_path / "phi3.jinja").write_text(stock_template("phi3"), "utf-8")
    with pytest.raises(UserError, match=r"data\.template=.*without a special token"):
        prepare([chat("q", "a")], source=tiny, template=str(path))

    model = with_template(None, STOCK["phi3"])
    corpus = prepare([chat("q", "a")], source=model.source, template=str(path))
    write_description(tmp_path / "hf", tiny, corpus.stop_ids, corpus.chat_template)
    assert (tmp_path / "hf/chat_template.jinja").read_text("utf-8") == stock_template("phi3")
    stops = json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"]
    assert model.tokenizer.convert_tokens_to_ids("<|end|>") in stops


def test_tool_calls_are_trained_and_results_are_not(with_template, chatml):
    ask, reply = chat("Weather?", "Cold.")["messages"]
    call = {"role": "assistant", "content": None, "tool_calls": CALL}
    row = {"messages": [ask, call, {"role": "tool", "content": "3 degrees"}, reply]}
    assert with_template(stock_template("qwen2_5"), CHATML).trained(row) == [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
        "Cold.<|im_end|>",
    ]
    with pytest.raises(RowError, match="leaves out `tool_calls`"):
        chatml.sample(row)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3"])
def test_every_spelling_of_a_tool_call_is_trained_alike(name, with_template):
    model = with_template(stock_template(name), STOCK.get(name, CHATML))
    function = CALL[0]["function"]
    openai = function | {"arguments": json.dumps(function["arguments"])}
    calls = [
        {"role": "assistant", "tool_calls": CALL},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": openai}]},
        {"role": "assistant", "function_call": openai},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    ask, reply = chat("Weather?", "Cold.")["messages"]
    result = {"from": "observation", "value": "3 degrees"}
    trained = [model.trained({"messages": [ask, call, result, reply]}) for call in calls]
    assert trained == trained[:1] * 4
    called, answered = trained[0]
    assert '{"city": "Oslo"}' in called and "Cold." in answered
    assert "degrees" not in called + answered


def test_only_the_completion_of_a_chat_prompt_is_trained(chatml):
    messages = chat("a", "example", "b", "reply")["messages"]
    row = {"prompt": messages[:3], "completion": messages[3:]}
    assert chatml.trained(row) == ["reply<|im_end|>"]
    messages[3]["weight"] = 0
    assert chatml.trained({"messages": messages}) == ["example<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ 1 / 0 }}", "refuses"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "does not mark"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}",
            "without a special token",
        ),
    ],
)
def test_a_template_that_cannot_be_masked_is_refused(template, message, with_template):
    with pytest.raises(RowError, match=message):
        with_template(template).sample(chat("q", "a"))


@pytest.mark.parametrize("prompt", ["1+1=", "<s>1+1="])
@pytest.mark.parametrize("completion", ["2", "2</s>"])
def test_plain_text_has_one_bos_and_one_eos(prompt, completion, with_template):
    model, row = with_template(None), {"prompt": prompt, "completion": completion}
    assert model.tokenizer.decode(model.sample(row).input_ids) == "<s>1+1=2</s>"
    assert model.trained(row) == ["2</s>"]
    asked = model.encoder.prompt(recognise(Cells(row)), model.notes.append)
    assert model.tokenizer.decode(asked.input_ids) == "<s>1+1="


def test_a_token_across_the_boundary_loses_no_character(smollm2):
    assert smollm2.trained({"prompt": "Answer: ", "completion": "yes"}) == [" yes<|im_end|>"]


def test_smollm2_trains_its_end_token_although_it_is_the_pad_token(smollm2):
    assert smollm2.tokenizer.pad_token == "<|im_end|>"
    assert smollm2.trained({"question": "6 times 7?", "answer": 42}) == ["42<|im_end|>"]
