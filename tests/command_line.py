"""Running the command line in this process, up to where the task would start."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from nemo_like import cli


def configs_of(*arguments):
    """The config that each job's task gets."""
    configs = []
    with (
        patch.dict(os.environ),
        patch.object(sys, "excepthook"),
        patch.object(sys, "argv", ["train.py", *arguments]),
        patch.object(cli.jobs.signals, "exit_on_stop"),
        patch.object(cli.jobs, "import_module", lambda name: SimpleNamespace(run=configs.append)),
    ):
        cli.main()
    return configs


def refusal_of(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        configs_of(*arguments)
    assert caught.value.code == 2
    return capsys.readouterr().err
