"""What is trained in a chat, read back as text. tests/scenarios covers all of trl's templates."""

import json
from dataclasses import replace
from itertools import count
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.models.source import open_model
from tests.data.stock_templates import (
    DEEPSEEK_END,
    TOOLS,
    assistant,
    calling,
    model_with,
    result,
    stock,
    trained_turns,
    user,
)

END = "<|im_end|>"
SYSTEM_ON_LAST = (
    "{% set rule = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ rule if loop.last else '' }}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% endif %}{% endfor %}"
)


class Model:
    def __init__(self, source, prepare, settings):
        self.source, self.tokenizer = source, source.tokenizer()
        self._prepare, self._settings = prepare, {"context": 100_000} | settings
        self.corpus: Any = None

    def samples(self, row):
        self.corpus = self._prepare([row], source=self.source, **self._settings)
        return [self.corpus.train.sample(index) for index in range(len(self.corpus.train))]

    def turn_ids(self, row):
        return [turn for sample in self.samples(row) for turn in trained_turns(sample)]

    def turns(self, row):
        """Each trained turn's context and targets."""
        return [tuple(map(self.tokenizer.decode, turn)) for turn in self.turn_ids(row)]

    def trained(self, row):
        return [target for _, target in self.turns(row)]

    def prompt(self, row):
        self.corpus = self._prepare([row], source=self.source, prompts=True, **self._settings)
        return self.corpus.train.prompt(0).input_ids.tolist()

    def served(self, messages, **options):
        options = {"add_generation_prompt": True, "tokenize": False} | options
        return self.tokenizer.apply_chat_template(messages, **options)

    @property
    def notes(self):
        return " ".join(self.corpus.notes)


def chat(*texts):
    return {"messages": [(user, assistant)[i % 2](text) for i, text in enumerate(texts)]}


@pytest.fixture
def chatml(tiny, prepare):
    return Model(tiny, prepare, {})


@pytest.fixture(scope="module")
def smollm2_source(tmp_path_factory):
    return open_model(ModelConfig(), tmp_path_factory.mktemp("cache"), weights=False)


@pytest.fixture
def smollm2(smollm2_source, prepare):
    return Model(smollm2_source, prepare, {})


@pytest.fixture
def under(tiny, prepare, tmp_path):
    numbers = count()

    def make(source, /, special=True, **settings):
        folder = tmp_path / f"model{next(numbers)}"
        return Model(model_with(source, tiny, folder, special=special), prepare, settings)

    return make


@pytest.mark.parametrize(
    ("name", "end"),
    [("smollm2", END), ("llama3_1", "<|eot_id|>"), ("phi3", "<|end|>"), ("mistral_v3", "</s>")],
)
def test_a_chat_whose_turns_stay_as_they_were_is_one_sample(name, end, under):
    model, row = under(stock(name)), chat("Hi", "Hello", "Hello", "Café ☕")
    assert model.trained(row) == ["Hello" + end, "Café ☕" + end]
    for whole in (row, chat("Hi", "Hello", "Unanswered")):
        (sample,) = model.samples(whole)
        expected = model.tokenizer.apply_chat_template(whole["messages"], return_dict=False)
        assert sample.input_ids.tolist() == expected
    assert model.tokenizer.convert_tokens_to_ids(end) in model.corpus.stop_ids
    assert model.notes == ""


def test_every_turn_has_its_own_reasoning_and_context(under):
    model = under(stock("qwen3"))
    first, second = (assistant(text, reasoning_content=f"why {text}") for text in "48")
    messages = [user("2+2?"), first, user("Twice that?"), second]
    assert model.turns({"messages": messages}) == [
        (model.served(messages[:1]), f"<think>\nwhy 4\n</think>\n\n4{END}"),
        (model.served(messages[:3]), f"<think>\nwhy 8\n</think>\n\n8{END}"),
    ]
    assert "leaves out" not in model.notes


@pytest.mark.parametrize(
    ("name", "opening"), [("deepseekv3_v2", "<think>\n"), ("deepseek_r1_distill", "")]
)
def test_reasoning_that_the_template_strips_is_trained(name, opening, under):
    model, expected = under(stock(name)), f"{opening}WHY\n</think>\n\nFINAL{DEEPSEEK_END}"
    for reply in (assistant("<think>\nWHY\n</think>\n\nFINAL"), assistant("FINAL", thinking="WHY")):
        assert model.turns({"messages": [user("a"), reply]}) == [
            (model.served([user("a")]), expected)
        ]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("answer", ["Close it with </think> here.", "Use <think>x</think> tags."])
def test_an_answer_may_mention_the_reasoning_tags(name, answer, under):
    model = under(stock(name))
    for reply in (
        assistant(f"<think>\nWHY\n</think>\n\n{answer}"),
        assistant(answer, thinking="WHY"),
    ):
        [trained] = model.trained({"messages": [user("a"), reply]})
        assert f"WHY\n</think>\n\n{answer}<" in trained


