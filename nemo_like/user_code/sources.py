"""Finding the code that a user names as `path/file.py` or as `package.module`."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType


def import_source(source: str) -> ModuleType:
    """For workers only. A file finds its neighbours, and a module may lie in the current folder."""
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).expanduser().absolute()
    sys.path.append(str(path.parent))
    # Under its own name, the processes that the file spawns can import it too.
    if path.stem.isidentifier() and _module_file(path.stem) == path:
        return importlib.import_module(path.stem)
    name = "user_file_" + path.stem.replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def source_digest(source: str) -> str | None:
    """A hash of the file and of the neighbours that it imports. None of them is run."""
    first = Path(source).expanduser() if source.endswith(".py") else _module_file(source)
    if first is None or not first.is_file():
        return None
    first = first.absolute()
    # Imports are looked up beside a file, and in the folder that holds a module's top package.
    depth = 0 if source.endswith(".py") else source.count(".") + (first.name == "__init__.py")
    root = first.parents[depth]
    is_library = str(root) in sysconfig.get_paths().values()
    digest, files = hashlib.sha256(), [first]
    for file in files:  # The list grows as imports are found.
        try:
            code = file.read_bytes()
            digest.update(code)
            imported = list(_imported_files(ast.parse(code), file, None if is_library else root))
        except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
            continue
        files += [other for other in dict.fromkeys(imported) if other not in files]
    return digest.hexdigest()[:12]


def _module_file(name: str) -> Path | None:
    """`importlib.util.find_spec` would run the packages above a dotted name."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    except ValueError:
        return None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin else None
    for folder in spec.submodule_search_locations or []:
        if file := _file_of(Path(folder, *rest)):
            return file
    return None


def _file_of(module: Path) -> Path | None:
    for file in (module / "__init__.py", module.parent / f"{module.name}.py"):
        if file.is_file():
            return file
    return None


def _imported_files(tree: ast.AST, file: Path, root: Path | None) -> Iterator[Path]:
    """Without a `root`, only relative imports are followed."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        folder, names = root, [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{name}".lstrip(".") for name in names]
            if 0 < node.level <= len(file.parents):
                folder = file.parents[node.level - 1]
        if folder is None:
            continue
        for name in names:
            module = folder
            for part in name.split("."):
                module /= part
                if found := _file_of(module):
                    yield found
