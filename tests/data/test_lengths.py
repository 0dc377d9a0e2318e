"""Rows that are longer than the limit or than the model's context, and what they cost."""

import random
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from nemo_like.errors import UserError
from tests.data.stock_templates import assistant, user

CHAT = {"question": "q", "answer": "a" * 279}  # With its template, 301 tokens.


def targets(dataset):
    samples = map(dataset.sample, range(len(dataset)))
    return np.concatenate([item.labels[item.target_positions + 1] for item in samples]).tolist()


def long_chat(turns):
    messages = []
    for number in range(turns):
        messages += [user(f"q{number:03}"), assistant(f"a{number:03}")]
    return {"messages": messages}


def test_a_chat_past_the_context_is_refused_with_its_count(prepare):
    assert prepare([CHAT], context=301).train.lengths.tolist() == [301]
    with pytest.raises(UserError, match=r"line 1: it has 301 tokens.* 200.*data\.max_length"):
        prepare([CHAT], bad_rows="skip")
    with pytest.raises(UserError, match=r"it has 14,500 tokens"):
        prepare([long_chat(500)])
    with pytest.raises(UserError, match=r"it has 301 tokens"):
        prepare([{"prompt": "q", "completion": "a" * 299}])
    with pytest.raises(UserError, match=r"it has 301 tokens.*Raise data\.max_length"):
        prepare([CHAT], max_length=200, overlong="split")


def test_a_limit_that_the_user_sets_cuts_and_has_its_own_cache(prepare):
    assert prepare([CHAT], max_length=200).train.lengths.tolist() == [200]
    with pytest.raises(UserError, match="301 tokens"):
        prepare([CHAT], context=200)
    assert prepare([CHAT], overlong="truncate").train.lengths.tolist() == [200]


def test_a_prompt_past_the_context_is_refused_and_one_past_a_limit_is_dropped(prepare):
    rows = [{"question": "q"}, {"question": "q" * 300}]
    with pytest.raises(UserError, match=r"line 2: it has 319 tokens.*max_new_tokens"):
        prepare(rows, prompts=True)
    assert len(prepare(rows, prompts=True, max_length=200).train) == 1


@pytest.mark.parametrize("settings", [{"context": 10}, {"max_length": 10, "overlong": "split"}])
@pytest.mark.parametrize("length", [9, 10, 18, 19, 95])
def test_split_text_has_every_token_but_the_first_as_a_target_once(length, settings, prepare, tiny):
    text = "".join(chr(ord("!") + index % 90) for index in range(length))
    ids = tiny.tokenizer().encode(text + "<|im_end|>")
    for row in ({"text": text}, {"input_ids": ids}):
        train = prepare([row], **settings).train
        assert targets(train) == ids[1:]
        assert train.lengths.max() == 10 and len(train) == -(-length // 9)


def test_the_note_counts_the_samples_of_a_split_chat(prepare):
    corpus = prepare([long_chat(500)], split_turns=True, max_length=290)
    assert len(corpus.train) == 10
    (note,) = corpus.notes
    assert "490 samples that are dropped" in note


@pytest.mark.parametrize("split_turns", [False, True])
def test_the_messages_that_are_rendered_grow_with_the_turns(split_turns, prepare, monkeypatch):
    rendered, apply = [], PreTrainedTokenizerBase.apply_chat_template

    def counting(self, conversation, **options):
        rendered.append(str(conversation).count("'role'"))
        return apply(self, conversation, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "apply_chat_template", counting)
    train = prepare([long_chat(500)], context=20_000, split_turns=split_turns, workers=1).train
    assert len(train) == (500 if split_turns else 1) and train.target_counts.sum() == 2500
    assert sum(rendered) < 40_000  # Every context once would be 250,000.


@pytest.mark.parametrize("row", [{"text": "word " * 300_000}, CHAT | {"answer": "word " * 300_000}])
def test_only_the_start_of_a_huge_row_is_tokenised(row, prepare, monkeypatch):
    lengths = []

    class Counting:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, name):
            return getattr(self._backend, name)

        def encode(self, text, **options):
            lengths.append(len(text))
            return self._backend.encode(text, **options)

    counting = property(lambda tokenizer: Counting(tokenizer._tokenizer))
    monkeypatch.setattr(PreTrainedTokenizerFast, "backend_tokenizer", counting)
    assert prepare([row], max_length=2048, workers=1).train.lengths.tolist() == [2048]
    assert sum(lengths) < 200_000
    with pytest.raises(UserError, match=r"more than [\d,]+ tokens"):
        prepare([row], overlong="error", workers=1)
    assert max(lengths) < 100_000 and sum(lengths) < 1_000_000


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_long_text_has_the_tokens_that_it_has_in_one_piece(kind, prepare, tiny, tmp_path):
    words = ["the ", "theme", " ", "   ", "\n\n", "12345", "it's ", "漢字", "☕", "ab" * 40, ". "]
    text = "".join(random.Random(0).choices(words, k=15_000)) + "ab" * 40_000
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.post_processor = processors.ByteLevel(trim_offsets=True)
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["</s>"], show_progress=False)
    core.train_from_iterator([text[:5000]], trainer)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(tmp_path)
    source = replace(tiny, folder=tmp_path)
    ids = core.encode(text + "</s>").ids
    assert targets(prepare([{"text": text}], source=source, context=4096).train) == ids[1:]