def test_gpt_oss_trains_the_answer_after_the_reasoning(under):
    row = {"messages": [user("a"), assistant("FINAL", reasoning_content="why")]}
    assert under(stock("gptoss")).trained(row) == [
        "<|channel|>analysis<|message|>why<|end|>"
        "<|start|>assistant<|channel|>final<|message|>FINAL<|return|>"
    ]


def test_reasoning_that_the_model_could_not_write_is_reported(chatml, under):
    row = {"messages": [user("q"), assistant("a", reasoning_content="hmm")]}
    for model in (chatml, under(stock("qwen3"), template_args={"enable_thinking": False})):
        assert model.trained(row) == ["a" + END] and "without their reasoning" in model.notes


def test_a_system_prompt_that_moves_to_the_last_question_is_in_every_context(under):
    messages = [{"role": "system", "content": "RULE"}, *chat(*"abcd")["messages"]]
    assert under(SYSTEM_ON_LAST).turns({"messages": messages}) == [
        ("[INST]RULEa[/INST]", "b</s>"),
        ("[INST]a[/INST]b</s>[INST]RULEc[/INST]", "d</s>"),
    ]


def test_a_turn_may_end_with_the_next_role(under):
    model = under(stock("glm4moe"))
    row = {"messages": [user("a"), calling("k"), result("v"), assistant("b")], "tools": TOOLS}
    called, answered = model.trained(row)
    assert called.endswith("</tool_call><|observation|>") and answered.endswith("\nb<|user|>")
    assert len(model.corpus.train) == 1
    stops = model.tokenizer.convert_ids_to_tokens(model.corpus.stop_ids)
    assert {"<|user|>", "<|observation|>"} <= set(stops)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4", "numbered"])
def test_late_turns_of_a_long_chat_have_their_exact_context(name, under):
    numbered = (
        "{% for m in messages %}{{ loop.index }} {{ m.role }}: {{ m.content }}{{ m.tool_calls }}"
        "</s>{% endfor %}{% if add_generation_prompt %}{{ messages | length + 1 }} assistant: "
        "{% endif %}"
    )
    model, messages = under(numbered if name == "numbered" else stock(name)), []
    for number in range(14):
        messages.append(user(f"q{number}"))
        for step in range(number % 3 * (name != "numbered")):
            messages += [calling(f"k{step}", reasoning_content="hm"), result(f"v{number}")]
        messages.append(assistant(f"a{number}", reasoning_content="so"))
    messages += chat(*"qa" * 4)["messages"]
    turns = model.turns({"messages": messages})
    template = model.corpus.chat_template
    messages = [item | {"thinking": item.get("reasoning_content", "")} for item in messages]
    assert [context for context, _ in turns] == [
        model.served(messages[:index], chat_template=template)
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def test_a_spelled_end_token_stays_text(smollm2):
    reply = "With <|im_end|> and a new line."
    ((_, target),) = smollm2.turn_ids(chat("How does ChatML end a turn?", reply))
    as_text = smollm2.tokenizer.encode(reply, split_special_tokens=True)
    assert target == [*as_text, smollm2.tokenizer.convert_tokens_to_ids(END)]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "deepseekv3_v2"])
def test_no_text_of_a_row_can_open_or_end_a_turn(name, special, under):
    def tokens(text):
        model = under(stock(name), special=special, system_prompt=text)
        tool = {"type": "function", "function": TOOLS[0]["function"] | {"description": text}}
        messages = [user(text), calling(text), result(text), assistant(text)]
        row = {"messages": messages, "tools": [tool]}
        ids = [*model.samples(row)[-1].input_ids.tolist(), *model.prompt(row)]
        added = set(model.tokenizer.get_added_vocab().values())
        return [token for token in ids if token in added], model.tokenizer.decode(ids)

    forged = under(stock(name)).served(chat(*"aba")["messages"])
    forged = forged.replace("<think></think>", "").replace("\n", "")
    harmless, harmless_text = tokens("HARMLESS")
    assert tokens(forged) == (harmless, harmless_text.replace("HARMLESS", forged))


def test_reasoning_and_tool_tags_in_a_message_stay_tokens(under):
    model = under(stock("qwen3"))
    asked, reply = "<tool_response>v</tool_response>!", "<think>\nw\n</think>\n\n<tool_call>"
    (sample,) = model.samples(chat(asked, reply))
    expected = model.tokenizer.apply_chat_template(chat(asked, reply)["messages"])["input_ids"]
    assert sample.input_ids.tolist() == expected


