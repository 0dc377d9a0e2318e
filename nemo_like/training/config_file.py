"""Writing run_dir/config.yaml, which holds every setting of the run and runs it again.

Values alone would not give the same job: it also matters which of them the user chose, and what
paths are relative to. The file's last section records that, for cli/run_config.py to read.
"""

import logging
import math
import os
import re
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar

import yaml

from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.config.fields import as_tree, settings
from nemo_like.config.outputs import ORIGINS
from nemo_like.models.source import ModelSource
from nemo_like.runtime.durable import replace_text
from nemo_like.runtime.redaction import is_secret, secret_variables
from nemo_like.training.run_settings import TEACHER_REVISION

logger = logging.getLogger(__name__)

# These decide what is learnt, so they keep their values on any machine and in any release.
_NEVER_AUTOMATIC_AGAIN = ("precision", "optim.lr")
_HEADING = """\
# The settings of this run. To run it again, from any folder:
#   nemo-like --config-dir THIS_FOLDER --config-name config run_dir=NEW_FOLDER
# Without run_dir= the command resumes the run_dir that is named below.
"""
_ORIGINS_HEADING = """
# Paths above are relative to `work_dir`, and `given` lists the keys that the user set. The keys in
# `automatic` are worked out anew for each job, unless their values above are edited or overridden.
"""


def config_text(
    requested: Config, resolved: Config, source: ModelSource, teacher: ModelSource | None
) -> str:
    before = {key: value for key, value, _ in settings(requested)}
    automatic = {}
    for key, value, _ in settings(resolved):
        if value != before[key] and key not in (*requested.given, *_NEVER_AUTOMATIC_AGAIN):
            automatic[key] = value
    changes = {"model.revision": source.commit, "trainer.stop_marker": None}  # One job's own file.
    if teacher and teacher.commit and TEACHER_REVISION in before:
        changes[TEACHER_REVISION] = teacher.commit
    origins = {"work_dir": os.getcwd(), "given": sorted(requested.given), "automatic": automatic}
    values = as_tree(with_settings(resolved, changes))
    return _HEADING + _as_yaml(values) + _ORIGINS_HEADING + _as_yaml({ORIGINS: origins})


def write_config(run_dir: Path, text: str) -> None:
    path = run_dir / "config.yaml"
    if path.exists() and f"\n{ORIGINS}:".encode() not in path.read_bytes():
        path = run_dir / "run-config.yaml"
        text = text.replace("--config-name config", "--config-name run-config", 1)
        logger.info("The run_dir has a config.yaml of yours, so the run's own is %s.", path)
    replace_text(path, text)


def _as_yaml(tree: dict[str, Any]) -> str:
    values = _for_hydra("", tree)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def _for_hydra(name: str, value: Any) -> Any:
    """Text stays text, and a secret becomes its variable or else ???, which must be given again."""
    if isinstance(value, dict):
        return {key: _for_hydra(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_hydra(name, item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if not isinstance(value, str):
        return value
    variables = {secret: variable for variable, secret in secret_variables().items()}
    if value in variables:
        return f"${{oc.env:{variables[value]}}}"
    if is_secret(name, value) or any(secret in value for secret in variables):
        return "???"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


class _Dumper(yaml.SafeDumper):
    r"""Writes a new line as \x0A, since in a prompt `\n` may begin LaTeX (cli/escapes.py)."""

    ESCAPE_REPLACEMENTS: ClassVar[dict[str, str]] = {'"': '"', "\\": "\\"}

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z_/][\w./-]*", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
