"""The package, installed outside the checkout."""

import shlex
import sys
import sysconfig
import venv
from pathlib import Path

from tests.cluster.programs import run
from tests.harness import ROOT, read_jsonl
from tests.manual import code_blocks

PIP = sys.executable, "-m", "pip"

_EXPERIMENT = """\
# @package _global_
defaults:
  - override /model: tiny
  - override /data: demo

trainer:
  batch_size: 2
  max_steps: 2
optim:
  lr: 0.00123
"""


def wheel(checkout, folder):
    run(*PIP, "wheel", "--no-deps", f"--wheel-dir={folder}", checkout)
    return next(folder.glob("*.whl"))


def git_url(checkout):
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install(requirement, home):
    """Make an environment at `home` that has the package."""
    venv.create(home)
    run(*PIP, f"--python={home}/bin/python", "install", "--no-deps", requirement)
    # Borrow the dependencies; the image installs those afresh. Python reads no .pth file in a
    # borrowed folder, so the checkout stays out of reach.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "from nemo_like.cli import CONF; print(CONF, end='')"
    assert home in Path(run(home / "bin" / "python", "-c", where, cwd=home)).parents
    return home


def test_the_readmes_commands_run_from_a_wheel(checkout, tmp_path):
    """For time, each job that trains takes one step, and on the tiny model."""
    home = install(wheel(checkout, tmp_path), tmp_path / "venv")
    lines = [line for block in code_blocks(ROOT / "README.md") for line in block.code.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("nemo-like")]
    assert len(commands) >= 4
    for number, (program, *overrides) in enumerate(commands):
        planning = "task=plan" in overrides
        shorter = [] if planning else ["model=tiny", "trainer.max_steps=1"]
        run(home / "bin" / program, *overrides, *shorter, f"run_dir={number}", cwd=tmp_path)
        assert (tmp_path / str(number) / ("plan.json" if planning else "hf/config.json")).exists()


def test_installed_from_git_it_trains_with_the_users_own_configs(checkout, tmp_path):
    home = install(git_url(checkout), tmp_path / "venv")
    work = tmp_path / "work"
    (work / "my conf" / "experiment").mkdir(parents=True)
    (work / "my conf" / "experiment" / "mine.yaml").write_text(_EXPERIMENT)

    run(home / "bin" / "nemo-like", "--config-dir", "my conf", "experiment=mine", cwd=work)
    (run_dir,) = (work / "outputs").iterdir()
    rows = read_jsonl(run_dir / "metrics.jsonl")
    assert [row.get("train/lr") for row in rows] == [None, 0.00123, 0.00123]
    assert "val/loss" in rows[0]
    assert (run_dir / "hf" / "config.json").exists()
