"""`algorithm=path/file.py:Class`: its keys are settings like any other. No job starts here."""

import subprocess
import sys
from pathlib import Path

import pytest

from nemo_like.algorithms.table import ALGORITHMS, load_algorithm, load_config_class
from tests.command_line import configs_of, refusal_of
from tests.harness import ROOT

ALGORITHM = """
from dataclasses import dataclass, field
from nemo_like.algorithms.sft import Sft, SftConfig
from nemo_like.config.fields import setting
from nemo_like.config.algorithm import AlgorithmConfig

@dataclass(frozen=True)
class Decay:
    rate: float = 0.5

@dataclass(frozen=True)
class MineConfig(SftConfig):
    smoothing: float = setting(0.1, low=0, high=1)
    decay: Decay = field(default_factory=Decay)

class Mine(Sft):
    Config = MineConfig

@dataclass(frozen=True, kw_only=True)
class TaughtConfig(SftConfig):
    teacher: str

class Taught(Sft):
    Config = TaughtConfig

@dataclass(frozen=True)
class OddConfig(SftConfig):
    shape: complex = 1j

class Odd(Sft):
    Config = OddConfig

@dataclass(frozen=True)
class VagueConfig(SftConfig):
    weights: dict[str, float] | None = None

class Vague(Sft):
    Config = VagueConfig

class Needless(Sft):
    Config = type("Empty", (AlgorithmConfig,), {})
"""
SPEC = "algos/mine.py:Mine"


@pytest.fixture(autouse=True)
def _with_own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("algos").mkdir()
    Path("algos/mine.py").write_text(ALGORITHM)
    yield
    load_algorithm.cache_clear()
    for name in ("mine", "algos", "algos.mine"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("spec", [SPEC, "algos.mine:Mine", f"./{SPEC}", "{folder}/" + SPEC])
def test_its_keys_are_typed_and_counted_as_given(tmp_path, spec):
    spec = spec.format(folder=tmp_path)
    [config] = configs_of(f"algorithm={spec}", "algorithm.smoothing=1", "algorithm.decay.rate=2")
    assert type(config.algorithm) is load_algorithm(spec).Config and config.algorithm.name == spec
    assert repr((config.algorithm.smoothing, config.algorithm.decay.rate)) == "(1.0, 2.0)"
    assert config.given == {"algorithm.name", "algorithm.smoothing", "algorithm.decay.rate"}


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("experiment", f"defaults:\n  - override /algorithm: {SPEC}\nalgorithm: {{smoothing: 1}}"),
        ("algorithm", f"defaults:\n  - {SPEC}\nsmoothing: 1"),
        ("algorithm", f"name: {SPEC}\nsmoothing: 1"),
    ],
)
def test_a_users_file_can_choose_it(choice, text):
    Path("my", choice).mkdir(parents=True)
    Path("my", choice, "smooth.yaml").write_text(text)
    [config] = configs_of("--config-dir", "my", f"{choice}=smooth")
    assert (config.algorithm.name, config.algorithm.smoothing) == (SPEC, 1)
    assert config.given == {"algorithm.name", "algorithm.smoothing"}


def test_its_keys_tell_the_jobs_of_a_sweep_apart():
    def digests(*arguments):
        return {config.run_dir[-10:] for config in configs_of("-m", "run_dir=sweep", *arguments)}

    assert len(digests(f"algorithm={SPEC}", "algorithm.smoothing=0.1,0.2")) == 2
    assert len(digests(f"algorithm=sft,{SPEC}")) == 2
    assert len(digests("algorithm=algos/mine.py:Taught", "algorithm.teacher=a,b")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{SPEC} algorithm.smothing=1", "Did you mean algorithm.smoothing"),
        (f"{SPEC} +algorithm.smothing=1", "Did you mean algorithm.smoothing"),
        (f"{SPEC} algorithm.smoothing=2", "algorithm.smoothing=2.0 is out of range"),
        (f"{SPEC} algorithm.smoothing=much", "algorithm.smoothing: Value 'much'"),
        (f"{SPEC} algorithm.clip_low=0.1", "algorithm.clip_low is a setting of another algorithm"),
        ("sft algorithm.name=grpo", "Use algorithm=grpo"),
        ("algos/mine.py:Taught", "algorithm.teacher has no default"),
        ("algos/mine.py:Odd", "its Config cannot be a schema. shape"),
        ("algos/mine.py:Needless", "must declare `needs`"),
        ("grpo algorithm.reward_weights=[1,2]", "needs 1 values"),
        ("algos/mine.py:Vague", "algorithm.weights is a mapping"),
        ("algos/mine.py:Theirs", "has no class named Theirs"),
        ("algos/mine.py:Decay", "is no algorithm"),
        ("algos/gone.py:Mine", "cannot import algos/gone.py"),
        ("algos/mine.py", "path/file.py:Class"),
        ("grpoo", "path/file.py:Class"),
    ],
)
def test_refusals(capsys, arguments, message):
    assert message in refusal_of(capsys, *f"algorithm={arguments}".split())


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_table_names_each_algorithms_own_config(name):
    assert load_config_class(name) is load_algorithm(name).Config


@pytest.mark.parametrize("argument", ["--help", "algorithm.group_size=4"])
def test_help_and_config_errors_do_not_wait_for_torch(argument):
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", argument]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "nemo_like.cli.loader" in imports and " torch" not in imports