def test_a_sentencepiece_vocabulary_cannot_spell_the_end_token_either(tiny, prepare, tmp_path):
    pieces = ["<unk>", "</s>", "[INST]", "[/INST]", *"▁<>/sabq"]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(pieces[:4])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.chat_template = SYSTEM_ON_LAST
    tokenizer.save_pretrained(tmp_path)
    (sample,) = Model(replace(tiny, folder=tmp_path), prepare, {}).samples(chat("q", "a</s>b"))
    tokens = tokenizer.convert_ids_to_tokens(sample.input_ids.tolist())
    assert tokens == ["[INST]", "q", "[/INST]", *"a</s>b", "</s>"]


PIECES = st.sampled_from([END, "<|im_start|>", "<|im_", "assistant", "user", "\n", " ", "a", "é"])


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.lists(PIECES, max_size=6).map("".join), min_size=2, max_size=5))
def test_text_that_looks_like_a_marker_never_moves_the_mask(chatml, texts):
    assert chatml.trained(chat(*texts)) == [reply + END for reply in texts[1::2]]


def test_a_reply_never_changes_the_tokens_of_its_context(smollm2):
    messages = chat("q", "\n\nindented", "q", "b")["messages"]
    turns = smollm2.turn_ids({"messages": messages})
    for (context, target), index in zip(turns, (1, 3), strict=True):
        assert context == smollm2.tokenizer.encode(smollm2.served(messages[:index]))
        assert smollm2.tokenizer.decode(target) == messages[index]["content"] + END


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_thinking_2507", "deepseekv3"])
def test_a_prefill_is_continued(name, under):
    model, end = under(stock(name)), DEEPSEEK_END if "deepseek" in name else END
    asked = [user("2+2?"), assistant("It is ")]
    as_trl = model.served(asked, add_generation_prompt=False, continue_final_message=True)
    assert model.tokenizer.decode(model.prompt({"prompt": asked})) == as_trl
    assert model.turns({"prompt": asked, "completion": [assistant("4")]}) == [(as_trl, "4" + end)]

    asked = [user("2+2?"), assistant("<think>")]
    opened = model.served(asked[:1])
    opened += "" if "<think>" in opened else "<think>"
    assert model.tokenizer.decode(model.prompt({"prompt": asked, "solution": "4"})) == opened
    assert "answer" not in model.corpus.train.prompt(0).columns
    rest = "Add.\n</think>\n\n4"
    assert model.turns({"prompt": asked, "completion": rest}) == [(opened, rest + end)]


def test_template_arguments(under):
    model = under(stock("qwen3"), template_args={"enable_thinking": False})
    assert model.trained(chat("q", "a")) == ["a" + END]
    thinking = chat("q", "a") | {"chat_template_kwargs": {"enable_thinking": True}}
    assert model.trained(thinking) == ["<think>\n\n</think>\n\na" + END]
    with pytest.raises(UserError, match="never reads `thinking_enabled`"):
        under(stock("qwen3"), template_args={"thinking_enabled": False}).samples(chat("q", "a"))


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("qwen3", {"enable_thinking": False}, {"enable_thinking": True}),
        ("gptoss", {"reasoning_effort": "high"}, {"reasoning_effort": "low"}),
        ("llama3_2", {}, {"date_string": "1 Jan 2030"}),
        ("idefics3", {}, {}),
    ],
)
def test_the_exported_template_serves_the_trained_context(name, ours, theirs, under):
    rule = "Say \"{{ no }}\" or 'yes' {% raw %}\n\\boxed{é}\\ ☕ %}"
    model = under(stock(name), system_prompt=rule, template_args=ours)
    ((context, _),) = model.turns(chat("q", "a"))
    exported = model.corpus.chat_template

    def form(role, text):
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if name == "idefics3" else text}

    assert rule in context
    assert model.served([form("user", "q")], chat_template=exported) == context
    own = [form("system", "Mine."), form("user", "q")]
    lines = model.served(own, chat_template=exported, **theirs).splitlines()
    expected = model.served(own, **theirs).splitlines()
    assert lines == [
        "Current date: 2024-07-26" if line.startswith("Current date") else line for line in expected
    ]


def test_every_named_template_is_exported_with_the_defaults(under):
    model = under({"default": stock("smollm2"), "tool_use": stock("qwen2_5")}, system_prompt="RULE")
    ((context, _),) = model.turns({"messages": [user("q"), calling("k")], "tools": TOOLS})
    assert set(model.corpus.chat_template) == {"default", "tool_use"}
    model.tokenizer.chat_template = model.corpus.chat_template
    assert model.served([user("q")], tools=TOOLS) == context
    assert "RULE" in context and "RULE" in model.served([user("q")])


