"""Reading config files as people really save them.

Hydra reads only UTF-8 files that end in .yaml and carry the right headers, and it reports a mistake
with a traceback. This reader takes more, and names the line of whatever it cannot take.
"""

import codecs
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from nemo_like.algorithms.table import ALGORITHMS
from nemo_like.cli.escapes import PROMPT_KEYS, check_double_quoted, unescape
from nemo_like.cli.schemas import BUILT_IN, SCHEMA, is_algorithm, job_keys
from nemo_like.config import Config
from nemo_like.errors import UserError

PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"

_SECTIONS = {item.name for item in fields(Config) if is_dataclass(item.type)}


class YamlFolder(FileConfigSource):
    """A folder that is laid out like conf/."""

    @property
    def is_built_in(self) -> bool:
        return Path(self.path).resolve() == CONF.resolve()

    def file(self, config_path: str) -> Path:
        name = re.sub(r"\.ya?ml$", "", config_path)
        if self.is_built_in:
            name = name.removesuffix(BUILT_IN)
        yaml_file = Path(self.path, f"{name}.yaml")
        yml_file = Path(self.path, f"{name}.yml")
        if yml_file.is_file() and not yaml_file.is_file():
            return yml_file
        return yaml_file

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        text = _read_text(path)
        values = _parse(text, path)
        group = config_path.rpartition("/")[0]
        if not self.is_built_in:
            _complete_defaults(values, group, path.stem)
        header = {"package": _package(text, values, group)}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)


def _package(text: str, values: dict[str, Any], group: str) -> str | None:
    """Where the file's keys go. None is Hydra's default, which is under the group's name."""
    if header := re.search(r"^#\s*@package\s+(\S+)", text, re.MULTILINE):
        return header[1]
    section = group.partition("/")[0]
    if section in ("", "hydra") or (section in _SECTIONS and section not in values):
        return None
    return "_global_"


def _complete_defaults(values: dict[str, Any], group: str, name: str) -> None:
    """Let a user's file build on the built-in that it replaces, and on an algorithm's schema."""
    defaults = values.get("defaults")
    if isinstance(defaults, list):
        if name in defaults:
            defaults[defaults.index(name)] = name + BUILT_IN
    elif group == "algorithm":
        algorithm = str(values.get("name", name))
        if not is_algorithm(algorithm):
            algorithm = _built_in_with_most_keys(values.get("algorithm", values))
        values["defaults"] = [algorithm + SCHEMA if algorithm in ALGORITHMS else algorithm]


def _built_in_with_most_keys(values: dict[str, Any]) -> str:
    """The algorithm that a preset is for, if it does not say."""
    keys = {f"algorithm.{name}" for name in values}

    def shared_keys(algorithm: str) -> int:
        return len(keys.intersection(job_keys(algorithm)))

    return max(ALGORITHMS, key=shared_keys)


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        loader = get_yaml_loader()(text)
        root = loader.get_single_node()
        if root is None:
            return {}
        # An alias is the same node again, so collect them first and change each once.
        for node, key in _prompt_texts(root, None, set()).items():
            where = f"{path}, line {node.start_mark.line + 1}, {key}"
            if node.style == '"':
                check_double_quoted(text[node.start_mark.index : node.end_mark.index], where)
            elif node.style not in ("|", ">"):
                node.value = unescape(node.value, where)
        values = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise UserError(_describe(error, text, path)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{path}, line {line} holds a control character. Remove it.") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold lines of `key: value`, as the files of {CONF} do.")
    return values or {}


def _prompt_texts(node: Any, key: str | None, parents: set[Any]) -> dict[Any, str]:
    """The scalars below `node` that are prompt text, each with its key."""
    if isinstance(node, yaml.ScalarNode):
        return {node: key} if key else {}
    if node in parents:
        raise yaml.MarkedYAMLError(problem="an alias holds itself", problem_mark=node.start_mark)
    texts: dict[Any, str] = {}
    for child in node.value:
        child_key = key
        if isinstance(node, yaml.MappingNode):
            name, child = child
            if str(name.value) in PROMPT_KEYS:
                child_key = name.value
        texts |= _prompt_texts(child, child_key, parents | {node})
    return texts


def _describe(error: yaml.MarkedYAMLError, text: str, path: Path) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    problem = str(error.problem)
    if "duplicate key" in problem:
        cure = "Keep one, or merge the two."
    elif "escape" in problem:
        cure = "In double quotes, write a backslash as two."
    elif "\t" in text.split("\n")[min(line, text.count("\n"))]:
        cure = "YAML does not allow a tab here. Use spaces."
    else:
        cure = "Check the indentation, and put quotes around text that holds `: ` or a bracket."
    return f"{path}, line {line + 1}: {problem}. {cure}"
