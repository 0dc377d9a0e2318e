"""A run's config.yaml, written and then read by the command line."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from nemo_like.cli import yaml_files
from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.config.fields import settings as settings_of
from nemo_like.runtime import versions
from nemo_like.runtime.redaction import without_secrets
from nemo_like.runtime.run_state import RunState
from nemo_like.training.config_file import config_text, write_config
from nemo_like.training.model_card import write_model_card
from tests.command_line import configs_of, refusal_of
from tests.harness import ROOT

COMMIT = "c0ffee" * 6 + "c0de"
RESOLVED = {"device": "cuda", "precision": "bf16", "optim.lr": 3e-5, "parallel.dp": 8}
RESOLVED |= {"parallel.stage_layers": [30], "packing.max_tokens": 4096}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Save a job's config, and move to another folder. Returns the arguments that read it."""

    def save(*overrides, commit=None):
        monkeypatch.chdir(tmp_path)
        [requested] = configs_of(*overrides, f"run_dir={tmp_path}/run")
        source = SimpleNamespace(commit=commit)
        (tmp_path / "run").mkdir()
        text = config_text(requested, with_settings(requested, RESOLVED), source, None)
        write_config(tmp_path / "run", text)
        monkeypatch.chdir(tmp_path / "run")
        return requested, ["--config-dir", str(tmp_path / "run"), "--config-name", "config"]

    return save


def test_it_gives_the_same_job_and_later_overrides_win(saved, tmp_path):
    overrides = ["algorithm=dapo", "algorithm.importance_cap=null", "algorithm.group_size=3"]
    requested, command = saved(*overrides, "optim=adamw_cosine", commit=COMMIT)
    [again] = configs_of(*command)
    pinned = {"precision": "bf16", "optim.lr": 3e-5, "model.revision": COMMIT}
    assert again == with_settings(requested, pinned)
    assert "algorithm.importance_cap" in again.given and "lora.targets" not in again.given

    groups = ["model=tiny", "parallel=pp2", "logger=none", "optim=adamw", "algorithm=grpo"]
    [changed] = configs_of(*command, *groups, "seed=4")
    assert (changed.model.name, changed.model.revision, changed.seed) == ("tiny", None, 4)
    assert (changed.parallel.pp, changed.parallel.stage_layers) == (2, None)
    assert (changed.logger.mode, changed.optim.schedule) == ("disabled", "constant")
    assert changed.algorithm == configs_of("algorithm=grpo", *overrides[1:])[0].algorithm

    path = tmp_path / "run/config.yaml"
    path.write_text(path.read_text().replace("max_tokens: 4096", "max_tokens: 512", 1))
    assert configs_of(*command)[0].packing.max_tokens == 512


OWN_ALGORITHM = """
import enum
from dataclasses import dataclass, field
from nemo_like.algorithms.api import RolloutAlgorithm, RolloutConfig

Mode = enum.StrEnum("Mode", {"SOFT": "s", "HARD": "h"})

@dataclass(frozen=True)
class Judge:
    prompt: str = ""

@dataclass(frozen=True)
class OwnConfig(RolloutConfig):
    mode: Mode = Mode.SOFT
    judge: Judge = field(default_factory=Judge)
    bonus: dict[int, float] = field(default_factory=dict)

class Own(RolloutAlgorithm):
    Config = OwnConfig

    def update(self, groups, models, trainer): ...
"""
OWN_KEYS = r"algorithm.mode=HARD algorithm.judge.prompt='\${x}' +algorithm.bonus={1:0.5}"


@pytest.mark.parametrize(
    "overrides",
    [
        *("model=tiny", "algorithm=dpo", "experiment=distill_smollm2"),
        f"algorithm=HERE/own.py:Own {OWN_KEYS}",
    ],
    ids=["sft on the demo rows", "dpo", "distill", "own"],
)
def test_each_kind_of_algorithm_comes_back(saved, tmp_path, overrides):
    (tmp_path / "own.py").write_text(OWN_ALGORITHM)
    requested, command = saved(*overrides.replace("HERE", str(tmp_path)).split())
    [again] = configs_of(*command)
    assert (again.algorithm, again.data) == (requested.algorithm, requested.data)


