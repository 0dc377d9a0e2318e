"""Every chat template of trl's, against what transformers gives a server turn by turn."""

import json
import re
from collections import Counter
from datetime import datetime
from itertools import pairwise
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from nemo_like.config.data import DataConfig
from nemo_like.config.model import ModelConfig
from nemo_like.data.corpus import prepare_corpus
from nemo_like.models.source import open_model
from tests.data.samples import jsonl
from tests.data.stock_templates import (
    DEEPSEEK_END,
    FOLDER,
    TOOLS,
    assistant,
    calling,
    model_with,
    result,
    stock,
    trained_turns,
    user,
)

# Where each family's generation stops: after a reply, and after a call if that differs.
STOPS = {
    "cohere2": ["<|END_RESPONSE|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [DEEPSEEK_END],
    "gemma4_v[26]": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "muse": ["<|eot|>"],
    "olmo3_instruct.*training": ["<|im_end|>"],
    "llava|mistral|olmo": ["</s>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
TAGS = [("<think>", "</think>"), ("<|channel>thought", "<channel|>")]
WORD = re.compile(r"(?:RULE|ASK|SAY|WHY|KEY|GOT)\d")

# A chat's name stands in its first question, so that its samples can be told from the others'.
CHATS = {
    "plain": [assistant("SAY1")],
    "several": [
        assistant("SAY1"),
        user("ASK2"),
        assistant("SAY2"),
        user("ASK3"),
        assistant("SAY3"),
    ],
    "system": [assistant("SAY1"), user("ASK2"), assistant("SAY2")],
    "reasoned": [assistant("SAY1", reasoning_content="WHY1")],
    "rereasoned": [
        assistant("SAY1", reasoning_content="WHY1"),
        user("ASK2"),
        assistant("SAY2", reasoning_content="WHY2"),
    ],
    "inline": [
        assistant("<think>\nWHY1\n</think>\n\nSAY1"),
        user("ASK2"),
        assistant("<think>\nWHY2\n</think>\n\nSAY2"),
    ],
    "unreasoned": [assistant("<think>\n\n</think>\n\nSAY1")],
    "call": [calling("KEY1")],
    "tool": [calling("KEY1"), result("GOT1"), assistant("SAY1")],
    "parallel": [calling("KEY1", "KEY2"), result("GOT1"), result("GOT2", 1), assistant("SAY1")],
    "agent": [
        calling("KEY1", reasoning_content="WHY1"),
        result("GOT1"),
        calling("KEY2", reasoning_content="WHY2"),
        result("GOT2"),
        assistant("SAY1", reasoning_content="WHY3"),
        user("ASK2"),
        assistant("SAY2", reasoning_content="WHY4"),
    ],
}


def row_of(name):
    system = [{"role": "system", "content": "RULE1"}] * (name == "system")
    row = {"messages": [*system, user(f"ASK1 ({name})"), *CHATS[name]]}
    return row | {"tools": TOOLS} if "tool_calls" in CHATS[name][0] else row


def words(value):
    return WORD.findall(json.dumps(value))


def in_form(message, form):
    message = json.loads(json.dumps(message))
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning_content"]
    if form == "no content" and not message["content"]:
        del message["content"]
    if form == "parts":
        message["content"] = [{"type": "text", "text": message["content"]}]
    for call in message.get("tool_calls", []) if form == "json text" else []:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


def served(tokenizer, row):
    """Each turn's message, its context, and the chat up to it. None if the template fails."""
    for form in ("as given", "json text", "parts", "no content"):
        messages = [in_form(message, form) for message in row["messages"]]
        options = {"tools": row.get("tools"), "tokenize": False}
        turns = []
        try:
            for index, message in enumerate(row["messages"]):
                if message["role"] == "assistant":
                    context = tokenizer.apply_chat_template(
                        messages[:index], add_generation_prompt=True, **options
                    )
                    whole = tokenizer.apply_chat_template(messages[: index + 1], **options)
                    turns.append((message, context, whole))
        except Exception:
            continue
        if all(is_shown(message, whole) for message, _, whole in turns):
            return turns
    return None


def is_shown(message, whole):
    needed = [word for word in words(message) if not word.startswith("WHY")]
    return all(word in whole for word in ["ASK1", *needed])


def check_target(target, message, context, whole, stops, template):
    stop = stops[-1] if "tool_calls" in message else stops[0]
    assert target.endswith(stop) and sum(map(target.count, stops)) == 1
    thoughts = [word for word in words(message) if word.startswith("WHY")]
    said = [word for word in words(message) if word not in thoughts]
    assert [word for word in words(target) if word not in thoughts] == said
    # From its last word on, the turn is as the template writes it. GLM leaves the stop to us.
    ending = whole.rpartition(said[-1])[2].partition(stop)[0] + stop
    assert target.endswith(said[-1] + ending)

    tags = [pair for pair in TAGS if pair[0] in template or pair[1] in template]
    prompt = context.rstrip()
    is_open = any(prompt.endswith(opening) for opening, _ in tags)
    is_closed = any(prompt.endswith(closing) for _, closing in tags)
    as_rendered = whole[len(context) :].partition(stop)[0] + stop
    # To Gemma, whose tags are others, <think> is text like any other.
    if is_closed and ("reasoning_content" in message or prompt.endswith("</think>")):
        assert not set(thoughts) & set(words(target))
    elif tags or set(thoughts) & set(words(as_rendered)):
        assert [word for word in words(target) if word in thoughts] == thoughts
    for opening, closing in tags:  # Whatever is opened is closed, once.
        opened = target.count(opening) + prompt.endswith(opening)
        assert opened == target.count(closing) <= 1
    is_intact = set(thoughts) <= set(words(as_rendered)) and as_rendered.count("</think>") <= 1
    has_tags = "</think>" in message["content"]
    assert is_closed or not has_tags or "</think>" in target
    is_intact &= "</think>" in as_rendered or not has_tags
    if whole.startswith(context) and is_intact and not (is_closed and (thoughts or has_tags)):
        assert target == as_rendered
    elif not (is_open or thoughts or has_tags):
        assert (whole + stop).partition(said[-1] + ending)[0].endswith(target.split(said[-1])[0])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return open_model(ModelConfig("tiny"), tmp_path_factory.mktemp("cache"), weights=False)


@pytest.fixture(scope="module")
def counts():
    """Shown by pytest -s."""
    yield (counter := Counter())
    print(f"\n{dict(counter)}")


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_every_turn_is_trained_as_it_is_served(name, tiny, counts, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    source = model_with(stock(name), tiny, tmp_path / "model")
    tokenizer = source.tokenizer()
    stops = next(tokens for pattern, tokens in STOPS.items() if re.match(pattern, name))
    (tmp_path / "rows.jsonl").write_text(jsonl(map(row_of, CHATS)))
    config = DataConfig(str(tmp_path / "rows.jsonl"), bad_rows="skip", workers=1)
    corpus = prepare_corpus(config, source, tmp_path, max_length=20_000, rows="samples")
    assert set(tokenizer.convert_tokens_to_ids(stops)) <= set(corpus.stop_ids)
    samples = [corpus.train.sample(row) for row in range(len(corpus.train))]
    texts = [tokenizer.decode(sample.input_ids) for sample in samples]

    counts["templates"] += 1
    for chat in CHATS:
        own = [sample for sample, text in zip(samples, texts, strict=True) if f"({chat})" in text]
        expected = served(tokenizer, row_of(chat))
        assert bool(own) == bool(expected), (chat, corpus.notes)
        counts["trained" if own else f"refused {chat}"] += 1
        if not own:
            continue
        turns = [turn for sample in own for turn in trained_turns(sample)]
        for (before, target), (message, context, whole) in zip(turns, expected, strict=True):
            assert tokenizer.decode(before) == context, chat
            assert before == tokenizer.encode(context, add_special_tokens=False), chat
            check_target(tokenizer.decode(target), message, context, whole, stops, stock(name))
        splits = 0
        for (before, target), (later, _) in pairwise(turns):
            splits += later[: len(before + target)] != before + target
        assert len(own) == 1 + splits, chat
        counts["split"] += splits > 0
        counts["turns"] += len(turns)
