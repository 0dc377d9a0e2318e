"""Rules of the design that import-linter cannot see."""

import ast

from nemo_like.algorithms.table import ALGORITHMS
from tests.harness import ROOT

PACKAGE = ROOT / "nemo_like"


def test_no_module_outside_algorithms_has_an_algorithms_name_to_compare_with():
    names = {*ALGORITHMS, *(path.stem for path in (ROOT / "conf/algorithm").glob("*.yaml"))}
    found = []
    for path in PACKAGE.rglob("*.py"):
        if not path.is_relative_to(PACKAGE / "algorithms"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and node.value in names:
                    found.append(f"{path}:{node.lineno}")
    assert {"sft", "grpo", "dapo"} <= names and not found
