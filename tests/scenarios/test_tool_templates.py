"""Calls and replies in each of trl's chat templates, against the template's own rendering."""

import json
from dataclasses import replace

import pytest
from transformers import AutoConfig
from trl.chat_template_utils import add_response_schema

from nemo_like.config.data import DataConfig
from nemo_like.config.model import ModelConfig
from nemo_like.data.chat.tool_replies import ToolReply
from nemo_like.errors import UserError
from nemo_like.models.source import open_model
from nemo_like.rollout.episodes.chat import EpisodeChat
from nemo_like.sample import Prompt
from tests.data.stock_templates import TOOLS, calling, model_with, result, stock, user

JSON_FORM = ["qwen2_5", "qwen3", "qwen3_thinking_2507", "llama3_1"]
OTHER_FORMS = ["gptoss", "glm4_7", "gemma4", "qwen3_5_think", "deepseekv3_v5_training"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return open_model(ModelConfig("tiny"), tmp_path_factory.mktemp("cache"), weights=False)


def chat_of(name, tiny, folder):
    source = model_with(stock(name), tiny, folder)
    tokenizer = source.tokenizer()
    if name in OTHER_FORMS:
        add_response_schema(tokenizer).save_pretrained(folder)
    return EpisodeChat(source, DataConfig(), TOOLS), tokenizer


@pytest.mark.parametrize("name", JSON_FORM + OTHER_FORMS)
def test_a_call_is_read_and_its_reply_is_what_the_template_writes(name, tiny, tmp_path):
    chat, tokenizer = chat_of(name, tiny, tmp_path)
    messages = [user("ASK"), calling("KEY", content=""), result("GOT") | {"name": "lookup"}]
    whole = tokenizer.apply_chat_template(
        messages, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    reply = chat.replies.encode([ToolReply("lookup", "GOT")], {}, True, 999).tolist()
    assert whole[-len(reply) :] == reply and whole[-len(reply) - 1] in chat.stop_ids

    prompt = chat.with_observation(Prompt(None, [user("AS")], {}), "K", 9999).input_ids.tolist()
    start = next(n for n in range(len(prompt), 0, -1) if whole[:n] == prompt[:n])
    message, [call] = chat.parser.parse(whole[:start], whole[start : -len(reply)])
    assert (call.name, call.arguments, call.problem) == ("lookup", {"key": "KEY"}, None)
    assert message["tool_calls"][0]["function"] == messages[1]["tool_calls"][0]["function"]


@pytest.mark.parametrize("name", JSON_FORM + OTHER_FORMS)
def test_a_reply_that_spells_every_added_token_holds_none(name, tiny, tmp_path):
    chat, tokenizer = chat_of(name, tiny, tmp_path)
    added = tokenizer.get_added_vocab()

    def markup(text):
        ids = chat.replies.encode([ToolReply("lookup", text)] * 2, {}, True, 99_999).tolist()
        return [token for token in ids if token in added.values()]

    assert markup("".join(added)) == markup("GOT")


def test_a_turn_that_a_stop_string_ended_is_closed_for_the_model(tiny, tmp_path):
    chat, tokenizer = chat_of("qwen2_5", tiny, tmp_path)
    ids = chat.replies.encode([ToolReply("lookup", "GOT")], {}, False, 999)
    assert tokenizer.decode(ids).startswith("<|im_end|>\n<|im_start|>user\n<tool_response>\nGOT")


def test_another_form_needs_a_response_template_or_a_type_that_transformers_knows(tiny, tmp_path):
    source = model_with(stock("qwen3_5_think"), tiny, tmp_path)
    with pytest.raises(UserError, match=r"<function=find>.*algorithm\.response_template"):
        EpisodeChat(source, DataConfig(), TOOLS)
    known = replace(source, hf_config=AutoConfig.for_model("qwen3_5_text"))
    path = tmp_path / "calls.json"
    path.write_text(json.dumps(add_response_schema(source.tokenizer()).response_template))
    turn = "</think><tool_call>\n<function=lookup>\n<parameter=key>\n7\n</parameter>\n</function>\n"
    texts = "<|im_start|>assistant\n<think>\n", turn + "</tool_call><|im_end|>"
    ids = [source.tokenizer().encode(text, add_special_tokens=False) for text in texts]
    for model, file in ((known, None), (source, str(path))):
        _, [call] = EpisodeChat(model, DataConfig(), TOOLS, file).parser.parse(*ids)
        assert (call.name, call.arguments) == ("lookup", {"key": "7"})
    path.write_text("[]")
    with pytest.raises(UserError, match=r"algorithm\.response_template=.*cannot be used"):
        EpisodeChat(source, DataConfig(), TOOLS, str(path))


def test_a_template_without_replies_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"cannot use tools: .* Set data\.template .*chatml_tools"):
        chat_of("gemma3", tiny, tmp_path)


def test_without_tags_a_whole_turn_of_json_is_a_call_only_if_it_has_arguments(tiny, tmp_path):
    chat, tokenizer = chat_of("llama3_1", tiny, tmp_path)
    turns = ['<|python_tag|>{"name": "absent", "parameters": {}}', '{"name": "Ada", "age": 36}']
    ids = [tokenizer.encode(f"{turn}<|eot_id|>", add_special_tokens=False) for turn in turns]
    assert [len(chat.parser.parse([], turn)[1]) for turn in ids] == [1, 0]
