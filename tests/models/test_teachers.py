"""Teachers that differ from their students in their heads, their experts and their layers."""

from functools import partial

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from tests import reference
from tests.algorithm_steps import OPTIM, assert_trains_like_plain_torch, three_steps
from tests.harness import layout, on_ranks
from tests.models.families import Family
from tests.reference import VOCAB


def padded_model(folder, name, padding, seed):
    """Its tokenizer has `VOCAB` tokens, and its head `padding` more rows."""
    model = Family(folder, name, vocab_size=VOCAB + padding, seed=seed).folder
    words = WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w2").save_pretrained(
        model
    )
    return model


@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        (("granite", 0), ("gemma2", 170), "tp=2"),
        (("gemma2", 170), ("phi3", 0), "tp=2 pp=2"),
        (("llama", 0), ("qwen3_moe", 0), "dp=2 ep=2"),
        (("mixtral", 0), ("qwen3_5_text", 0), "cp=2 ep=2"),
    ],
)
def test_three_steps_equal_plain_torch(base, rows, tmp_path, student, teacher, settings):
    student = padded_model(tmp_path / "student", *student, seed=0)
    teacher = padded_model(tmp_path / "teacher", *teacher, seed=1)
    options = ["algorithm=distill", f"model.name={student}", f"algorithm.teacher={teacher}"]
    ranks = on_ranks(three_steps, *base, *OPTIM, *options, *layout(settings))
    loss = partial(reference.distill_loss, reference.load(teacher))
    assert_trains_like_plain_torch(ranks, student, reference.in_batches(rows, 6), loss)
