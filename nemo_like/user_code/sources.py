"""Finding the code that a user names as `path/file.py` or as `package.module`.

A worker imports it. A rank only hashes it, without running it, to notice a change at a resume.
"""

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
    code_by_file = _own_code(source)
    if not code_by_file:
        return None
    return hashlib.sha256(b"".join(code_by_file.values())).hexdigest()[:12]


def forget_source(source: str) -> None:
    """The next `import_source` runs the file and those neighbours again, but no library."""
    for name in own_modules(source):
        del sys.modules[name]


def own_modules(source: str) -> dict[str, ModuleType]:
    """Those that the file and its neighbours have been imported as, by name."""
    files = set(map(str, _own_code(source)))
    modules = {}
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in files:
            modules[name] = module
    return modules


def _own_code(source: str) -> dict[Path, bytes]:
    if source.endswith(".py"):
        main_file: Path | None = Path(source).expanduser()
    else:
        main_file = _module_file(source)
    if main_file is None or not main_file.is_file():
        return {}
    main_file = main_file.absolute()
    import_root = _import_root(source, main_file)
    code_by_file = {}
    files = [main_file]
    for file in files:  # The list grows as imports are found.
        try:
            code = code_by_file[file] = file.read_bytes()
            imported = list(_imported_files(ast.parse(code), file, import_root))
        except (OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
            continue
        for imported_file in imported:
            if imported_file not in files:
                files.append(imported_file)
    return code_by_file


def _import_root(source: str, main_file: Path) -> Path | None:
    """The folder in which the user's absolute imports are found.

    It is None for an installed library, whose neighbours are all the other libraries.
    """
    root = main_file.parent
    if not source.endswith(".py"):  # Go up to the folder that holds the module's top package.
        depth = source.count(".")
        if main_file.name == "__init__.py":
            depth += 1
        root = main_file.parents[depth]
    if str(root) in sysconfig.get_paths().values():
        return None
    return root


def _module_file(name: str) -> Path | None:
    """Find a module's file. For a dotted name, `find_spec` alone would run the packages above."""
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
    """The files that the code in `file` imports. Without a `root`, only relative imports count."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = root
            if 0 < node.level <= len(file.parents):
                folder = file.parents[node.level - 1]
            for alias in node.names:
                yield from _files_along(folder, f"{node.module or ''}.{alias.name}".lstrip("."))


def _files_along(folder: Path | None, dotted_name: str) -> Iterator[Path]:
    """Importing a.b.c runs the files of a, a.b and a.b.c. These are the ones below `folder`."""
    if folder is None:
        return
    module = folder
    for part in dotted_name.split("."):
        module /= part
        if file := _file_of(module):
            yield file