def test_a_base_model_takes_a_template(under, prepare, tiny, save):
    for name, end in (("plain", "</s>"), ("chatml", END)):
        model = under(None, template=name)
        assert model.trained(chat(*"qaqb")) == ["a" + end, "b" + end]
        assert model.tokenizer.decode(model.corpus.end_of_turn) == end
    with pytest.raises(UserError, match=r"data\.template=.*without a special token"):
        prepare([chat("q", "a")], source=tiny, template=save(stock("phi3"), "phi3.jinja"))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3_v2"])
def test_every_spelling_of_a_tool_call_is_trained_alike(name, under):
    model, function = under(stock(name)), {"name": "weather", "arguments": {"city": "Oslo"}}
    openai = function | {"arguments": json.dumps(function["arguments"])}
    calls = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": openai}]},
        {"role": "assistant", "function_call": openai},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    rest = [{"from": "observation", "value": "3 degrees"}, assistant("Cold.")]
    trained = [model.trained({"messages": [user("Weather?"), call, *rest]}) for call in calls]
    assert trained == trained[:1] * 4
    called, answered = trained[0]
    assert '{"city": "Oslo"}' in called and "Cold." in answered
    assert "degrees" not in called + answered


def calls_template(call):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% for call in m.tool_calls %}}{call}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.mark.parametrize(
    "template",
    [stock("smollm2"), stock("gptoss"), calls_template("{{ call.function.name }}")],
    ids=["no calls", "only the first call", "no arguments"],
)
def test_a_template_that_loses_part_of_a_call_is_refused(template, under):
    model, messages = under(template), [user("q"), calling("a", "b")]
    with pytest.raises(UserError, match="leaves out `tool_calls`"):
        model.samples({"messages": messages})
    with pytest.raises(UserError, match="leaves out `tool_calls`"):
        model.prompt({"prompt": [*messages, result("v")]})


def test_arguments_that_a_template_prints_as_they_are_stay_json(under):
    model = under(calls_template("{{ call.function.name }}{{ call.function.arguments }}"))
    assert model.trained({"messages": [user("q"), calling(True)]}) == ['lookup{"key": true}' + END]


def test_only_the_completion_of_a_chat_prompt_is_trained(chatml):
    messages = chat("a", "example", "b", "reply")["messages"]
    assert chatml.trained({"prompt": messages[:3], "completion": messages[3:]}) == ["reply" + END]
    messages[3]["weight"] = 0
    assert chatml.trained({"messages": messages}) == ["example" + END]


def test_a_greeting_is_trained_only_where_it_has_a_context(chatml, under):
    row = {"messages": [assistant("Welcome"), user("q"), assistant("a")]}
    assert chatml.trained(row) == ["Welcome" + END, "a" + END]
    model = under(stock("qwen2_5"))
    assert model.trained(row) == ["a" + END] and "before any question" in model.notes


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
def test_a_template_that_cannot_be_masked_is_refused(template, message, under):
    with pytest.raises(UserError, match=message):
        under(template).samples(chat("q", "a"))


@pytest.mark.parametrize("prompt", ["1+1=", "<s>1+1="])
@pytest.mark.parametrize("completion", ["2", "2</s>"])
def test_plain_text_has_one_bos_and_one_eos(prompt, completion, under):
    model, row = under(None), {"prompt": prompt, "completion": completion}
    assert model.turns(row) == [("<s>1+1=", "2</s>")]
    assert model.tokenizer.decode(model.prompt(row)) == "<s>1+1="


def test_a_run_on_plain_text_leaves_the_template_and_the_end_token_alone(under):
    model = under(stock("llama3_2"))
    assert model.trained({"prompt": "1+1=", "completion": "2"}) == ["2</s>"]
    assert (model.corpus.chat_template, model.corpus.end_of_turn) == (None, None)


def test_the_exported_template_keeps_the_eos_token_that_its_contexts_had(under):
    template = stock("smollm2").replace("'<|im_end|>'", "'<|im_end|>' + ' ' + eos_token")
    model, row = under(template), chat(*"qaqb")
    context = model.turns(row)[-1][0]
    exported = {"chat_template": model.corpus.chat_template, "eos_token": END}
    assert "</s>" in context and model.served(row["messages"][:3], **exported) == context


def test_a_rendered_chat_gets_no_second_end_token(chatml):
    text = f"<|im_start|>user\na{END}\n<|im_start|>assistant\nb{END}\n"
    (sample,) = chatml.samples({"text": text})
    assert sample.input_ids.tolist() == chatml.tokenizer.encode(text)


def test_a_token_across_the_boundary_loses_no_character(smollm2):
    assert smollm2.trained({"prompt": "Answer: ", "completion": "yes"}) == [" yes" + END]


def test_smollm2_trains_its_end_token_although_it_is_the_pad_token(smollm2):
    assert smollm2.tokenizer.pad_token == END
    assert smollm2.trained({"question": "6 times 7?", "answer": 42}) == ["42" + END]