def test_paths_are_found_from_another_folder(saved, tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "examples/online_dpo.py").read_text())
    (tmp_path / "start").mkdir()
    for name in ("start/config.json", "a.jsonl"):
        (tmp_path / name).touch()
    overrides = ["algorithm=mine.py:OnlineDpo", "model.name=start", "export.dir=out"]
    _, command = saved(*overrides, "data.train=[{path:a*.jsonl},org/set]", "algorithm.stop=['Q:']")
    [again] = configs_of(*command, "cache_dir=here")
    assert again.algorithm.name == f"{tmp_path}/mine.py:OnlineDpo"
    assert (again.model.name, again.export.dir) == (f"{tmp_path}/start", f"{tmp_path}/out")
    assert again.data.train == [{"path": f"{tmp_path}/a*.jsonl"}, "org/set"]
    assert (again.algorithm.stop, again.cache_dir) == (["Q:"], "here")


def test_secrets_are_left_out(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    options = "rollout.options={a:${oc.env:MY_TOKEN},ssl_password:typed-here,eos_token:x}"
    requested, command = saved("algorithm=grpo", "rollout=sglang", options)
    text = (tmp_path / "run/config.yaml").read_text()
    assert "from-the" not in text and "typed-here" not in text
    assert "rollout.options.ssl_password" in refusal_of(capsys, *command)
    [again] = configs_of(*command, "rollout.options.ssl_password=typed-here")
    assert again.rollout == requested.rollout


def test_secrets_are_hidden_in_text(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setenv("SIGNING_KEY", "its first line\nits second line")
    config = with_settings(Config(), {"rollout.options": {"api_key": "abc", "eos_token": "end"}})
    hidden = {
        "Bearer hf_0123456789.": "Bearer ***.",
        "its second line": "***",
        "{api_key:abc,eos_token:end} abc": "{***,eos_token:end} abc",
        "mysql://ann:pw@db https://token@host/a@b": "mysql://***@db https://***@host/a@b",
    }
    assert {text: without_secrets(text, config) for text in hidden} == hidden


def test_a_config_of_the_users_is_not_written_over(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 1\n")
    write_config(tmp_path, "# --config-name config")
    texts = [path.read_text() for path in sorted(tmp_path.iterdir())]
    assert texts == ["seed: 1\n", "# --config-name run-config"]


PIECES = ["\\", "${", "}", "\n", "\t", "eq", "n", "boxed", '"', "'", "é", "\x1b", "# ", "1e5", "no"]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
@example("\\${oc.env:HOME} ${seed}\neq \\neq\n# @package x\n")
def test_text_stays_text(text):
    config = with_settings(Config(), {"data.system_prompt": text, "logger.name": text})
    written = config_text(config, config, SimpleNamespace(commit=None), None)
    read = OmegaConf.create(yaml_files._parse(written, ROOT))
    assert read.data.system_prompt == read.logger.name == text


def test_a_card_names_a_hub_model_and_no_path_and_is_the_users_once_edited(tmp_path):
    config = with_settings(Config(), RESOLVED | {"algorithm.name": "/home/ann/own.py:Own"})
    values = {key: value for key, value, _ in settings_of(config)}
    state = RunState("", "", "", values, work_dir="/home/ann", model_commit=COMMIT, step=3)
    path = tmp_path / "README.md"
    write_model_card(tmp_path, state)
    write_model_card(tmp_path, replace(state, step=4))
    card = ModelCard.load(path)
    assert (card.data.base_model, card.data.tags) == (config.model.name, ["nemo-like", "Own"])
    assert "| Steps | 4 |" in card.text and "ann" not in str(card)
    path.write_text(edited := path.read_text() + "Mine.\n")
    write_model_card(tmp_path, state)
    assert path.read_text() == edited


def test_the_commit_of_a_package_from_a_git_url(tmp_path, monkeypatch):
    folder = tmp_path / "nemo_like-9.9.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: nemo-like\nVersion: 9.9\n")
    origin = {"url": "https://git.example/x", "vcs_info": {"vcs": "git", "commit_id": COMMIT}}
    (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(versions, "_CHECKOUT", tmp_path)
    assert f"Code: nemo-like 9.9, commit {COMMIT}\n" in versions.describe_job()
