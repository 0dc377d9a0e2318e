"""The names in docs/porting.md exist. tests/scenarios/test_porting.py runs its configs."""

import fnmatch
import re
from dataclasses import fields

import peft
import pytest
import trl
from transformers import TrainingArguments

from nemo_like.algorithms.grpo.config import GrpoConfig
from nemo_like.config import Config
from nemo_like.config.fields import settings
from tests.harness import ROOT
from tests.porting_page import code_spans

CLASSES = {
    "TRL's SFTConfig": [trl.SFTConfig],
    "TRL's GRPOConfig": [trl.GRPOConfig],
    "TRL's two configs": [trl.SFTConfig, trl.GRPOConfig],
    "PEFT's LoraConfig": [peft.LoraConfig],
}


def names_under(heading):
    return {span.split("=")[0] for column, span in code_spans() if column == heading}


def fields_of(config_class):
    return {item.name for item in fields(config_class)}


def test_every_key_and_choice_of_ours_exists():
    specs = {key: spec for key, _, spec in settings(Config(algorithm=GrpoConfig()))}
    sections = {key.split(".")[0] for key in specs}
    checked = set()
    for column, span in code_spans():
        key, _, value = span.partition("=")
        if column in {"NeMo RL", "verl", *CLASSES}:
            continue
        if column != "Here" and re.split(r"[.=]", span)[0] not in sections:
            continue
        if key in specs:
            assert not (value and specs[key].choices) or value in specs[key].choices, span
            checked.add(key)
        elif value:
            assert (ROOT / "conf" / key / f"{value}.yaml").exists() or span == "algorithm=grpo"
        else:
            assert key in sections and not column, span
    assert len(checked) > 70


@pytest.mark.parametrize("heading", CLASSES)
def test_every_field_of_theirs_exists(heading):
    names = names_under(heading)
    assert names
    for config_class in CLASSES[heading]:
        known = fields_of(config_class)
        assert [name for name in names if not fnmatch.filter(known, name)] == []


@pytest.mark.parametrize("config_class", [trl.SFTConfig, trl.GRPOConfig])
def test_every_field_that_trl_adds_to_transformers_is_mapped(config_class):
    unmapped = fields_of(config_class) - fields_of(TrainingArguments)
    for name in names_under(f"TRL's {config_class.__name__}") | names_under("TRL's two configs"):
        unmapped -= set(fnmatch.filter(unmapped, name))
    assert unmapped == set()
