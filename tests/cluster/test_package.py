"""The package, installed outside the checkout."""

import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cluster.programs import run
from tests.harness import read_jsonl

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


def git_url(checkout, _):
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_trains_with_the_users_own_configs(source, checkout, tmp_path):
    home = tmp_path / "venv"
    venv.create(home)
    install = "install", "--no-deps", source(checkout, tmp_path)
    run(*PIP, f"--python={home}/bin/python", *install)
    # Borrow the dependencies; the image installs those afresh. Python reads no .pth file in a
    # borrowed folder, so the checkout stays out of reach.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    work = tmp_path / "work"
    (work / "my conf" / "experiment").mkdir(parents=True)
    (work / "my conf" / "experiment" / "mine.yaml").write_text(_EXPERIMENT)

    where = "from nemo_like.cli import CONF; print(CONF, end='')"
    assert home in Path(run(home / "bin" / "python", "-c", where, cwd=work)).parents
    run(home / "bin" / "nemo-like", "--config-dir", "my conf", "experiment=mine", cwd=work)
    (run_dir,) = (work / "outputs").iterdir()
    rows = read_jsonl(run_dir / "metrics.jsonl")
    assert [row.get("train/lr") for row in rows] == [None, 0.00123, 0.00123]
    assert "val/loss" in rows[0]
    assert (run_dir / "hf" / "config.json").exists()
